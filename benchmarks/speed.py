"""Times inference and a training step beside eager timm. Needs the `reference` extra.

    python -m benchmarks.speed --models=ViT-B_16,pvt_v2_b1 --batch=8 --rounds=7

Each side has a process to itself, so that neither's threads or heap affect the other. The
processes take turns, so a noisy machine affects them alike.
"""

import contextlib
import importlib
import importlib.metadata
import itertools
import multiprocessing
import os
import re
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

from absl import app, flags

from benchmarks.case import TIMM_NAMES, Case

_MODELS = flags.DEFINE_list("models", "ViT-B_16,pvt_v2_b1", f"Any of {', '.join(TIMM_NAMES)}.")
_BATCH = flags.DEFINE_integer("batch", 8, "Images in a step.", lower_bound=1)
_ROUNDS = flags.DEFINE_integer("rounds", 7, "Timed turns for each side.", lower_bound=1)

_WARM_UP_STEPS = 2
_step: Callable[[], object]  # Set in each side's process.


def _prepare(side: str, *arguments: object) -> None:
    global _step
    _step = importlib.import_module(f"benchmarks.{side}").make_step(*arguments)
    for _ in range(_WARM_UP_STEPS):
        _step()


def _seconds() -> float:
    started = time.perf_counter()
    _step()
    return time.perf_counter() - started


def compare(case: Case, device: str, precisions: set[str]) -> str:
    """One row of the table. Every form of timm is timed, and its fastest is the peer."""
    forms = itertools.product(sorted(precisions), ("contiguous_format", "channels_last"))
    sides: list[tuple[Any, ...]] = [
        ("ours", case),
        *(("peer", case, device, *form) for form in forms),
    ]
    with contextlib.ExitStack() as stack:
        spawn = multiprocessing.get_context("spawn")
        processes = [stack.enter_context(ProcessPoolExecutor(1, spawn)) for _ in sides]
        for process, side in zip(processes, sides, strict=True):
            process.submit(_prepare, *side).result()
        rounds = [[p.submit(_seconds).result() for p in processes] for _ in range(_ROUNDS.value)]

    medians = [statistics.median(times) for times in zip(*rounds, strict=True)]
    best = medians.index(min(medians[1:]), 1)
    ratios = [times[best] / times[0] for times in rounds]
    return (
        f"| {case.model} | {'training' if case.train else 'inference'} "
        f"| {case.batch / medians[0]:.2f} "
        f"| {case.batch / medians[best]:.2f} ({', '.join(map(str, sides[best][3:]))}) "
        f"| {statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f}) |"
    )


def main(_: list[str]) -> None:
    """Prints the table, in Markdown."""
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # The sides share a GPU's memory.
    import jax

    from vit_jax.ops import hardware

    if unknown := set(_MODELS.value) - set(TIMM_NAMES):
        raise app.UsageError(f"No peer is known for {', '.join(unknown)}.")
    if jax.local_device_count() != 1 or hardware.platform() == "tpu":
        raise app.UsageError("This needs one CPU or GPU; choose a GPU with CUDA_VISIBLE_DEVICES.")

    name, cpuinfo = jax.devices()[0].device_kind, Path("/proc/cpuinfo")
    cpu = re.search(r"model name\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else None
    if cpu and hardware.platform() == "cpu":
        name = f"{cpu[1]}, {os.cpu_count()} cores"
    precision = hardware.resolve_precision("auto")
    versions = ", ".join(f"{p} {importlib.metadata.version(p)}" for p in ("jax", "torch", "timm"))
    print(
        f"{name}; {versions}; batch {_BATCH.value}; vit_jax in {precision}.\n\n"
        "| Model | Step | vit_jax, images/s | timm, images/s | Ratio: median (range) |\n"
        "|---|---|---|---|---|"
    )
    device = "cuda" if hardware.platform() == "gpu" else "cpu"
    for model, train in itertools.product(_MODELS.value, (False, True)):
        # Without hardware for bfloat16, autocast is several times slower, and is not tried.
        print(compare(Case(model, _BATCH.value, train), device, {"float32", precision}), flush=True)


if __name__ == "__main__":
    app.run(main)
