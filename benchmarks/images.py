"""Makes data sets of any size from a few real images."""

import itertools
from pathlib import Path

from absl import app


def repeated_jpegs(source: Path, count: int, target: Path) -> Path:
    """Fills `target/train` with `count` links to the JPEGs under `source`, and `test` with 16."""
    files = sorted(path for path in source.rglob("*") if path.suffix.lower() in (".jpg", ".jpeg"))
    if not files:
        raise app.UsageError(f"There are no JPEG files under {source}.")
    for split, size in {"train": count, "test": 16}.items():
        for index, file in enumerate(itertools.islice(itertools.cycle(files), size)):
            link = target / split / f"class{index % 4}" / f"{index}.jpg"
            link.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(file.resolve())
    return target
