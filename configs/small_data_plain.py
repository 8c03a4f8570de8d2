"""A plain ViT with AdamW, from scratch: the baseline of `small_data.py:MODEL`."""

from ml_collections import ConfigDict

from vit_jax.recipes.pretraining import small_data_config


def get_config(model: str = "ViT-Mini_4") -> ConfigDict:
    """Returns the recipe for a named variant, such as `pvt_v2_b0`."""
    config = small_data_config(model)
    config.optimizer = "adamw"
    config.base_lr = 2e-3
    config.weight_decay = 0.05
    return config
