"""Builds the learning rate's schedule. Steps count from 0."""

import collections

import jax.numpy as jnp
import optax
from jaxtyping import Array, ArrayLike

from vit_jax.config import lists
from vit_jax.config.settings import Settings

_LINEAR_END = 1e-5
_POLYNOMIAL_POWER = 0.9


def warmup_steps(settings: Settings, total_steps: int) -> int:
    """Returns the warm-up's length. `warmup_epochs` shrinks with a run that is shortened."""
    if settings.warmup_steps is not None:
        return settings.warmup_steps
    if settings.warmup_epochs is not None:
        return round(total_steps * settings.warmup_epochs / (settings.epochs or 1))
    return total_steps // 10


def drop_steps(settings: Settings, total_steps: int) -> list[int]:
    """Returns the steps at which `decay_type=steps` lowers the learning rate."""
    epoch = total_steps / (settings.epochs or 1)
    return sorted(round(n * epoch) for n in lists.decay_epochs(settings))


def make_schedule(settings: Settings, total_steps: int) -> optax.Schedule:
    """Returns a schedule that warms up linearly from `start_lr`, and then decays to `end_lr`."""
    peak, end, warmup = settings.base_lr, settings.end_lr, warmup_steps(settings, total_steps)
    if end is None:
        end = _LINEAR_END if settings.decay_type == "linear" else 0.0
    end = min(end, peak)
    rise = optax.linear_schedule(settings.start_lr, peak, max(warmup, 1))

    def cosine(steps: int) -> optax.Schedule:
        return optax.cosine_decay_schedule(peak, steps, alpha=end / peak if peak else 0.0)

    if settings.decay_type == "cosine_by_epoch":
        return _by_epoch(rise, cosine(total_steps), warmup, total_steps / (settings.epochs or 1))
    rest = max(total_steps - warmup, 1)
    match settings.decay_type:
        case "linear":
            decay = optax.linear_schedule(peak, end, rest)
        case "polynomial":
            decay = optax.polynomial_schedule(peak, end, _POLYNOMIAL_POWER, rest)
        case "steps":
            drops = collections.Counter(step - warmup for step in drop_steps(settings, total_steps))
            decay = optax.piecewise_constant_schedule(peak, {x: 0.1**n for x, n in drops.items()})
        case _:
            decay = cosine(rest)
    return optax.join_schedules([rise, decay], [warmup]) if warmup else decay


def _by_epoch(
    rise: optax.Schedule, decay: optax.Schedule, warmup: int, epoch_steps: float
) -> optax.Schedule:
    """Returns PVT's schedule, in which an epoch has the learning rate of the one before.

    The decay counts from step 0, so the warm-up ends slightly under the peak.
    """

    def schedule(step: ArrayLike) -> Array:
        start = jnp.maximum(jnp.floor((step + 0.5) / epoch_steps) - 1, 0) * epoch_steps
        return jnp.where(start + 0.5 < warmup, rise(start), decay(start))

    return schedule
