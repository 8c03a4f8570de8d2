"""The update rule."""

from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import optax

from vit_jax.checkpoints.weights import Params, flatten
from vit_jax.config.settings import Settings
from vit_jax.models.depths import layers_below_head
from vit_jax.ops import hardware
from vit_jax.training import averaging
from vit_jax.training.muon import scale_by_muon
from vit_jax.training.schedule import make_schedule as make_schedule  # Public here too.

_DECAYED = {"kernels": {"kernel"}, "kernels_and_positions": {"kernel", "pos_embedding"}}
_DECAYED["all"] = {"kernel", "pos_embedding", "bias", "scale", "cls", "queries"}


class Rates(NamedTuple):
    """The numbers that an update multiplies by."""

    lr: Any
    weight_decay: Any
    head_lr_scale: Any
    layer_decay: Any
    backbone_lr_scale: Any = 1.0

    @classmethod
    def of(cls, settings: Settings) -> Self:
        """Those at the schedule's peak."""
        decay = settings.weight_decay
        if settings.weight_decay_by == "schedule":  # The last stage multiplies by the whole rate.
            decay /= settings.base_lr
        scales = (settings.head_lr_scale, settings.layer_decay, settings.backbone_lr_scale)
        return cls(settings.base_lr, decay, *scales)


def make_optimizer(settings: Settings, schedule: optax.Schedule) -> optax.GradientTransformation:
    """Clips, takes an SGD, Adam or Muon step, decays the weights, and tracks their average.

    `update(..., rates=)` takes the place of the schedule and of the settings' own rates.
    """
    usual = _stages(settings, schedule, Rates.of(settings))

    def update(
        gradient: Any, state: Any, params: Any = None, rates: Rates | None = None, **_: Any
    ) -> Any:
        stages = _stages(settings, lambda _: rates.lr, rates) if rates else usual
        return stages.update(gradient, state, params)

    return optax.GradientTransformationExtraArgs(usual.init, update)


def _stages(
    settings: Settings, schedule: optax.Schedule, rates: Rates
) -> optax.GradientTransformation:
    clip, decayed = settings.grad_norm_clip, _DECAYED[settings.weight_decay_on]
    stages = {
        "clip": optax.clip_by_global_norm(clip) if clip else optax.identity(),
        "moments": _moments(settings),
        "decay": optax.add_decayed_weights(
            rates.weight_decay, _by_name(lambda _, leaf: leaf in decayed)
        ),
        "head": _scale_by_layer(rates),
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


def _scale_by_layer(rates: Rates) -> optax.GradientTransformation:
    """The head has its own scale, and each layer below it `layer_decay` times the one above."""

    def update(changes: Any, state: Any, params: Any = None) -> tuple[Params, Any]:
        depths = layers_below_head(flatten(changes))
        decays = {depth: rates.layer_decay**depth for depth in sorted(set(depths.values()))}

        def scaled(path: Any, change: Any) -> Any:
            name = jax.tree_util.keystr(path, simple=True, separator="/")
            if path[0].key == "backbone":
                return change * rates.backbone_lr_scale * decays[depths[name]]
            is_head = path[0].key == "head" or "backbone" in changes
            return change * (rates.head_lr_scale if is_head else decays[depths[name]])

        return jax.tree.map_with_path(scaled, changes), state

    # Checkpoints hold this empty state, under the stage's name.
    return optax.GradientTransformation(lambda _: optax.MaskedState(optax.EmptyState()), update)


def _by_name(label: Callable[[str, str], Any]) -> Callable[[Params], Any]:
    """Labels each parameter by the first and the last part of its name."""
    return lambda params: jax.tree.map_with_path(
        lambda path, _: label(path[0].key, path[-1].key), params
    )
