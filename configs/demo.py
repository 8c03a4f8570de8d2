"""A tiny ViT on scikit-learn's digits. It needs no network, and takes about a minute."""

from ml_collections import ConfigDict

from vit_jax.config.schema import default_config


def get_config() -> ConfigDict:
    """Returns the recipe."""
    config = default_config()
    config.model.model_name = "ViT-Micro_2"
    config.dataset = "digits"
    config.pp.crop = 8
    config.pp.augment = "none"
    config.pp.flip = False
    config.batch = 64
    config.epochs = 20.0
    config.optimizer = "adamw"
    config.base_lr = 3e-3
    config.weight_decay = 0.05
    config.progress_every = 50
    return config
