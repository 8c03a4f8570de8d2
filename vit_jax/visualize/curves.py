"""Draws the losses, scores and learning rates of runs against their steps."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from vit_jax.visualize.sheets import drawable

_POINTS = 1000
_DASHES = ("-", "--", ":", "-.")
_PANELS = {
    "Loss": ("train_loss", "test_loss"),
    "Score": (
        *("accuracy_test", "top5_test", "mean_ap_test", "macro_auroc_test", "r2_test"),
        *("miou", "box_ap", "box_ap50", "mask_ap", "mask_ap50"),
    ),
    "Learning rate": ("lr",),
}


def thin_rows(rows: list[dict[str, float]]) -> list[dict[str, float]]:
    """Returns rows of metrics, thinned out evenly if there are more than a picture can show."""
    if len(rows) < 8 * _POINTS:
        return rows
    # One row of each kind, such as training or evaluation, is kept in each interval of steps.
    spread = {(frozenset(row), row["step"] * _POINTS // rows[-1]["step"]): row for row in rows}
    return sorted(spread.values(), key=lambda row: row["step"])


def draw_curves(rows: Sequence[Mapping[str, float]], path: Path) -> None:
    """Draws the rows of one run's `metrics.jsonl`, with related metrics in one panel."""
    from matplotlib.figure import Figure  # Slow to import, and not needed before the first step.

    figure = Figure(figsize=(4 * len(_PANELS), 3.2))
    figure.subplots_adjust(left=0.06, right=0.98, bottom=0.16, wspace=0.3)
    for column, (title, names) in enumerate(_PANELS.items(), 1):
        axes = figure.add_subplot(1, len(_PANELS), column, title=title, xlabel="step")
        axes.grid(alpha=0.3)
        for name in names:
            if any(name in row for row in rows):
                axes.plot(*_series(rows, name), marker=".", markersize=4, label=name)
                axes.legend(frameon=False)
    figure.savefig(path, dpi=100)


def draw_runs(runs: Mapping[str, Sequence[Mapping[str, float]]], path: Path) -> None:
    """Draws a panel for each metric, with a line in it for each run."""
    from matplotlib.figure import Figure
    from matplotlib.lines import Line2D

    reported = {name for rows in runs.values() for row in rows for name in row}
    names = [name for panel in _PANELS.values() for name in panel if name in reported]
    panel_rows = math.ceil(len(names) / 3)
    figure = Figure(figsize=(12, 3.2 * panel_rows + 0.4 + 0.08 * len(runs)), layout="constrained")
    styles: dict[str, Any] = {
        run: {"color": f"C{n % 10}", "linestyle": _DASHES[n // 10 % len(_DASHES)], "marker": "."}
        for n, run in enumerate(runs)
    }
    for index, name in enumerate(names, 1):
        axes = figure.add_subplot(panel_rows, 3, index, title=name, xlabel="step")
        axes.grid(alpha=0.3)
        for run, rows in runs.items():
            axes.plot(*_series(rows, name), markersize=4, **styles[run])
    handles = [Line2D([], [], **style) for style in styles.values()]
    titles = [*map(drawable, runs)]
    legend = figure.legend(handles, titles, loc="outside lower center", ncols=3, frameon=False)
    for text in legend.get_texts():
        text.set_parse_math(False)
    figure.savefig(path, dpi=100)


def _series(rows: Sequence[Mapping[str, float]], name: str) -> tuple[list[float], list[float]]:
    having = [row for row in rows if name in row]
    return [row["step"] for row in having], [row[name] for row in having]
