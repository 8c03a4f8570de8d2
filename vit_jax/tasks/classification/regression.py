"""Regression of one value or several for each image."""

import dataclasses
import logging
from collections.abc import Mapping, Sequence
from typing import Self

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from vit_jax.config import unused_keys
from vit_jax.data.source import Split
from vit_jax.errors import UserError, abridged
from vit_jax.metrics.outputs import WholeSplitScorer
from vit_jax.models.head import Scaling
from vit_jax.tasks.classification.problem import Problem
from vit_jax.tasks.job import Arrays

_LOG = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Regression(Problem):
    """The squared error of standardised targets, so that one learning rate suits any units."""

    score_names = ("r2", "mae", "rmse", "loss")

    def fitted(self, train: Split, *, can_scale: bool) -> Self:
        """Adds the scaling with which the saved head predicts in the targets' own units."""
        if not can_scale:
            _LOG.warning("The model ends in no dense layer, so the targets are not standardised.")
            return self
        values = np.array(train.labels(), float)
        deviations = values.std(axis=0)
        if len(flat := np.flatnonzero(deviations <= 1e-6 * np.abs(values).max(axis=0))):
            raise UserError(
                f"Target number {abridged([str(x + 1) for x in flat])} is constant, or varies only "
                "in its seventh digit, which float32 loses; leave it out of label_column, or "
                "subtract a constant from it."
            )
        scaling = Scaling.of(deviations, values.mean(axis=0))
        return dataclasses.replace(self, scaling=scaling)

    def balancing(self, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Refuses `class_balance`, since a regression has no classes."""
        raise unused_keys.unused_key_error("class_balance", "a regression has no classes")

    def scorer(self, names: Sequence[str]) -> "RegressionScorer":
        """Returns a new scorer. `names` are those of the model's outputs."""
        return RegressionScorer([names[x] for x in self.outputs])

    def calibrated(self, outputs: np.ndarray, labels: np.ndarray, doubt: float) -> Scaling:
        """Fits a least-squares line to each target. Its slope is kept positive."""
        centred, variances = outputs - outputs.mean(axis=0), outputs.var(axis=0)
        slopes = (centred * (labels - labels.mean(axis=0))).mean(axis=0)
        slopes = np.divide(slopes, variances, np.ones_like(slopes), where=variances > 0)
        slopes = slopes.clip(0.05, 200)
        return Scaling.of(slopes, labels.mean(axis=0) - slopes * outputs.mean(axis=0))

    def scalars(self, metrics: Mapping[str, float]) -> dict[str, float]:
        """Returns the curves' metrics without the loss, whose units differ from training's."""
        return super().scalars({name: x for name, x in metrics.items() if name != "loss"})

    def _targets(self, batch: Arrays, classes: int) -> Array:
        scale, offset = map(jnp.asarray, self.scaling or (1, 0))
        return (batch["label"] - offset) / scale

    def _losses(self, logits: Array, targets: Array) -> Array:
        return jnp.square(logits - targets).mean(axis=-1)


class RegressionScorer(WholeSplitScorer):
    """The `Scorer` of a regression. Each metric is a mean over the targets."""

    def compute(self, predictions: np.ndarray, labels: np.ndarray) -> dict[str, float]:
        """Returns R squared, the mean absolute error, the RMSE, and the squared error as `loss`."""
        from sklearn import metrics  # It takes a second.

        if len(labels) < 2:
            raise UserError("A regression needs two images or more to be scored on.")
        errors = predictions - labels
        r2 = metrics.r2_score(labels, predictions, multioutput="raw_values")
        squared = np.square(errors).mean(axis=0)
        each = np.stack([r2, np.abs(errors).mean(axis=0), np.sqrt(squared), squared], axis=1)
        rows = zip(self.names, each[:, :3].tolist(), strict=True)
        self.table = [("target", *Regression.score_names[:3]), *((x, *y) for x, y in rows)]
        return dict(zip(Regression.score_names, each.mean(axis=0).tolist(), strict=True))
