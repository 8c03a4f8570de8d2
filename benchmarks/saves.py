"""How long the steps pause for a save, beside its whole time and beside plain Orbax's save.

Plain Orbax compresses the arrays, and stores no digests.

python -m benchmarks.saves --model=ViT-B_16 --folder=FOLDER_OR_GS_ADDRESS
"""

import dataclasses
import statistics
import tempfile
import time
import uuid
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp
from absl import app, flags, logging

import vit_jax
from benchmarks.sides import cpu_name
from vit_jax.checkpoints.saved import SavedRun
from vit_jax.config.settings import Settings
from vit_jax.devices import parallel
from vit_jax.io import storage
from vit_jax.tasks.classification.losses import Classification
from vit_jax.training.compiled_steps import CompiledSteps
from vit_jax.training.learner import Learner
from vit_jax.training.saver import Saver

_MODEL = flags.DEFINE_string("model", "ViT-B_16", "A variant, trained with AdamW.")
_SIZE = flags.DEFINE_integer("size", 32, "Of an image. Short steps show a pause best.")
_SHARDING = flags.DEFINE_string("sharding", "pmap", "As the config's key.")
_FOLDER = flags.DEFINE_string("folder", tempfile.gettempdir(), "Where to write, and then delete.")
_ROUNDS = flags.DEFINE_integer("rounds", 5, "Saves of each side.", lower_bound=1)
_CLASSES = 10


def _timed(action: Callable[[], object]) -> float:
    started = time.perf_counter()
    action()
    return time.perf_counter() - started


def _turn(
    step: Callable[[], object], start: Callable[[], object], wait: Callable[[], object]
) -> tuple[float, ...]:
    """Takes steps for as long as one save lasts, and returns the table's columns."""
    usual = statistics.median(_timed(step) for _ in range(3))
    pause, steps = _timed(start), list[float]()
    with ThreadPoolExecutor(1) as watcher:
        writing = watcher.submit(_timed, wait)
        while not (steps and writing.done()):
            steps.append(_timed(step))
    whole = pause + writing.result()
    return whole, pause, pause / whole, (pause + sum(steps) - len(steps) * usual) / whole


def main(_: list[str]) -> None:
    """Prints each column's median and range."""
    logging.set_verbosity(logging.WARNING)
    model = vit_jax.create(_MODEL.value, _CLASSES, image_size=_SIZE.value)
    keys: dict[str, Any] = {"sharding": _SHARDING.value, "precision": model.module.precision}
    settings = Settings(optimizer="adamw", optim_dtype="float32", **keys)
    task = Classification(model.module, model.preprocessing, range(_CLASSES))
    programs, weights = CompiledSteps(task, settings), model.to_weights()
    learner = Learner(settings, programs, weights.params, 1000)
    image = np.random.default_rng(0).integers(0, 256, (1, _SIZE.value, _SIZE.value, 3), np.uint8)
    label, mask = np.zeros(1, np.int32), np.ones(1, np.bool_)
    batch = parallel.replicate({"image": image, "label": label, "mask": mask})
    folder = storage.locate(_FOLDER.value).resolve() / f"saves-{uuid.uuid4().hex}"
    saved, turns = SavedRun(folder, kept=_ROUNDS.value), dict[str, list[tuple[float, ...]]]()

    def step() -> None:
        learner.update(500, batch).block_until_ready()

    with Saver(programs.layout) as saver, ocp.StandardCheckpointer() as orbax:

        def ours() -> None:
            params, optimizer = learner.to_save()
            on_devices = dataclasses.replace(weights, params=params)
            saver.save(saved, len(turns["vit_jax"]) + 1, on_devices, optimizer, {}, None)

        def theirs() -> None:
            orbax.save(folder / f"orbax-{len(turns['Orbax'])}", learner.to_save())

        sides = {"vit_jax": (ours, saver.wait), "Orbax": (theirs, orbax.wait_until_finished)}
        if storage.is_bucket(folder):  # Plain Orbax would bring clients of its own.
            del sides["Orbax"]
        step()
        try:
            for name in [*sides] * _ROUNDS.value:
                turns.setdefault(name, []).append(_turn(step, *sides[name]))
            size = sum(storage.files_under(saved.folder / "1").values())
        finally:
            storage.remove(folder)

    devices = f"{jax.device_count()} x {jax.devices()[0].device_kind}"
    print(f"{_MODEL.value}, {size / 1e6:,.0f} MB; {devices}; {cpu_name()}\n")
    print("| | Save, s | Pause, s | Pause / save | All time lost / save |\n|---|---|---|---|---|")
    for name, rows in turns.items():
        columns = zip(*rows, strict=True)
        cells = (f"{statistics.median(x):.3f} ({min(x):.3f} to {max(x):.3f})" for x in columns)
        print(f"| {name} | {' | '.join(cells)} |")


if __name__ == "__main__":
    app.run(main)
