"""The update rule."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

from vit_jax.checkpoints.weights import Params
from vit_jax.config.settings import Settings
from vit_jax.ops import hardware
from vit_jax.training import averaging
from vit_jax.training.muon import scale_by_muon
from vit_jax.training.schedule import make_schedule as make_schedule  # Public here too.

_DECAYED = {"kernels": {"kernel"}, "kernels_and_positions": {"kernel", "pos_embedding"}}


def make_optimizer(settings: Settings, schedule: optax.Schedule) -> optax.GradientTransformation:
    """Clips, takes an SGD, Adam or Muon step, decays the weights, and tracks their average."""
    clip, decayed = settings.grad_norm_clip, _DECAYED[settings.weight_decay_on]
    decay = settings.weight_decay
    if settings.weight_decay_by == "schedule":  # The last stage multiplies it by the whole rate.
        decay /= settings.base_lr
    stages = {
        "clip": optax.clip_by_global_norm(clip) if clip else optax.identity(),
        "moments": _moments(settings),
        "decay": optax.add_decayed_weights(decay, _by_name(lambda _, leaf: leaf in decayed)),
        "head": optax.masked(
            optax.scale(settings.head_lr_scale), _by_name(lambda top, _: top == "head")
        ),
        "rate": optax.scale_by_learning_rate(schedule),
    }
    if settings.ema_decay:
        stages[averaging.STAGE] = averaging.track_average(settings.ema_decay)
    return optax.named_chain(*stages.items())


def _moments(settings: Settings) -> optax.GradientTransformation:
    dtype = jnp.dtype(settings.optim_dtype)
    if settings.optimizer == "sgd":
        return optax.trace(0.9, accumulator_dtype=dtype)
    adam = optax.scale_by_adam(mu_dtype=dtype)
    if settings.optimizer == "adamw":
        return adam
    muon = scale_by_muon(dtype, hardware.resolve_precision(settings.precision))
    labels = _by_name(lambda top, leaf: "muon" if leaf == "kernel" and top != "head" else "adam")
    return optax.partition({"muon": muon, "adam": adam}, labels)


def _by_name(label: Callable[[str, str], Any]) -> Callable[[Params], Any]:
    """Labels each parameter by the first and the last part of its name."""
    return lambda params: jax.tree.map_with_path(
        lambda path, _: label(path[0].key, path[-1].key), params
    )
