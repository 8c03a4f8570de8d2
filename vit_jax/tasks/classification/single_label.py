"""Classification with one label for each image."""

import dataclasses
from collections.abc import Sequence

import jax
import numpy as np
from jaxtyping import Array

from vit_jax.data.source import Split
from vit_jax.metrics.classification import SingleLabelScorer
from vit_jax.models.head import Scaling
from vit_jax.models.params.tree import Params
from vit_jax.tasks.classification.losses import top_scores
from vit_jax.tasks.classification.problem import Problem
from vit_jax.tasks.job import Arrays

_SCALES = (0.05, 200.0)


@dataclasses.dataclass(frozen=True)
class SingleLabel(Problem):
    """Softmax classification. There may be 21,000 logits, so they usually stay on the device."""

    score_names = ("top1", "top5", "loss", "balanced_accuracy", "macro_f1", "calibration_error")

    def scores(self, params: Params, batch: Arrays) -> dict[str, Array]:
        """Returns `top_scores`, the `truth`, and the `predicted` class with its `probability`."""
        logits, truth = self._logits(params, batch), self._labels(batch)
        best = {"predicted": logits.argmax(-1), "probability": jax.nn.softmax(logits).max(-1)}
        whole = {"logits": logits} if self.with_logits else {}
        return top_scores(logits, truth) | best | whole | {"truth": truth}

    def balancing(self, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns scikit-learn's `balanced` class weights, and each image's class's weight."""
        sizes = np.bincount(labels, minlength=len(self.outputs))
        weights = (sizes > 0) * len(labels) / (np.count_nonzero(sizes) * sizes.clip(1))
        return weights, weights[labels]

    def log_priors(self, labels: np.ndarray) -> np.ndarray:
        """Returns the logarithm of each class's size over the mean size.

        With these added to its logits in training, a model has no need to learn the sizes. This is
        logit adjustment (Menon et al., 2021), which still works once every image is fitted.
        """
        sizes = np.bincount(labels, minlength=len(self.outputs)).clip(1)
        return np.asarray(np.log(sizes / sizes.mean()))

    def guessing(self, train: Split, *, is_balanced: bool) -> float:
        """Returns the training loss of a model that only knows how large the classes are."""
        return self.chance_loss(None if is_balanced else train.class_sizes)

    def scorer(self, names: Sequence[str]) -> SingleLabelScorer:
        """Returns a new scorer. `names` are those of the model's outputs."""
        return SingleLabelScorer(names)

    def calibrated(self, outputs: np.ndarray, labels: np.ndarray, doubt: float) -> Scaling:
        """Fits a temperature (Guo et al., 2017), which changes no ranking."""
        from scipy import optimize, special

        aimed_at = (1 - doubt) * outputs[np.arange(len(labels)), labels] + doubt * outputs.mean(1)

        def loss(log_scale: float) -> float:
            scale = np.exp(log_scale)
            return float(np.mean(special.logsumexp(scale * outputs, axis=1) - scale * aimed_at))

        best = optimize.minimize_scalar(loss, bounds=np.log(_SCALES))
        return Scaling.of(np.exp(best.x), 0)
