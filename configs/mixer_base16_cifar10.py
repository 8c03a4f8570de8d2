"""Upstream's fine-tuning of Mixer-B/16 on CIFAR-10.

It starts from `Mixer-B_16.npz` in `--config.pretrained_dir`, such as gs://mixer_models/imagenet21k.
"""

from ml_collections import ConfigDict

from vit_jax.config.upstream import PRESETS
from vit_jax.recipes.upstream import upstream_config


def get_config() -> ConfigDict:
    """Returns the recipe."""
    config = upstream_config()
    config.model_type = "Mixer"
    config.model.model_name = "Mixer-B_16"
    config.dataset = "cifar10"
    config.total_steps, config.pp.train, config.pp.test = PRESETS["cifar10"]
    config.pp.crop = 224  # A Mixer takes only the size that it was trained at.
    return config
