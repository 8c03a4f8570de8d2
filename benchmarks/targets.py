"""Fine-tunes ViT-B/16 on two made-up targets: the classes in a pair of images, and a rotation.

python -m benchmarks.targets --dataset=CIFAR10_FOLDER
"""

import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from absl import app, flags, logging
from PIL import Image

import vit_jax
from benchmarks.case import PRETRAINED
from vit_jax.io.spreadsheets import write_table

_DATASET = flags.DEFINE_string("dataset", None, "Holds train/ and test/.", required=True)
_ONLY = flags.DEFINE_enum("only", None, ["multi_label", "regression"], "One of the two.")

_SIZES = {"train": 1600, "test": 400}
_MOST_DEGREES = 30

Example = tuple[Image.Image, dict[str, Any]]


def pair(files: Sequence[Path], rng: np.random.Generator) -> Example:
    """Two images side by side, and their classes."""
    chosen = [files[index] for index in rng.integers(len(files), size=2).tolist()]
    pixels = np.hstack([np.asarray(Image.open(path).convert("RGB")) for path in chosen])
    classes, present = sorted({x.parent.name for x in files}), {x.parent.name for x in chosen}
    return Image.fromarray(pixels), {name: int(name in present) for name in classes}


def rotated(files: Sequence[Path], rng: np.random.Generator) -> Example:
    """An image that has been turned, with black corners, and the angle."""
    degrees = rng.uniform(-_MOST_DEGREES, _MOST_DEGREES)
    image = Image.open(files[int(rng.integers(len(files)))]).convert("RGB").resize((64, 64))
    return image.rotate(degrees, Image.Resampling.BICUBIC), {"degrees": degrees}


def write_set(folder: Path, make: Callable[..., Example]) -> None:
    """The images and their table. Each split draws on the same split of CIFAR."""
    rng, rows = np.random.default_rng(0), []
    for split, size in _SIZES.items():
        files = sorted(Path(_DATASET.value, split).glob("*/*.png"))
        for index in range(size):
            image, labels = make(files, rng)
            image.save(folder / f"{split}{index}.png")
            rows.append({"file": f"{split}{index}.png", "split": split, **labels})
    write_table(folder / "labels.csv", [*rows[0]], ([*row.values()] for row in rows))


def main(_: list[str]) -> None:
    """Prints each run's scores. A pair keeps its shape, and no flip or crop changes an angle."""
    logging.set_verbosity(logging.WARNING)
    common = {"batch": 16, "total_steps": 80, "pp.flip": False, "pp.augment": "none"}
    for problem, make, size in (
        ("multi_label", pair, (128, 256)),
        ("regression", rotated, (96, 96)),
    ):
        if _ONLY.value not in (None, problem):
            continue
        with tempfile.TemporaryDirectory() as scratch:
            write_set(Path(scratch), make)
            keys = common | {"dataset": f"{scratch}/labels.csv", "problem": problem}
            model = vit_jax.load(f"hf://{PRETRAINED}", image_size=size)
            results = vit_jax.train("finetune", Path(scratch, "run"), keys, model)
        scores = {x: round(y, 4) for x, y in results.items() if not x.startswith("train_")}
        print(problem, scores, flush=True)


if __name__ == "__main__":
    app.run(main)
