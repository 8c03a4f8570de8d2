"""The learning-rate schedule and the update rule."""

from typing import Any

import jax
import jax.numpy as jnp
import optax

from vit_jax.checkpoints.weights import Params
from vit_jax.config.settings import Settings

_LINEAR_END = 1e-5


def make_schedule(settings: Settings, total_steps: int) -> optax.Schedule:
    """Linear warm-up from 0, then decay over the remaining steps. Updates count from 0."""
    peak = settings.base_lr
    warmup = total_steps // 10 if settings.warmup_steps is None else settings.warmup_steps
    decay_steps = max(total_steps - warmup, 1)
    if settings.decay_type == "cosine":
        decay = optax.cosine_decay_schedule(peak, decay_steps)
    else:
        decay = optax.linear_schedule(peak, min(_LINEAR_END, peak), decay_steps)
    if not warmup:
        return decay
    return optax.join_schedules([optax.linear_schedule(0.0, peak, warmup), decay], [warmup])


def make_optimizer(settings: Settings, schedule: optax.Schedule) -> optax.GradientTransformation:
    """Clips, takes an SGD or Adam step, and decays the kernels by `lr * weight_decay`."""
    dtype = jnp.dtype(settings.optim_dtype)
    clip = settings.grad_norm_clip
    return optax.named_chain(
        ("clip", optax.clip_by_global_norm(clip) if clip else optax.identity()),
        (
            "moments",
            optax.trace(0.9, accumulator_dtype=dtype)
            if settings.optimizer == "sgd"
            else optax.scale_by_adam(mu_dtype=dtype),
        ),
        ("decay", optax.add_decayed_weights(settings.weight_decay, _is_kernel)),
        ("head", optax.masked(optax.scale(settings.head_lr_scale), _is_head)),
        ("rate", optax.scale_by_learning_rate(schedule)),
    )


def _is_kernel(params: Params) -> Any:
    return jax.tree.map_with_path(lambda path, _: path[-1].key == "kernel", params)


def _is_head(params: Params) -> Any:
    return jax.tree.map_with_path(lambda path, _: path[0].key == "head", params)
