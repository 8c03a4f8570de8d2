"""Lists all the checks, and runs them in order."""

from collections.abc import Callable, Collection, Iterator

from vit_jax.config.settings import Settings
from vit_jax.doctor import fast_paths, machine
from vit_jax.doctor.check import Check, run_check
from vit_jax.doctor.trial import Trial
from vit_jax.errors import UserError
from vit_jax.io.storage import Location
from vit_jax.ops import hardware
from vit_jax.ops.attention import fused_attention
from vit_jax.tasks.keys import require_keys_read


def run_checks(
    settings: Settings, workdir: Location, only: Collection[str] = ()
) -> Iterator[Check]:
    """Yields the result of each check, or of those in `only`. A failure does not stop the rest."""
    if not settings.is_one_run:
        raise UserError("doctor tries one run, so leave out sweep, seeds and tasks.")
    require_keys_read(settings)
    precision, trial = hardware.resolve_precision(settings.precision), Trial(settings, workdir)
    checks: dict[str, Callable[[], str]] = {
        "versions": machine.check_versions,
        "devices": machine.check_devices,
        "collective": machine.check_collective,
        "attention": lambda: fast_paths.check_attention(precision),
        "matmul": lambda: fast_paths.check_matmul(precision),
        "layer_norm": fast_paths.check_layer_norm,
        "gelu": lambda: fast_paths.check_gelu(precision),
        "convolution": lambda: fast_paths.check_convolution(precision),
        "roi_align": fast_paths.check_roi_align,
        "randaugment": fast_paths.check_randaugment,
        "step": trial.step,
        "loader": trial.loader,
        "peak": trial.peak,
        "checkpoint": trial.checkpoint,
    }
    if unknown := [name for name in only if name not in checks]:
        raise UserError(f"There is no check {unknown[0]!r}; the checks are {', '.join(checks)}.")
    for name in (name for name in checks if name in only or not only):
        with fused_attention(settings.fused_attention):
            check = run_check(name, checks[name])
        yield check
