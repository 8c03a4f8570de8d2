"""The presets of Google's vision_transformer repository."""

from typing import NamedTuple


class Preset(NamedTuple):
    """How long upstream fine-tunes on a TFDS data set, and on which splits."""

    total_steps: int
    train: str
    test: str


PRESETS = {
    "cifar10": Preset(10_000, "train[:98%]", "test"),
    "cifar100": Preset(10_000, "train[:98%]", "test"),
    "imagenet2012": Preset(20_000, "train[:99%]", "validation"),
}
