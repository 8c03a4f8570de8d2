"""Now `vit_jax.tasks.dense`, `vit_jax.tasks.segmentation` and `vit_jax.tasks.detection`."""

from collections.abc import Callable
from pathlib import Path

from vit_jax.training.classifier import ClassifierRun

from vit_jax.checkpoints.weights import Weights
from vit_jax.config.settings import Settings
from vit_jax.data.dense.source import Scenes
from vit_jax.models.backbone import predicts
from vit_jax.tasks.bound import Scorer
from vit_jax.tasks.dense import loader_for
from vit_jax.tasks.table import USUAL
from vit_jax.training.reuse import Reuse

__all__ = ["DenseRun", "loader_for", "scorer_for"]


class DenseRun(ClassifierRun):
    """The same, for the head that the settings name."""

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings, None, Reuse())


def scorer_for(split: Scenes, weights: Weights, folder: Path | None) -> Callable[[], Scorer]:
    """Makes the scorer of each evaluation."""
    return USUAL[predicts(weights.module)].scorer(split, weights, folder)  # type: ignore[attr-defined]
