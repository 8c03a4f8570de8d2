"""Scoring a model on a split, with every image counted once."""

import collections
import contextlib
import logging
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from vit_jax.checkpoints.weights import Params
from vit_jax.console import progress_bar
from vit_jax.data.loader import Feed
from vit_jax.errors import UserError
from vit_jax.tasks.task import Task
from vit_jax.training import hosts, parallel
from vit_jax.training.programs import compiled_scores
from vit_jax.training.sharding import LAYOUTS, Layout

_LOG = logging.getLogger(__name__)


class Evaluator:
    """Compiles once, and can then score any number of parameter sets.

    `scores` is the task's, if the caller has it compiled already.
    """

    def __init__(
        self,
        task: Task,
        loader: Feed,
        batch: int,
        *,
        skip_unreadable: bool,
        precision: str = "auto",
        layout: Layout = LAYOUTS["pmap"],
        scores: Callable[..., Any] | None = None,
    ) -> None:
        self._batch = parallel.evaluation_batch(batch, loader.split.size)
        self._scores = scores or compiled_scores(task, layout, precision)
        self._layout = layout
        self._loader, self._skip_unreadable = loader, skip_unreadable

    def __call__(self, params: Params) -> dict[str, float]:
        """Returns `examples`, each metric's mean, and `skipped`. `params` are in the layout."""
        totals: dict[str, float] = collections.defaultdict(float)
        with (
            contextlib.closing(self._loader.evaluation(self._batch)) as batches,
            progress_bar("Evaluating", math.ceil(self._loader.split.size / self._batch)) as advance,
        ):
            for batch in parallel.on_devices(batches, prefetch=1):
                for message in batch.unreadable:
                    if not self._skip_unreadable:
                        raise UserError(f"{message} Remove it, or pass --skip_unreadable.")
                    _LOG.warning("%s It is left out of the evaluation.", message)
                mask = np.asarray(batch.arrays["mask"])
                for name, values in self._scores(params, self._layout.fed(batch.arrays)).items():
                    totals[name] += float(parallel.own_rows(values)[mask].sum(dtype=np.float64))
                totals["examples"] += int(mask.sum())
                advance()
        everyone = hosts.gather(totals)
        totals = {name: sum(host[name] for host in everyone) for name in totals}
        examples = int(totals.pop("examples"))
        means = {name: total / examples for name, total in totals.items()}
        return {"examples": examples, **means, "skipped": self._loader.split.size - examples}


def describe(metrics: dict[str, float]) -> str:
    """An evaluation, or a run's results, as one line of text."""
    counts = ("examples", "skipped", "train_", "collapsed_", "fewshot/")
    means = [f"{name} {x:.4f}" for name, x in metrics.items() if not name.startswith(counts)]
    skipped = f" ({metrics['skipped']} unreadable ones skipped)" if metrics["skipped"] else ""
    return f"{', '.join(means)} on {metrics['examples']} images{skipped}"
