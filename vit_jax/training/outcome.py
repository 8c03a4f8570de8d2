"""The model that a run hands over: a learner's weights, with their head scaled and calibrated."""

import dataclasses
import logging
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from vit_jax.data.pipeline.loader import Feed
from vit_jax.errors import NotFiniteOutputError
from vit_jax.metrics.scorer import Scorer
from vit_jax.models.head import Scaling, scaled_head, split_head
from vit_jax.models.params.tree import Params, overlaid
from vit_jax.tasks.job import Job
from vit_jax.training.compiled_steps import Programs
from vit_jax.training.evaluation import Evaluator
from vit_jax.training.monitor import NotFiniteError
from vit_jax.weights.weights import Weights

_LOG = logging.getLogger(__name__)


class Outcome:
    """Scores parameters that are on the devices, as `load` will give them.

    Attributes:
      table: the last evaluation's, with a row for each class, if its scorer makes one.
    """

    def __init__(self, job: Job, weights: Weights, programs: Programs, batch: int) -> None:
        self._job, self._programs, self._batch = job, programs, batch
        self._weights = dataclasses.replace(weights, params={})  # Only the devices keep them.
        self.table: list[Any] = []

    def weights(self, params: Params) -> Weights:
        """The model, with these parameters."""
        return dataclasses.replace(self._weights, params=params)

    def scores(
        self,
        step: int,
        params: Params,
        scaling: Scaling | None,
        feed: Feed,
        scorer: Callable[[], Scorer],
    ) -> dict[str, float]:
        """Raises `NotFiniteError` unless every one is finite."""
        layout, made = self._programs.layout, scorer()
        if scaling:
            module, size = self._weights.module, self._weights.preprocessing.size
            head = layout.fetch(split_head(module, params, size)[1])
            params = overlaid(params, layout.place(scaled_head(module, head, size, scaling)))
        evaluate = Evaluator(
            self._job.task,
            feed,
            self._batch,
            skip_unreadable=True,
            layout=layout,
            scores=self._programs.scores,
            scorer=lambda: made,
        )
        try:
            metrics = evaluate(params)
        except NotFiniteOutputError:
            raise NotFiniteError(step) from None
        if not all(map(math.isfinite, metrics.values())):
            raise NotFiniteError(step)
        self.table = getattr(made, "table", [])
        return metrics

    def calibrated(self, step: int, params: Params) -> Scaling | None:
        """The job's scaling of the head, and then any calibration's."""
        scaling, calibration = self._job.scaling, self._job.calibration
        if not calibration:
            return scaling
        seen = calibration.scorer()
        self.scores(step, params, scaling, calibration.feed, lambda: seen)
        fitted = calibration.fit(seen)
        _LOG.info("Calibration multiplies step %d's outputs by %.3g.", step, np.mean(fitted.scale))
        return scaling.then(fitted) if scaling else fitted
