"""The interface of a kind of target: one label, many labels, or values."""

import abc
import dataclasses
from collections.abc import Sequence
from typing import Any, ClassVar, Self

import numpy as np
from jaxtyping import Array

from vit_jax.data.source import Split
from vit_jax.errors import UserError
from vit_jax.models.head import Scaling
from vit_jax.models.params.tree import Params
from vit_jax.tasks.classification.losses import Classification
from vit_jax.tasks.job import Arrays


@dataclasses.dataclass(frozen=True)
class Problem(Classification, abc.ABC):
    """A classifier's bound task for one kind of target. All but `scores` run on the host.

    Attributes:
      scaling: from what the head learns to give to what the saved model gives.
      with_logits: whether `scores` must return the `logits`, even if its scorer needs none.
      score_names: those of its metrics. The first is what a sweep compares.
    """

    scaling: Scaling | None = None
    with_logits: bool = False
    score_names: ClassVar[tuple[str, ...]]

    def fitted(self, train: Split, *, can_scale: bool) -> Self:
        """Returns a copy that knows whatever it needs of the training labels.

        `can_scale` says whether the model ends in a dense layer, into which a `scaling` can be
        folded.
        """
        return self

    @abc.abstractmethod
    def balancing(self, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns class weights, and images' chances of being drawn.

        Either balances the classes.
        """

    def log_priors(self, labels: np.ndarray) -> np.ndarray:
        """Returns the offsets with which `class_balance=logits` evens out the classes' sizes."""
        raise UserError("class_balance=logits needs one label for each image; use weights.")

    def guessing(self, train: Split, *, is_balanced: bool) -> float | None:
        """Returns the training loss at chance, or None if a fall back to it shows no collapse."""
        return None

    @abc.abstractmethod
    def scorer(self, names: Sequence[str]) -> Any:
        """Returns a new `Scorer`, which also has `write(split, outputs, names, folder)`."""

    @abc.abstractmethod
    def calibrated(self, outputs: np.ndarray, labels: np.ndarray, doubt: float) -> Scaling:
        """Returns the scaling that best fits outputs to labels, each wrong with chance `doubt`."""

    def scores(self, params: Params, batch: Arrays) -> dict[str, Array]:
        """Returns the `logits` of the outputs that stand for the data's classes."""
        return {"logits": self._logits(params, batch)[:, np.array(self.outputs)]}
