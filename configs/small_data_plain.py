"""AdamW with shifts and flips, and nothing more: the baseline of `small_data.py:MODEL`."""

from ml_collections import ConfigDict

from vit_jax.config.schema import default_config


def get_config(model: str = "ViT-Mini_4") -> ConfigDict:
    """Returns the recipe for a named variant, such as `pvt_v2_b0`."""
    config = default_config()
    config.model.model_name = model
    config.pp.crop = 32
    config.pp.augment = "shift"
    config.pp.squash_eval = True
    config.batch = 128
    config.epochs = 10.0
    config.optimizer = "adamw"
    config.base_lr = 2e-3
    config.weight_decay = 0.05
    config.progress_every = 50
    config.eval_every = 500
    config.checkpoint_every = 500
    return config
