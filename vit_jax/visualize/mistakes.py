"""What `eval --out` writes of a model's errors: a confusion matrix, and the worst mistakes."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from jaxtyping import Int
from matplotlib.figure import Figure

from vit_jax.data.decode import Pixels
from vit_jax.files import replacing
from vit_jax.names import printable
from vit_jax.spreadsheets import write_table
from vit_jax.visualize.sheets import contact_sheet

PICTURED = 30

_MOST_NAMED, _MOST_NUMBERED, _NAME_LENGTH = 50, 20, 24


class Mistake(NamedTuple):
    """An image that was given the class `predicted`. A probability is the model's for a class."""

    image: str
    label: str
    predicted: str
    label_probability: float
    predicted_probability: float


def write_confusion(
    counts: Int[np.ndarray, "labels predictions"], names: Sequence[str], folder: Path
) -> None:
    """confusion.csv and confusion.png. `names` are the columns', of which the rows' come first."""
    rows = ([name, *row.tolist()] for name, row in zip(names, counts, strict=False))
    write_table(folder / "confusion.csv", ["label \\ predicted", *names], rows)

    figure = Figure(figsize=(8.5, 7.5) if len(names) > 12 else (6.5, 5.5), layout="constrained")
    axes = figure.add_subplot(title="Confusion matrix", xlabel="predicted", ylabel="label")
    shares = counts.astype(np.float32) / counts.sum(axis=1, keepdims=True, dtype=np.float32).clip(1)
    drawn = axes.imshow(shares, cmap="Blues", vmin=0, vmax=1, aspect="auto")
    figure.colorbar(drawn, label="share of the label", shrink=0.8)
    if len(names) <= _MOST_NAMED:
        short = [printable(name)[:_NAME_LENGTH] for name in names]
        axes.set_xticks(range(len(short)), short, rotation=90, parse_math=False)
        axes.set_yticks(range(len(counts)), short[: len(counts)], parse_math=False)
    if len(names) <= _MOST_NUMBERED:
        for (row, column), count in np.ndenumerate(counts):
            share = shares[row, column]
            text = str(count) if counts.max() < 10_000 else f"{share:.0%}"
            colour = "white" if share > 0.5 else "black"
            axes.text(column, row, text, ha="center", va="center", color=colour, fontsize=8)
    with replacing(folder / "confusion.png") as scratch:
        figure.savefig(scratch, dpi=100)


def write_mistakes(mistakes: Sequence[Mistake], images: Iterable[Pixels], folder: Path) -> None:
    """mistakes.csv has them all, and mistakes.png those that `images` has the pixels of."""
    write_table(folder / "mistakes.csv", Mistake._fields, mistakes)
    tiles = [
        (f"label: {x.label}\n{x.predicted_probability:.0%}: {x.predicted}", pixels)
        for x, pixels in zip(mistakes, images, strict=False)
    ]
    if not tiles:
        (folder / "mistakes.png").unlink(missing_ok=True)  # It would be another evaluation's.
        return
    with replacing(folder / "mistakes.png") as scratch:
        contact_sheet(tiles, columns=6).save(scratch)
