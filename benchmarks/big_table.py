"""Times training on a large table up to its first step, and takes its peak memory.

python -m benchmarks.big_table --rows=1000000 --folder=FOLDER
"""

import os
import tempfile
from pathlib import Path

from absl import app, flags
from PIL import Image

from benchmarks.commands import cost, training
from vit_jax.io.files import replacing

_ROWS = flags.DEFINE_integer("rows", 1_000_000, "Images in the table.", lower_bound=1000)
_FOLDER = flags.DEFINE_string("folder", None, "Keeps the set for another run.")
_CLASSES = 100  # So that no file has more links than a file system allows.
_RUN = ["--config=small_data_plain:testing", "--config.pp.crop=16", "--config.batch=8"]
_FIRST_STEP = "Step 1/"


def build(folder: Path, rows: int) -> None:
    """As on Kaggle: ids without endings, sorted by class, and one folder. Images are hard links."""
    (folder / "train_images").mkdir(parents=True)
    source, last = "", -1
    with replacing(folder / "train.csv") as scratch, scratch.open("w") as table:
        table.write("image_id,label\n")
        for row in range(rows):
            label, path = row * _CLASSES // rows, f"{folder}/train_images/{row:016x}.png"
            if label == last:
                os.link(source, path)
            else:
                Image.new("RGB", (8, 8), (label, 2 * label, 255 - label)).save(path)
                source, last = path, label
            table.write(f"{row:016x},class_{label}\n")


def main(arguments: list[str]) -> None:
    """Further arguments go to the training command."""
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(_FOLDER.value or scratch, f"{_ROWS.value}_rows")
        if not (folder / "train.csv").exists():
            build(folder, _ROWS.value)
        keys = [f"--config.dataset={folder}", "--config.progress_every=1", *arguments[1:]]
        spent = cost(training([*_RUN, *keys], Path(scratch, "run")), {}, _FIRST_STEP)
    print(f"{_ROWS.value:,} rows: {spent.seconds:.1f} s and {spent.megabytes:.0f} MB")


if __name__ == "__main__":
    app.run(main)
