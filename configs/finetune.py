"""Fine-tunes `--config.pretrained=SOURCE` on `--config.dataset=DATA`.

docs/training.md shows how the defaults were chosen.
"""

from ml_collections import ConfigDict

from vit_jax.config.schema import default_config


def get_config() -> ConfigDict:
    """Returns the recipe."""
    config = default_config()
    config.pp.min_area = 0.7
    config.batch = 64
    config.epochs = 5.0
    config.optimizer = "adamw"
    config.base_lr = 1e-4
    config.head_lr_scale = 10.0
    config.weight_decay = 0.05
    config.eval_every = 500
    config.checkpoint_every = 500
    return config
