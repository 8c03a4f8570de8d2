"""Writes what `eval --out` shows of a model's errors: a confusion matrix and the worst mistakes."""

import math
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from jaxtyping import Int
from matplotlib.figure import Figure
from scipy import sparse

from vit_jax.data.decode import Pixels
from vit_jax.io.files import replacing
from vit_jax.io.spreadsheets import write_table
from vit_jax.visualize.sheets import contact_sheet, drawable

PICTURED = 30  # How many of the worst mistakes are drawn.

# With more classes than these, the picture leaves out their names, and its cells' counts.
_MAX_NAMED, _MAX_NUMBERED = 50, 20
_NAME_LENGTH = 24
_MAX_CELLS = 1000 * 1000  # ImageNet's matrix is still written whole.


class Mistake(NamedTuple):
    """A misclassified image, with the model's probabilities for its true and predicted classes."""

    image: str
    label: str
    predicted: str
    label_probability: float
    predicted_probability: float


def write_confusion(
    counts: Int[np.ndarray, "labels predictions"] | sparse.csr_array,
    names: Sequence[str],
    folder: Path,
) -> None:
    """Writes confusion.csv and confusion.png. The rows are the first of the columns' `names`.

    For a very large matrix, the table lists the cells that are not zero, and the picture shows the
    classes that take part in the most mistakes.
    """
    matrix = sparse.csr_array(counts)
    sizes = matrix.sum(axis=1)
    if math.prod(matrix.shape) <= _MAX_CELLS:
        whole = matrix.toarray()
        rows = ([name, *row.tolist()] for name, row in zip(names, whole, strict=False))
        write_table(folder / "confusion.csv", ["label \\ predicted", *names], rows)
        _draw_confusion(whole, sizes, names, "Confusion matrix", folder)
        return

    cells = matrix.tocoo()
    pairs = zip(cells.row, cells.col, cells.data.tolist(), strict=True)
    listed = ((names[label], names[predicted], count) for label, predicted, count in pairs)
    write_table(folder / "confusion.csv", ["label", "predicted", "count"], listed)
    wrong = cells.data * (cells.row != cells.col)
    errors = np.bincount(cells.row, wrong, len(names)) + np.bincount(cells.col, wrong, len(names))
    columns = np.sort(np.argsort(-errors, kind="stable")[:_MAX_NAMED])
    worst_row = errors[: len(sizes)].argmax()  # The picture needs at least one row.
    columns = np.union1d(columns, [worst_row])[:_MAX_NAMED]
    labels = columns[columns < len(sizes)]
    title = f"The {len(columns)} most confused of {len(names):,} classes"
    part = matrix[labels][:, columns].toarray()
    _draw_confusion(part, sizes[labels], [names[x] for x in columns], title, folder)


def _draw_confusion(
    counts: np.ndarray, sizes: np.ndarray, names: Sequence[str], title: str, folder: Path
) -> None:
    figure = Figure(figsize=(8.5, 7.5) if len(names) > 12 else (6.5, 5.5), layout="constrained")
    axes = figure.add_subplot(title=title, xlabel="predicted", ylabel="label")
    shares = (counts / sizes[:, None].clip(1)).astype(np.float32)
    drawn = axes.imshow(shares, cmap="Blues", vmin=0, vmax=1, aspect="auto")
    figure.colorbar(drawn, label="share of the label", shrink=0.8)
    if len(names) <= _MAX_NAMED:
        short = [drawable(name)[:_NAME_LENGTH] for name in names]
        axes.set_xticks(range(len(short)), short, rotation=90, parse_math=False)
        axes.set_yticks(range(len(counts)), short[: len(counts)], parse_math=False)
    if len(names) <= _MAX_NUMBERED:
        for (row, column), count in np.ndenumerate(counts):
            share = shares[row, column]
            text = str(count) if counts.max() < 10_000 else f"{share:.0%}"
            colour = "white" if share > 0.5 else "black"
            axes.text(column, row, text, ha="center", va="center", color=colour, fontsize=8)
    with replacing(folder / "confusion.png") as scratch:
        figure.savefig(scratch, dpi=100)


def write_mistakes(mistakes: Sequence[Mistake], images: Iterable[Pixels], folder: Path) -> None:
    """Writes all the mistakes to mistakes.csv, and those that `images` covers to mistakes.png."""
    write_table(folder / "mistakes.csv", Mistake._fields, mistakes)
    tiles = []
    for mistake, pixels in zip(mistakes, images, strict=False):
        guess = f"{mistake.predicted_probability:.0%}: {drawable(mistake.predicted)}"
        tiles.append((f"label: {drawable(mistake.label)}\n{guess}", pixels))
    if tiles:
        with replacing(folder / "mistakes.png") as scratch:
            contact_sheet(tiles, columns=6).save(scratch)
