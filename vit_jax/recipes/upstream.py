"""What the recipes of Google's vision_transformer repository have in common."""

from ml_collections import ConfigDict

from vit_jax.config.schema import default_config


def upstream_config() -> ConfigDict:
    """SGD at 384 pixels from a new head, with Inception crops and a squashed evaluation image."""
    config = default_config()
    config.pretrained_dir = "."
    config.reset_head = True
    config.accum_steps = 8
    config.warmup_steps = 500
    config.pp.crop = 384
    config.pp.squash_eval = True
    return config
