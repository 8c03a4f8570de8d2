"""Fine-tunes on two made-up targets: the classes in a pair of images, and an image's rotation.

python -m benchmarks.targets --dataset=CIFAR10_FOLDER
"""

import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from absl import app, flags
from PIL import Image, ImageDraw

import vit_jax
from benchmarks.case import PRETRAINED
from vit_jax.spreadsheets import write_table

_DATASET = flags.DEFINE_string("dataset", None, "Holds train/ and test/.", required=True)
_ONLY = flags.DEFINE_enum("only", None, ["multi_label", "regression"], "One of the two.")

_SIZES = {"train": 1600, "test": 400}
_MOST_DEGREES = 45

Example = tuple[Image.Image, dict[str, Any]]


def pair(files: Sequence[Path], rng: np.random.Generator) -> Example:
    """Two images side by side, and their classes."""
    chosen = [files[index] for index in rng.integers(len(files), size=2).tolist()]
    pixels = np.hstack([np.asarray(Image.open(path).convert("RGB")) for path in chosen])
    classes, present = sorted({x.parent.name for x in files}), {x.parent.name for x in chosen}
    return Image.fromarray(pixels), {name: int(name in present) for name in classes}


def rotated(files: Sequence[Path], rng: np.random.Generator) -> Example:
    """A disc is cut out, so that no corner gives the angle away."""
    degrees = rng.uniform(-_MOST_DEGREES, _MOST_DEGREES)
    image = Image.open(files[int(rng.integers(len(files)))]).convert("RGB").resize((64, 64))
    disc = Image.new("1", image.size)
    ImageDraw.Draw(disc).ellipse((2, 2, 61, 61), fill=1)
    turned = image.rotate(degrees, Image.Resampling.BICUBIC)
    return Image.composite(turned, Image.new("RGB", image.size), disc), {"degrees": degrees}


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
    """Prints each run's scores."""
    common = {"pretrained": f"hf://{PRETRAINED}", "batch": 16, "total_steps": 80, "pp.crop": 96}
    common |= {"pp.flip": False, "pp.augment": "none"}
    for problem, make in (("multi_label", pair), ("regression", rotated)):
        if _ONLY.value not in (None, problem):
            continue
        with tempfile.TemporaryDirectory() as scratch:
            write_set(Path(scratch), make)
            keys = {"dataset": f"{scratch}/labels.csv", "problem": problem}
            results = vit_jax.train("finetune", Path(scratch, "run"), common | keys)
        print(problem, {x: round(y, 4) for x, y in results.items() if not x.startswith("train_")})


if __name__ == "__main__":
    app.run(main)
