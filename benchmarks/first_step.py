"""Times training on 1.3 million files up to its first step, beside another checkout of the project.

python -m benchmarks.first_step --jpegs=FOLDER --beside=CHECKOUT
"""

import itertools
import os
import shutil
import tempfile
from pathlib import Path

from absl import app, flags

from benchmarks.commands import cost, training

_JPEGS = flags.DEFINE_string("jpegs", None, "A folder with JPEG files under it.", required=True)
_BESIDE = flags.DEFINE_string("beside", None, "The checkout to compare with.", required=True)
_FOLDER = flags.DEFINE_string("folder", None, "Keeps the data set for another run.")
_CLASSES, _IMAGES_IN_A_CLASS = 1000, {"train": 1300, "test": 50}  # As in ImageNet.


def build(folder: Path) -> None:
    """Fills `train` and `test` with hard links to the JPEG files, which they share out."""
    (folder / "originals").mkdir(parents=True)
    files = sorted(Path(_JPEGS.value).rglob("*.jpg"))
    copies = [shutil.copy(x, folder / "originals" / f"{n}.jpg") for n, x in enumerate(files)]
    for part, (split, size) in enumerate(_IMAGES_IN_A_CLASS.items()):
        sources = itertools.cycle(copies[part::2])
        for label in range(_CLASSES):
            (place := folder / "data" / split / f"class{label}").mkdir(parents=True)
            for index in range(size):
                os.link(next(sources), place / f"{index}.jpg")


def main(_: list[str]) -> None:
    """Prints a row for the data with its test split, and one for its training split alone."""
    print("| Scored on | Seconds | Beside | Ratio |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(_FOLDER.value or scratch).resolve()
        if not (folder / "data").exists():
            build(folder)
        for title, data in {"A test split": "data", "A hold-out": "data/train"}.items():
            seconds = []
            for checkout in (Path(__file__).parents[1], Path(_BESIDE.value).resolve()):
                arguments = ["--config=small_data", f"--config.dataset={folder / data}"]
                command = ["-P", *training(arguments, Path(tempfile.mkdtemp(dir=scratch)))]
                environment = {"PYTHONPATH": str(checkout), "JAX_ENABLE_COMPILATION_CACHE": "false"}
                seconds.append(cost(command, environment, until="Step 1/").seconds)
            ours, theirs = seconds
            print(f"| {title} | {ours:.1f} | {theirs:.1f} | {ours / theirs:.2f} |", flush=True)


if __name__ == "__main__":
    app.run(main)
