"""Gives annotated images that have no evaluation split a hold-out."""

import dataclasses
from typing import Any, ClassVar

import numpy as np

from vit_jax.data.dense.source import DenseDataset, Scenes
from vit_jax.data.source import select
from vit_jax.errors import UserError


@dataclasses.dataclass
class WithHoldOut(DenseDataset):
    """A data set whose `test` is a random tenth of another's `train`, always the same.

    `SplitOwner` draws it again if that would put copies of one picture on both sides.
    """

    whole: Scenes
    parts: dict[str, list[int]]
    layout: str | None

    holds_out: ClassVar[bool] = True

    @classmethod
    def of(cls, dataset: Any) -> "WithHoldOut":
        """Divides a data set's training split."""
        whole = dataset.split("train")
        if whole.size < 2:
            raise UserError("The data has one image, and needs another to be scored on.")
        order = np.random.default_rng(0).permutation(whole.size).tolist()
        count = max(whole.size // 10, 1)
        parts = {"train": sorted(order[count:]), "test": sorted(order[:count])}
        return cls(whole, parts, getattr(dataset, "layout", None))

    def __post_init__(self) -> None:
        self.split_names = [*self.parts]

    def split(self, spec: str) -> Scenes:
        """Returns `train`, `test`, or slices of them."""
        return self.whole.subset(spec, select(spec, self.parts))

    def training_on(self, kept: Scenes) -> "WithHoldOut":
        """Returns a copy whose `train` has only the images of `kept`."""
        names = {scene.name for scene in kept.scenes}
        train = [index for index in self.parts["train"] if self.whole.scenes[index].name in names]
        return dataclasses.replace(self, parts=self.parts | {"train": train})
