"""Scores and calibrates the parameters of a run that is in progress."""

import dataclasses
import logging
import math
from typing import Any

import numpy as np

from vit_jax.data.pipeline.loader import Feed
from vit_jax.errors import NotFiniteOutputError
from vit_jax.metrics.scorer import Scorer
from vit_jax.models.head import Scaling, scaled_head, split_head
from vit_jax.models.params.tree import Params, merge_params
from vit_jax.tasks.job import Job
from vit_jax.training.compiled_steps import CompiledSteps
from vit_jax.training.evaluation import Evaluator
from vit_jax.training.monitor import NotFiniteError
from vit_jax.weights.weights import Weights

_LOG = logging.getLogger(__name__)


class RunEvaluator:
    """Scores parameters that are on the devices, with their head scaled as `load` will scale it.

    Attributes:
      table: the last evaluation's scores for each class, if its scorer makes such a table.
    """

    def __init__(self, job: Job, weights: Weights, programs: CompiledSteps, batch: int) -> None:
        self._job, self._programs, self._batch = job, programs, batch
        self._weights = dataclasses.replace(weights, params={})  # Only the devices keep them.
        self.table: list[Any] = []

    def weights(self, params: Params) -> Weights:
        """Returns the run's model with these parameters."""
        return dataclasses.replace(self._weights, params=params)

    def score(
        self, step: int, params: Params, scaling: Scaling | None, feed: Feed, scorer: Scorer
    ) -> dict[str, float]:
        """Returns a split's metrics, or raises `NotFiniteError` if one is not finite."""
        layout = self._programs.layout
        if scaling:
            module, size = self._weights.module, self._weights.preprocessing.size
            head = layout.fetch(split_head(module, params, size)[1])
            params = merge_params(params, layout.place(scaled_head(module, head, size, scaling)))
        evaluate = Evaluator(
            self._job.task,
            feed,
            self._batch,
            skip_unreadable=True,
            layout=layout,
            scores=self._programs.scores,
            scorer=lambda: scorer,
        )
        try:
            metrics = evaluate(params)
        except NotFiniteOutputError:
            raise NotFiniteError(step) from None
        if not all(map(math.isfinite, metrics.values())):
            raise NotFiniteError(step)
        self.table = getattr(scorer, "table", [])
        return metrics

    def calibrate(self, step: int, params: Params) -> Scaling | None:
        """Returns the head's scaling: the job's own, followed by any calibration's."""
        scaling, calibration = self._job.scaling, self._job.calibration
        if not calibration:
            return scaling
        outputs = calibration.scorer()
        self.score(step, params, scaling, calibration.feed, outputs)
        fitted = calibration.fit(outputs)
        _LOG.info("Calibration multiplies step %d's outputs by %.3g.", step, np.mean(fitted.scale))
        return scaling.then(fitted) if scaling else fitted
