"""Running each side of a comparison in a process of its own, so that none disturbs another."""

import copy
import dataclasses
import importlib
import multiprocessing
import os
import re
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, Self
from unittest import mock

from vit_jax.ops.cpu import heap

_SHORTEST_TURN = 1.0  # Seconds. A GPU's steps are too short to time one by one.
_steps: dict[int, Callable[[], object]] = {}  # Filled in each side's process.


class Side:
    """A process that calls functions named as `module.function`, within `benchmarks`.

    If `tuned`, it starts with glibc set to give any program what `vit_jax` gives itself.
    """

    def __init__(self, *, tuned: bool = False) -> None:
        self._process = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        with mock.patch.dict(os.environ, heap.tuned_environment() if tuned else {}):
            self._process.submit(int).result()  # Starts it.

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._process.shutdown()

    def sharing(self) -> Self:
        """Another side, with a step of its own, in this one's process."""
        return copy.copy(self)

    def call(self, function: str, *arguments: object) -> Any:
        """The function's result."""
        return self._process.submit(_call, function, arguments).result()

    def prepare(self, make_step: str, *arguments: object) -> float:
        """Makes the step that `seconds` times, takes it once, and returns how long that took."""
        return float(self.call("sides._prepare", id(self), make_step, arguments))

    def seconds(self) -> float:
        """The mean time of a step, over one turn."""
        return float(self.call("sides._turn", id(self)))


@dataclasses.dataclass(frozen=True)
class Ratio:
    """How many times faster we were than a peer: the median over the rounds, and the extremes."""

    median: float
    low: float
    high: float

    @classmethod
    def of(cls, our_seconds: Sequence[float], peer_seconds: Sequence[float]) -> Self:
        """Pairs the turns of each round, which a noisy machine affects alike."""
        ratios = [peer / ours for ours, peer in zip(our_seconds, peer_seconds, strict=True)]
        return cls(statistics.median(ratios), min(ratios), max(ratios))

    def __str__(self) -> str:
        return f"{self.median:.2f} ({self.low:.2f} to {self.high:.2f})"


def alternate(sides: Mapping[str, Side], rounds: int) -> dict[str, list[float]]:
    """Each side's seconds for a step, in each round of turns."""
    turns = [{name: side.seconds() for name, side in sides.items()} for _ in range(rounds)]
    return {name: [turn[name] for turn in turns] for name in sides}


def peak_resident_bytes() -> int:
    """This process's peak memory. `getrusage` would report its parent's if that were larger."""
    status = Path("/proc/self/status")
    peak = re.search(r"VmHWM:\s*(\d+)", status.read_text()) if status.exists() else None
    return int(peak[1]) * 1024 if peak else 0


def cpu_name() -> str:
    """The processor, for the head of a table."""
    cpuinfo = Path("/proc/cpuinfo")
    name = re.search(r"model name\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else None
    return f"{name[1] if name else 'CPU'}, {os.cpu_count()} cores"


def _find(function: str) -> Any:
    module, name = function.split(".")
    return getattr(importlib.import_module(f"benchmarks.{module}"), name)


def _call(function: str, arguments: Sequence[object]) -> Any:
    return _find(function)(*arguments)


def _prepare(side: int, make_step: str, arguments: Sequence[object]) -> float:
    _steps[side] = _find(make_step)(*arguments)
    started = time.perf_counter()
    _steps[side]()
    return time.perf_counter() - started


def _turn(side: int) -> float:
    _steps[side]()  # Takes the caches and the memory back from the side before.
    started, steps = time.perf_counter(), 0
    while (seconds := time.perf_counter() - started) < _SHORTEST_TURN:
        _steps[side]()
        steps += 1
    return seconds / steps
