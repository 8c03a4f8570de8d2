"""What a classifier's run asks of each kind of target: one label, many labels, or values."""

import abc
import dataclasses
from collections.abc import Sequence
from typing import Any, ClassVar, Self

import numpy as np
from jaxtyping import Array

from vit_jax.data.source import Split
from vit_jax.models.head import Scaling
from vit_jax.models.params.tree import Params
from vit_jax.tasks.classification.losses import Classification
from vit_jax.tasks.job import Arrays


@dataclasses.dataclass(frozen=True)
class Problem(Classification, abc.ABC):
    """A bound task, whose methods below run on the host.

    Attributes:
      scaling: from what the head learns to give to what the saved model gives.
      with_logits: whether `scores` must return the `logits`, even if its scorer needs none.
      score_names: those of its metrics. The first is what a sweep compares.
    """

    scaling: Scaling | None = None
    with_logits: bool = False
    score_names: ClassVar[tuple[str, ...]]

    def fitted(self, train: Split, *, can_scale: bool) -> Self:
        """With whatever it needs to know of the training labels."""
        return self

    @abc.abstractmethod
    def balancing(self, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """What makes the classes count equally: `class_weights`, or each image's chance."""

    def guessing(self, train: Split, *, is_balanced: bool) -> float | None:
        """The training loss of a model that ignores the image, if a fall back to it is a fault."""
        return None

    @abc.abstractmethod
    def scorer(self, names: Sequence[str]) -> Any:
        """A `Scorer` that also has `write(split, outputs, names, folder)`, for its predictions."""

    @abc.abstractmethod
    def calibrated(self, outputs: np.ndarray, labels: np.ndarray, doubt: float) -> Scaling:
        """What best fits some outputs to their labels, each wrong with the chance `doubt`."""

    def scores(self, params: Params, batch: Arrays) -> dict[str, Array]:
        """The `logits` that stand for the data's classes."""
        return {"logits": self._logits(params, batch)[:, np.array(self.outputs)]}
