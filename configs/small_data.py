"""Trains a model from scratch on a small set of small images: `small_data.py:MODEL`.

docs/pretraining.md says how it was chosen.
"""

from ml_collections import ConfigDict

from vit_jax.recipes.pretraining import small_data_config


def get_config(model: str = "ViT-Mini_conv") -> ConfigDict:
    """Returns the recipe for a named variant, such as `pvt_v2_b0`."""
    config = small_data_config(model)
    config.optimizer = "muon"
    config.base_lr = 6e-3
    config.decay_type = "linear"
    config.weight_decay = 0.3
    config.label_smoothing = 0.2
    config.ema_decay = 0.98
    return config
