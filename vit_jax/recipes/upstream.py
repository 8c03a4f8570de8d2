"""What the recipes of Google's vision_transformer repository have in common."""

from ml_collections import ConfigDict

from vit_jax.config.schema import default_config


def upstream_config() -> ConfigDict:
    """Returns upstream's fine-tuning config: SGD at 384 px, with a new head and Inception crops."""
    config = default_config()
    config.pretrained_dir = "."
    config.reset_head = True
    config.accum_steps = 8
    config.warmup_steps = 500
    config.pp.crop = 384
    config.pp.squash_eval = True
    return config
