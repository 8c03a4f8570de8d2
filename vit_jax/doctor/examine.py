"""All the checks, in order."""

import functools
from collections.abc import Callable, Collection, Iterator

from vit_jax.config.settings import Settings
from vit_jax.doctor import fast_paths, machine
from vit_jax.doctor.check import Check, outcome
from vit_jax.doctor.trial import Trial
from vit_jax.errors import UserError
from vit_jax.io.storage import Location
from vit_jax.ops import hardware
from vit_jax.ops.attention import fused_attention
from vit_jax.tasks.keys import require_keys_read

_FAST_PATHS = {
    "attention": fast_paths.check_attention,
    "matmul": fast_paths.check_matmul,
    "layer_norm": fast_paths.check_layer_norm,
    "gelu": fast_paths.check_gelu,
    "convolution": fast_paths.check_convolution,
    "roi_align": fast_paths.check_roi_align,
    "randaugment": fast_paths.check_randaugment,
}


def examine(settings: Settings, workdir: Location, only: Collection[str] = ()) -> Iterator[Check]:
    """Yields each as it ends. One that fails does not stop the rest."""
    if not settings.is_one_run:
        raise UserError("doctor tries one run, so leave out sweep, seeds and tasks.")
    require_keys_read(settings)
    precision, trial = hardware.resolve_precision(settings.precision), Trial(settings, workdir)
    checks: dict[str, Callable[[], str]] = {
        "versions": machine.versions,
        "devices": machine.devices,
        "collective": machine.collective,
        **{name: functools.partial(check, precision) for name, check in _FAST_PATHS.items()},
        "step": trial.step,
        "loader": trial.loader,
        "peak": trial.peak,
        "checkpoint": trial.checkpoint,
    }
    if unknown := [name for name in only if name not in checks]:
        raise UserError(f"There is no check {unknown[0]!r}; the checks are {', '.join(checks)}.")
    for name in (name for name in checks if name in only or not only):
        with fused_attention(settings.fused_attention):
            check = outcome(name, checks[name])
        yield check
