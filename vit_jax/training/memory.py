"""Finds out how much memory the training step needs, and makes it fit the device."""

import contextlib
import dataclasses
import logging
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax

from vit_jax.config.settings import Settings
from vit_jax.data.pipeline.batch import Batch
from vit_jax.devices import hosts, kernel_check, parallel
from vit_jax.devices.target import Target
from vit_jax.errors import UserError
from vit_jax.io.heartbeat import activity
from vit_jax.models.backbone import backbone_of
from vit_jax.models.fields import fields_of
from vit_jax.ops import attention, hardware
from vit_jax.training.learner import first_state
from vit_jax.training.loop import RunSetup

_LOG = logging.getLogger(__name__)

_TEMPORARIES = "activations, gradients and other temporaries"
_HEADROOM = 0.95  # The allocator needs some room, since its free memory is not all in one piece.


class SizedStep(NamedTuple):
    """The training step as it was compiled for a run's largest batch.

    Attributes:
      parts: the bytes on each device, by what they hold.
      canvas: the height and width of that batch's images.
      unreadable: a message for each of its images that could not be read.
    """

    program: jax.stages.Compiled
    parts: dict[str, int]
    canvas: tuple[int, ...]
    unreadable: list[str]

    @property
    def bytes_per_device(self) -> int:
        """The sum of the parts."""
        return sum(self.parts.values())

    @property
    def temporary_bytes(self) -> int:
        """The one part that `remat` and `accum_steps` can shrink."""
        return self.parts[_TEMPORARIES]


def first_step(setup: RunSetup) -> tuple[Any, Any, Batch]:
    """Returns the training step, the arguments to lower it with, and the run's largest batch."""
    job, weights, settings, programs, _ = setup
    feed = job.train.largest_batch(settings.batch, settings.pp)
    batches = feed.training(settings.batch, settings.pp, settings.seed, range(1), settings.aug)
    with contextlib.closing(batches):
        (batch,) = parallel.on_devices(batches, prefetch=0)
    state, constants = first_state(settings, programs, weights.params)
    constants = constants._replace(frozen=constants.frozen | job.constants)
    state, constants = programs.layout.abstract((state, constants))
    return programs.traceable_update, (state, programs.layout.fed(batch.arrays), constants), batch


def size_step(setup: RunSetup, target: Target | None = None) -> SizedStep:
    """Compiles the training step for this machine's devices, or else for a target's."""
    update, arguments, batch = first_step(setup)
    with (
        activity(lambda: "Compiling the training step, to see how much memory it needs."),
        attention.fusing_only(kernel_check.is_sound),
    ):
        if target:
            program = target.compile(update, arguments)
        else:
            options = hardware.compiler_options(setup.settings.precision)
            program = update.lower(*arguments).compile(options)
    memory: Any = program.memory_analysis()
    share = sum(x.nbytes for x in batch.arrays.values()) // jax.local_device_count()
    parts = {
        "weights and optimizer state": memory.argument_size_in_bytes - share,
        _TEMPORARIES: memory.temp_size_in_bytes,
        "batches": share * (1 + setup.settings.prefetch),
    }
    canvas = batch.arrays["image"].shape[2:4] if "image" in batch.arrays else ()
    return SizedStep(program, parts, canvas, list(batch.unreadable))


def device_limit() -> int | None:
    """Returns the bytes that JAX may use on each device, or None on a CPU, which states none."""
    own = [(device.memory_stats() or {}).get("bytes_limit") for device in jax.local_devices()]
    return min(filter(None, (x for host in hosts.gather(own) for x in host)), default=None)


def fit_to_memory(
    set_up: Callable[[Settings], RunSetup],
    settings: Settings,
    limit: int,
    size: Callable[[RunSetup], SizedStep] = size_step,
) -> tuple[RunSetup, SizedStep | None, bool]:
    """Turns on `remat`, and then raises `accum_steps`, until the step needs at most `limit` bytes.

    It leaves alone a key that the user has set. It returns the last set-up that it tried, its step
    unless the compiler itself ran out of memory, and whether that fits.
    """
    setup = set_up(settings)
    leaner = _leaner_settings(settings, "remat" in fields_of(backbone_of(setup.weights.module)))
    while True:
        step = None
        try:
            step = size(setup)
        except jax.errors.JaxRuntimeError as error:  # A TPU's compiler refuses such a step.
            if "RESOURCE_EXHAUSTED" not in str(error):
                raise
        fits = all(hosts.gather(bool(step and step.bytes_per_device <= _HEADROOM * limit)))
        is_hopeless = step and step.bytes_per_device - step.temporary_bytes > _HEADROOM * limit
        if fits or any(hosts.gather(bool(is_hopeless))) or not (tried := next(leaner, None)):
            return setup, step, fits
        _LOG.info(
            "%s, so the run tries remat=%s and accum_steps=%d.",
            *(shortfall(step, limit), tried.remat, tried.accum_steps),
        )
        setup = set_up(tried)


def fit_or_refuse(set_up: Callable[[Settings], RunSetup], settings: Settings) -> RunSetup:
    """Returns a set-up whose step fits this machine's devices, or raises with the figures."""
    if (limit := device_limit()) is None:
        return set_up(settings)
    setup, step, fits = fit_to_memory(set_up, settings, limit)
    if not fits:
        parts = (
            "".join(f"\n  {name}: {megabytes(n)}" for name, n in step.parts.items()) if step else ""
        )
        raise UserError(
            f"{shortfall(step, limit)}, with remat={setup.settings.remat} and accum_steps="
            f"{setup.settings.accum_steps}. Try sharding=fsdp, more devices, a smaller batch or "
            f"smaller images, or leave those two keys unset.{parts}"
        )
    return setup


def shortfall(step: SizedStep | None, limit: int) -> str:
    """Returns a clause that compares a step's needs with the memory that it may take."""
    needed = megabytes(step.bytes_per_device) if step else "more"
    return f"The step may take {megabytes(_HEADROOM * limit)} of a device, and needs {needed}"


def megabytes(size: float) -> str:
    """Formats a number of bytes."""
    return f"{size / 1e6:,.1f} MB"


def _leaner_settings(settings: Settings, can_remat: bool) -> Iterator[Settings]:
    """Yields settings that need less and less memory. Each at least halves the micro-batch."""
    if can_remat and not settings.remat and "remat" in settings.inherited_keys:
        yield (settings := dataclasses.replace(settings, remat=True))
    if "accum_steps" not in settings.inherited_keys:
        return
    # Mixing needs whole pairs of images in each micro-batch.
    most = settings.batch // jax.device_count() // (2 if settings.aug.mixes else 1)
    last = max(settings.accum_steps, 1)
    for parts in range(last + 1, most + 1):
        if most % parts == 0 and (parts >= 2 * last or parts == most):
            yield dataclasses.replace(settings, accum_steps=(last := parts))
