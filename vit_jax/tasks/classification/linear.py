"""`method=linear`: only the head trains, on features that are computed once."""

import logging
from typing import Any

import numpy as np

from vit_jax.data.source import Split
from vit_jax.models.head import require_linear_head
from vit_jax.tasks.base import Context
from vit_jax.tasks.classification.features import FeatureFeed
from vit_jax.tasks.classification.task import Classify
from vit_jax.weights.weights import Weights

_LOG = logging.getLogger(__name__)


class LinearProbe(Classify):
    """Trains a classifier's head on the features of its frozen backbone."""

    def feed(
        self,
        settings: Any,
        split: Split,
        weights: Weights,
        context: Context,
        *,
        trains: bool = False,
        chances: np.ndarray | None = None,
    ) -> FeatureFeed:
        """Returns a feed of the split's features, in place of its images."""
        if trains:
            require_linear_head(weights.module, weights.preprocessing.size)
            _LOG.info("Only the head trains, on the features of evaluation crops, with no flips.")
        return FeatureFeed(split, context.features.under(weights, settings), chances)
