"""What the recipes of Google's vision_transformer repository have in common."""

from typing import NamedTuple

from ml_collections import ConfigDict

from vit_jax.config.schema import default_config


class Preset(NamedTuple):
    """How long upstream fine-tunes on a TFDS set, and on which splits."""

    total_steps: int
    train: str
    test: str


PRESETS = {
    "cifar10": Preset(10_000, "train[:98%]", "test"),
    "cifar100": Preset(10_000, "train[:98%]", "test"),
    "imagenet2012": Preset(20_000, "train[:99%]", "validation"),
}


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
