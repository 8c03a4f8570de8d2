"""Estimates how much arithmetic a run may do, which decides its image size and what it trains.

Work is counted in multiply-accumulates. Without `--minutes` nothing is timed, so the same command
on the same kind of machine always makes the same plan.
"""

import time

import jax
import jax.numpy as jnp
import joblib

from vit_jax.config import lists
from vit_jax.config.settings import Settings
from vit_jax.config.sweep import ablation, grid
from vit_jax.ops import hardware
from vit_jax.ops.matmul import matmul

TRAINING_COST = 3  # A training step costs about as much as three forward passes.

# The work of one second, for a core without bfloat16 and for an accelerator.
_CORE_RATE, _ACCELERATOR_RATE = 30e9, 30e12
_MOST_CORES = 16  # A small batch can't keep more of them busy.
_MODEL_SHARE = {"float32": 0.65, "bfloat16": 0.55}  # Of a large matmul's speed, in a whole model.


def is_cpu() -> bool:
    """Returns whether the run has no accelerator."""
    return hardware.platform() == "cpu"


def usual_work(minutes: float) -> float:
    """Returns the work that a modest machine of this kind does in some minutes."""
    cores = min(joblib.cpu_count(), _MOST_CORES)
    return (
        60 * minutes * (_CORE_RATE * cores if is_cpu() else _ACCELERATOR_RATE * jax.device_count())
    )


def measured_work(minutes: float, precision: str) -> float:
    """Returns the work that this machine does in some minutes, judged by timing a matmul."""
    precision, side = hardware.resolve_precision(precision), 1024 if is_cpu() else 4096
    options = hardware.compiler_options(precision) or None
    square = jax.jit(lambda x: matmul(x, x, precision), compiler_options=options)
    x, seconds = jnp.ones((side, side)), []
    for _ in range(12):
        started = time.perf_counter()
        square(x).block_until_ready()
        seconds.append(time.perf_counter() - started)
    devices = 1 if is_cpu() else jax.device_count()
    return 60 * minutes * _MODEL_SHARE[precision] * devices * side**3 / min(seconds)


def probing_speed_up(precision: str) -> float:
    """Returns how much more work a probe does in a second than a training does.

    A probe has only forward passes, with no update and no augmentation. That has been measured only
    on a CPU in float32, so elsewhere no gain is assumed.
    """
    return 1.3 if is_cpu() and hardware.resolve_precision(precision) == "float32" else 1.0


def count_runs(settings: Settings) -> int:
    """Returns how many trainings share the time: those of sweeps, seeds, folds and so on."""
    trials = len(grid(settings))
    each = (trials if trials > 1 else 0) + len(lists.seeds(settings)) + settings.folds
    return each * len(ablation(settings))


def whole_batch(wanted: int, settings: Settings) -> int:
    """Rounds a batch size up, so that each device's micro-batches have whole pairs of images."""
    unit = 2 * jax.device_count() * max(settings.accum_steps, 1)
    return -(-wanted // unit) * unit
