"""Draws some settings' scores against what they cost."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from vit_jax.visualize.sheets import drawable


class Point(NamedTuple):
    """A setting, with its mean score and that score's deviation over the seeds."""

    title: str
    cost: float
    score: float
    deviation: float | None


def draw_points(points: Sequence[Point], cost: str, score: str, path: Path) -> None:
    """Draws each point with a bar of one deviation to each side, on axes with these names."""
    from matplotlib.figure import Figure  # Importing it takes a noticeable time.

    figure = Figure(figsize=(6.4, 4 + 0.2 * len(points)), layout="constrained")
    axes = figure.add_subplot(xlabel=cost.replace("_", " "))
    axes.set_ylabel(drawable(score), parse_math=False)
    axes.grid(alpha=0.3)
    handles = [axes.errorbar(x.cost, x.score, x.deviation, fmt="o", capsize=3)[0] for x in points]
    titles = [drawable(point.title) for point in points]
    legend = figure.legend(handles, titles, loc="outside lower center", frameon=False)
    for text in legend.get_texts():
        text.set_parse_math(False)
    figure.savefig(path, dpi=100)
