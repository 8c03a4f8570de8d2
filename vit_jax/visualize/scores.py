"""Draws a bar chart of the accuracy on each of VTAB's tasks."""

from collections.abc import Sequence
from pathlib import Path

# A task's name, its group, the accuracy as a fraction, and its spread if that is known.
Bar = tuple[str, str, float, float | None]


def draw_scores(bars: Sequence[Bar], groups: Sequence[str], title: str, path: Path) -> None:
    """Draws the bars into a file, with a colour for each group of tasks."""
    from matplotlib.figure import Figure  # Slow to import.

    figure = Figure(figsize=(7.5, 1.6 + 0.28 * len(bars)), layout="constrained")
    axes = figure.add_subplot(title=title, xlabel="test top-1, %", xlim=(0, 108))
    for colour, group in enumerate(groups):
        if ours := [bar for bar in bars if bar[1] == group]:
            names, _, scores, spreads = zip(*ours, strict=True)
            errors = [100 * (x or 0) for x in spreads] if any(spreads) else None
            widths = [100 * score for score in scores]
            drawn = axes.barh(names, widths, xerr=errors, color=f"C{colour}", label=group)
            axes.bar_label(drawn, fmt="%.1f", padding=3)
    axes.invert_yaxis()
    if bars:
        figure.legend(loc="outside lower center", ncols=len(groups), frameon=False)
    figure.savefig(path, dpi=100)
