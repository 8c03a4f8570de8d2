"""What token merging gains in speed, and what it costs in accuracy on labelled photographs.

python -m benchmarks.merging --photos=FOLDER_WITH_LABELS_CSV [--counts=8,13]
"""

import csv
import statistics
import timeit
from pathlib import Path

import numpy as np
from absl import app, flags

import vit_jax
from benchmarks.sides import Ratio, cpu_name

_PHOTOS = flags.DEFINE_string("photos", None, "Has labels.csv: file, index.", required=True)
_MODEL = flags.DEFINE_string("model", "hf://google/vit-base-patch16-224", "Any ViT.")
_COUNTS = flags.DEFINE_list("counts", ["13"], "The tokens that each block merges.")
_ROUNDS = flags.DEFINE_integer("rounds", 5, "Timed turns of each.", lower_bound=1)
_BATCH = 10


def main(_: list[str]) -> None:
    """The models take turns on one batch."""
    folder = Path(_PHOTOS.value)
    rows = [*csv.reader((folder / "labels.csv").read_text("utf-8").splitlines())][1:]
    models = {
        count: vit_jax.load(_MODEL.value, precision="auto", merge_tokens=count)
        for count in (0, *map(int, _COUNTS.value))
    }
    images = models[0].preprocess([folder / row[0] for row in rows])
    batches = np.split(images, range(_BATCH, len(images), _BATCH))
    guesses = {n: np.concatenate([x(y) for y in batches]).argmax(1) for n, x in models.items()}

    def seconds(model: vit_jax.Model) -> float:
        return timeit.timeit(lambda: model(batches[0]).block_until_ready(), number=1)

    turns = [{n: seconds(x) for n, x in models.items()} for _ in range(_ROUNDS.value)]
    print(f"{cpu_name()}; {models[0].module.precision}; batch {_BATCH}\n")
    print(f"| Merged | Images/s | Speed | Right, of {len(rows)} |\n|---|---|---|---|")
    for count in models:
        own, exact = ([turn[n] for turn in turns] for n in (count, 0))
        right = (guesses[count] == [int(row[1]) for row in rows]).sum()
        speed = len(batches[0]) / statistics.median(own)
        print(f"| {count} | {speed:.1f} | {Ratio.of(own, exact)} | {right} |")


if __name__ == "__main__":
    app.run(main)
