"""Scores a model on a split, with every image counted once."""

import contextlib
import itertools
import logging
import math
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from vit_jax.data import damage
from vit_jax.data.pipeline.loader import Feed
from vit_jax.devices import hosts, parallel
from vit_jax.devices.sharding import LAYOUTS, Layout
from vit_jax.errors import UserError
from vit_jax.io.console import columns, progress_bar
from vit_jax.io.spreadsheets import write_table
from vit_jax.metrics.intervals import INTERVALS
from vit_jax.metrics.scorer import MeanScorer, Scorer
from vit_jax.models.params.tree import Params
from vit_jax.names import one_line
from vit_jax.splits.scoring import SEEN_IN_TRAINING
from vit_jax.tasks.job import BoundTask
from vit_jax.training.compiled_steps import compiled_scores

_LOG = logging.getLogger(__name__)

# The results whose names start with one of these are left out of the one-line summary.
_NOT_SUMMARISED = re.compile(
    "examples|skipped|train_|collapsed_|stopped_|best[/_]|fewshot/|iou/"
    "|start_validation_|intervals$|cross_validation$"
)
_MOST_LOGGED = 41  # A heading, and a screen of classes.


class Evaluator:
    """Scores any number of sets of parameters on one split, and compiles only once.

    `scores` is the task's evaluation step, if the caller has compiled it already. `scorer` makes
    the object that turns that step's outputs into metrics.
    """

    def __init__(
        self,
        task: BoundTask,
        loader: Feed,
        batch: int,
        *,
        skip_unreadable: bool,
        precision: str = "auto",
        layout: Layout = LAYOUTS["pmap"],
        scores: Callable[..., Any] | None = None,
        scorer: Callable[[], Scorer] = MeanScorer,
    ) -> None:
        self._batch = parallel.evaluation_batch(batch, loader.split.size)
        self._scores = scores or compiled_scores(task, layout, precision)
        self._layout, self._scorer = layout, scorer
        self._loader, self._skip_unreadable = loader, skip_unreadable

    def __call__(self, params: Params) -> dict[str, float]:
        """Returns `examples`, each metric, and `skipped`, for parameters on the devices."""
        scorer, examples, own = self._scorer(), 0, parallel.local_examples
        split, damaged = self._loader.split, []
        with (
            contextlib.closing(self._loader.evaluation(self._batch)) as batches,
            progress_bar("Evaluating", math.ceil(split.size / self._batch)) as advance,
        ):
            for batch in parallel.on_devices(batches, prefetch=1):
                for message in batch.unreadable:
                    if not self._skip_unreadable:
                        raise UserError(f"{message} Remove it, or pass --skip_unreadable.")
                    damaged.append(message)
                    damage.require_few_damaged(damaged, split.size, split.name)
                    _LOG.warning("%s It is left out of the evaluation.", message)
                scores = self._scores(params, self._layout.fed(batch.arrays))
                facts = {name: own(x) for name, x in batch.arrays.items() if name != "image"}
                rows = np.flatnonzero(facts["mask"]).tolist()
                scorer.add(facts, {name: own(x) for name, x in scores.items()}, rows)
                examples += len(rows)
                advance()
        counts, totals, messages = zip(
            *hosts.gather([examples, scorer.totals(), damaged]), strict=True
        )
        damage.require_few_damaged([*itertools.chain(*messages)], split.size, split.name)
        examples = sum(counts)
        metrics = scorer.metrics(totals, examples)
        return {"examples": examples, **metrics, "skipped": split.size - examples}


def write_classes(table: Sequence[Sequence[Any]], folder: Path | None) -> None:
    """Writes any table of scores for each class to classes.csv, and logs it if it is short."""
    if table and folder:
        write_table(folder / "classes.csv", table[0], table[1:])
    if 0 < len(table) <= _MOST_LOGGED:
        cells = [[f"{x:.4f}" if isinstance(x, float) else str(x) for x in row] for row in table]
        _LOG.info("%s", columns(cells))


def format_metrics(metrics: dict[str, Any]) -> str:
    """Returns an evaluation's metrics, or a run's results, as one line of text."""
    names = [name for name in metrics if not _NOT_SUMMARISED.match(name)]
    means = [f"{name} {format_score(metrics, name)}" for name in names]
    skipped = f" ({metrics['skipped']} unreadable ones skipped)" if metrics["skipped"] else ""
    seen = metrics.get(SEEN_IN_TRAINING)
    flattered = f"; the model was trained on {seen} of them" if seen else ""
    return f"{one_line(', '.join(means))} on {metrics['examples']} images{skipped}{flattered}"


def format_score(metrics: dict[str, Any], name: str) -> str:
    """Returns one score as text, with its interval in brackets if it has one."""
    interval = metrics.get(INTERVALS, {}).get(name)
    return f"{metrics[name]:.4f}" + (" [{:.3f}, {:.3f}]".format(*interval) if interval else "")
