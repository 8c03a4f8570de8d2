"""A run's scalars against its steps."""

from collections.abc import Mapping, Sequence
from pathlib import Path

_POINTS = 1000
_PANELS = {
    "Loss": ("train_loss", "test_loss"),
    "Score": ("accuracy_test", "top5_test", "miou", "box_ap", "box_ap50", "mask_ap", "mask_ap50"),
    "Learning rate": ("lr",),
}


def thinned(rows: list[dict[str, float]]) -> list[dict[str, float]]:
    """Once there are more lines than a picture can show, an even spread of each kind of line."""
    if len(rows) < 8 * _POINTS:
        return rows
    spread = {(frozenset(row), row["step"] * _POINTS // rows[-1]["step"]): row for row in rows}
    return sorted(spread.values(), key=lambda row: row["step"])


def draw_curves(rows: Sequence[Mapping[str, float]], path: Path) -> None:
    """Draws the lines of a `metrics.jsonl` file."""
    from matplotlib.figure import Figure  # Slow to import, and not needed before the first step.

    figure = Figure(figsize=(4 * len(_PANELS), 3.2))
    figure.subplots_adjust(left=0.06, right=0.98, bottom=0.16, wspace=0.3)
    for column, (title, names) in enumerate(_PANELS.items(), 1):
        axes = figure.add_subplot(1, len(_PANELS), column, title=title, xlabel="step")
        axes.grid(alpha=0.3)
        for name in names:
            if points := [(row["step"], row[name]) for row in rows if name in row]:
                axes.plot(*zip(*points, strict=True), marker=".", markersize=4, label=name)
                axes.legend(frameon=False)
    figure.savefig(path, dpi=100)
