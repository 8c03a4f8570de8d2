"""An evaluation of a classifier that also keeps what each image was taken for."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from vit_jax.data.source import Split
from vit_jax.released import moved
from vit_jax.tasks.bound import Means, Rows
from vit_jax.visualize import mistakes

__getattr__ = moved(Reviewed="vit_jax.tasks.classification")


class Review(Means):
    """The `Scorer` of a `Reviewed` task, on one host. It is given the batches in order."""

    def __init__(self) -> None:
        super().__init__()
        self._seen = 0
        self._parts: list[list[np.ndarray]] = []

    def add(self, batch: Rows, scores: Rows, rows: Sequence[int]) -> None:
        """Adds some examples."""
        scores, places = dict(scores), self._seen + np.arange(len(batch["label"]))
        best = (scores.pop("predicted"), scores.pop("probability"))
        self._parts.append([x[rows] for x in (places, batch["label"], scores["loss"], *best)])
        self._seen += len(places)
        super().add(batch, scores, rows)

    def write(
        self, split: Split, outputs: Sequence[int], names: Sequence[str], folder: Path
    ) -> None:
        """`outputs` has the model's output for each of the data's classes; `names` are its own."""
        places, labels, losses, predicted, probabilities = map(
            np.concatenate, zip(*self._parts, strict=True)
        )
        truth, classes = np.array(outputs)[labels], [*dict.fromkeys(outputs)]
        columns = {x: n for n, x in enumerate(dict.fromkeys([*classes, *np.unique(predicted)]))}
        counts = np.zeros((len(classes), len(columns)), np.int32)
        np.add.at(counts, ([columns[x] for x in truth], [columns[x] for x in predicted]), 1)
        mistakes.write_confusion(counts, [names[x] for x in columns], folder)

        wrong = [row for row in np.argsort(-losses, kind="stable") if truth[row] != predicted[row]]
        found = [
            mistakes.Mistake(
                _name(split, int(places[row])),
                *(names[truth[row]], names[predicted[row]]),
                *(float(f"{x:.4g}") for x in (np.exp(-losses[row]), probabilities[row])),
            )
            for row in wrong
        ]
        images = (split.read(int(places[row]))[0] for row in wrong[: mistakes.PICTURED])
        mistakes.write_mistakes(found, images, folder)


def _name(split: Split, index: int) -> str:
    return split.read_encoded(index).name if split.read_encoded else f"{split.name}[{index}]"
