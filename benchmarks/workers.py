"""Measures what loading costs the main process, with threads, our worker processes and Grain's.

python -m benchmarks.workers --jpegs=FOLDER

Its figures of processor time hold on a busy machine too. Images a second do not.
"""

import contextlib
import itertools
import mmap
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import psutil
from absl import app, flags

from benchmarks.images import repeated_jpegs
from benchmarks.sides import cpu_name
from vit_jax.config.preprocessing import Preprocessing
from vit_jax.config.settings import AugmentSettings, ImageSettings
from vit_jax.data.layouts.class_folders.folders import FolderDataset
from vit_jax.data.pipeline.batching import process_count
from vit_jax.data.pipeline.loader import Loader
from vit_jax.data.source import Split

_JPEGS = flags.DEFINE_string("jpegs", None, "A folder with JPEG files under it.", required=True)
_WORKERS = flags.DEFINE_integer("workers", None, "By default, one for each core.", lower_bound=1)
_BATCH = flags.DEFINE_integer("batch", 256, "Images in a batch.", lower_bound=2)
_STEPS = flags.DEFINE_integer("steps", 16, "Timed batches for each worker.", lower_bound=1)

_AUGMENTATION = AugmentSettings("timm", erase=0.25, mixup=0.8, cutmix=1.0)
_WARM_UP = 6


def _our_batches(split: Split, size: int, steps: range, loader: str, workers: int) -> Any:
    reader = Loader(split, Preprocessing(), workers=workers, loader=loader, resize_on_host=True)
    return reader.training(size, ImageSettings(), 0, steps, _AUGMENTATION)


def _grain_batches(split: Split, size: int, steps: range, _: str, workers: int) -> Any:
    """Returns batches from Grain's workers. Each makes whole ones, since joining parts copies."""
    import grain

    def batch(step: int) -> Any:
        (only,) = _our_batches(split, size, range(step, step + 1), "threads", 1)
        return only

    batches = grain.MapDataset.source(steps).map(batch).to_iter_dataset(grain.ReadOptions(0, 0))
    return iter(batches.mp_prefetch(grain.MultiprocessingOptions(workers, 1)))


def _take(batches: Iterator[Any], count: int) -> None:
    """Touches every page, so that mapping it counts. The copy to a device does not."""
    for batch in itertools.islice(batches, count):
        batch.arrays["image"].reshape(-1)[:: mmap.PAGESIZE].max()


def main(_: list[str]) -> None:
    """Prints a row for each kind of worker."""
    workers, size = process_count(_WORKERS.value), _BATCH.value
    timed = _STEPS.value * workers
    print(f"{cpu_name()}; {workers} workers; {timed} batches of {size} at 224 px\n")
    print("| Workers | Images/s | Main process, µs an image | Share of threads' | Worker, MB |")
    print("|---|---|---|---|---|")
    sides = {
        "threads": _our_batches,
        "processes": _our_batches,
        "Grain's processes": _grain_batches,
    }
    costs = {}
    with tempfile.TemporaryDirectory() as scratch:
        folder = repeated_jpegs(Path(_JPEGS.value), 4096, Path(scratch))
        split = FolderDataset(folder).split("train")
        for name, side in sides.items():
            # There are steps to spare, so as much is read ahead at the end as at the start.
            with contextlib.closing(side(split, size, range(10**6), name, workers)) as batches:
                _take(batches, _WARM_UP)
                started, spent = time.perf_counter(), time.process_time()
                _take(batches, timed)
                costs[name] = (time.process_time() - spent) / (timed * size) * 1e6
                speed = timed * size / (time.perf_counter() - started)
                own = [x.memory_full_info().uss for x in psutil.Process().children()]
            cells = f"{speed:.0f} | {costs[name]:.1f} | {costs[name] / costs['threads']:.2%}"
            print(f"| {name} | {cells} | {max(own, default=0) / 1e6:.0f} |", flush=True)


if __name__ == "__main__":
    app.run(main)
