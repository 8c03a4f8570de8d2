"""Draws the losses, scores and learning rates of runs against their steps."""

import collections
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from vit_jax.visualize.sheets import drawable

_POINTS = 1000
_DASHES = ("-", "--", ":", "-.")
VALIDATION = "validation_"  # The start of the name of a score on validation images.
LOGGED_RATE = "lr, where logged"  # For a workdir that has not stored its schedule. It gets no line.
_SCORES = ("accuracy", "top5", "mean_ap", "macro_auroc", "r2")
_DENSE_SCORES = ("miou", "box_ap", "box_ap50", "mask_ap", "mask_ap50")
_PANELS = {
    "Loss": ("train_loss", "test_loss", f"{VALIDATION}loss"),
    "Score": (
        *(f"{name}_test" for name in _SCORES),
        *_DENSE_SCORES,
        *(VALIDATION + name for name in ("top1", *_SCORES, *_DENSE_SCORES)),
    ),
    "Learning rate": ("lr", LOGGED_RATE),
}

Rows = Sequence[Mapping[str, float]]


def thin_rows(rows: list[dict[str, float]]) -> list[dict[str, float]]:
    """Returns rows of metrics, thinned out evenly if there are more than a picture can show."""
    if len(rows) < 8 * _POINTS:
        return rows
    # One row of each kind, such as training or evaluation, is kept in each interval of steps.
    spread = {(frozenset(row), row["step"] * _POINTS // rows[-1]["step"]): row for row in rows}
    return sorted(spread.values(), key=lambda row: row["step"])


def draw_curves(rows: Rows, path: Path) -> None:
    """Draws the rows of one run's metrics, with related metrics in one panel."""
    from matplotlib.figure import Figure  # Slow to import, and not needed before the first step.

    figure = Figure(figsize=(4 * len(_PANELS), 3.2))
    figure.subplots_adjust(left=0.06, right=0.98, bottom=0.16, wspace=0.3)
    for column, (title, names) in enumerate(_PANELS.items(), 1):
        axes = figure.add_subplot(1, len(_PANELS), column, title=title, xlabel="step")
        axes.grid(alpha=0.3)
        for name in names:
            if any(name in row for row in rows):
                _plot(axes, [rows], name, label=name)
                axes.legend(frameon=False)
    figure.savefig(path, dpi=100)


def draw_runs(settings: Mapping[str, Sequence[Rows]], path: Path) -> None:
    """Draws a panel for each metric, with a line for each setting, given the rows of its seeds."""
    from matplotlib.figure import Figure
    from matplotlib.lines import Line2D

    reported = {name for runs in settings.values() for rows in runs for x in rows for name in x}
    names = [name for panel in _PANELS.values() for name in panel if name in reported]
    panel_rows = math.ceil(len(names) / 3)
    height = 3.2 * panel_rows + 0.4 + 0.08 * len(settings)
    figure = Figure(figsize=(12, height), layout="constrained")
    styles: dict[str, Any] = {
        title: {"color": f"C{n % 10}", "linestyle": _DASHES[n // 10 % len(_DASHES)]}
        for n, title in enumerate(settings)
    }
    for index, name in enumerate(names, 1):
        axes = figure.add_subplot(panel_rows, 3, index, title=name, xlabel="step")
        axes.grid(alpha=0.3)
        for title, runs in settings.items():
            _plot(axes, runs, name, **styles[title])
    handles = [Line2D([], [], **style) for style in styles.values()]
    titles = [*map(drawable, settings)]
    legend = figure.legend(handles, titles, loc="outside lower center", ncols=3, frameon=False)
    for text in legend.get_texts():
        text.set_parse_math(False)
    figure.savefig(path, dpi=100)


def over_seeds(runs: Sequence[Rows], name: str) -> tuple[list[float], np.ndarray, np.ndarray]:
    """Returns the steps at which all the runs have a metric, and its mean and sample deviation."""
    values = collections.defaultdict(list)
    for row in (row for rows in runs for row in rows if name in row):
        values[row["step"]].append(row[name])
    steps = sorted(step for step in values if len(values[step]) == len(runs))
    table = np.reshape([values[step] for step in steps], (len(steps), len(runs)))
    return steps, table.mean(axis=1), table.std(axis=1, ddof=min(len(runs) - 1, 1))


def _plot(axes: Any, runs: Sequence[Rows], name: str, **style: Any) -> None:
    """Draws the runs' mean, in a band of one deviation to each side if there are several."""
    steps, mean, deviation = over_seeds(runs, name)
    style |= {"linestyle": "none"} if name == LOGGED_RATE else {}
    (line,) = axes.plot(steps, mean, marker="" if name == "lr" else ".", markersize=4, **style)
    if len(runs) > 1 and len(steps) == 1:  # A band around one point would have no width.
        axes.errorbar(steps, mean, deviation, color=line.get_color(), capsize=4, alpha=0.6)
    elif len(runs) > 1:
        band = {"color": line.get_color(), "alpha": 0.2, "linewidth": 0}
        axes.fill_between(steps, mean - deviation, mean + deviation, **band)
