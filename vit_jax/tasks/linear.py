"""`method=linear`: only the head trains, on features that are computed once."""

import dataclasses
import logging
from typing import Any

from jaxtyping import Array

from vit_jax.checkpoints.weights import Weights
from vit_jax.data.loader import Feed
from vit_jax.models.head import apply_head, require_linear_head
from vit_jax.models.params import Params
from vit_jax.tasks.base import Context
from vit_jax.tasks.bound import Arrays
from vit_jax.tasks.classification import Classification, Classify, ClassifySettings
from vit_jax.tasks.features import FeatureFeed, ReadingSettings
from vit_jax.tasks.forward import Forward
from vit_jax.tasks.start import Data

_LOG = logging.getLogger(__name__)


class HeadOnly(Classification):
    """For batches that hold the head's inputs as `features`, in place of images."""

    def _logits(self, params: Params, batch: Arrays) -> Array:
        return apply_head(self.module, params, self.preprocessing.size, batch["features"])

    def _training_logits(
        self, model: Forward, batch: Arrays, targets: Array
    ) -> tuple[Array, Array]:
        return self._logits(model.params, batch), targets


@dataclasses.dataclass(frozen=True)
class ProbeSettings(ClassifySettings, ReadingSettings):
    """A classifier's keys, and those for computing features."""


class LinearProbe(Classify):
    """Classification, with the rest of the model as it is in evaluation."""

    reads = ProbeSettings
    bound = HeadOnly

    def feeds(
        self, settings: Any, data: Data, weights: Weights, context: Context
    ) -> tuple[Feed, Feed]:
        """Batches of features."""
        require_linear_head(weights.module, weights.preprocessing.size)
        _LOG.info("Only the head trains, on the features of evaluation crops, with no flips.")
        features_of = context.features.under(weights, settings)
        return FeatureFeed(data.train, features_of), FeatureFeed(data.test, features_of)
