"""Builds the optimizer: SGD, AdamW, Muon or a registered one."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import optax

from vit_jax.config.settings import BUILT_IN_OPTIMIZERS, Settings
from vit_jax.errors import NOT_IMPORTED, UserError, abridged
from vit_jax.models.params.roles import Role, Roles, map_roles
from vit_jax.ops import hardware
from vit_jax.optim import averaging
from vit_jax.optim.muon import scale_by_muon

# Each is a function of the learning rate, as optax's own are.
REGISTERED: dict[str, Callable[[Any], optax.GradientTransformation]] = {}

_DECAYED = {
    "kernels": {"kernel"},
    "kernels_and_positions": {"kernel", "positions"},
    "all": {"kernel", "positions", "other"},
}


class Hyperparameters(NamedTuple):
    """The optimizer's settings that can change without recompiling the step."""

    lr: Any
    weight_decay: Any
    head_lr_scale: Any
    layer_decay: Any
    backbone_lr_scale: Any = 1.0

    @classmethod
    def of(cls, settings: Settings) -> Self:
        """Returns the rates at the peak of the learning rate's schedule."""
        decay = settings.weight_decay
        if settings.weight_decay_by == "schedule":  # The last stage multiplies by the whole rate.
            decay /= settings.base_lr
        backbone = 1.0 if settings.backbone_lr_scale is None else settings.backbone_lr_scale
        return cls(settings.base_lr, decay, settings.head_lr_scale, settings.layer_decay, backbone)


def make_optimizer(settings: Settings, roles: Roles) -> optax.GradientTransformationExtraArgs:
    """Returns the optimizer, which clips, takes its step, decays the weights and averages them.

    Its `update` takes each step's `rates` as a keyword. They are arguments, and not constants, so
    that the trials of a sweep can share one compiled step.
    """

    def update(gradient: Any, state: Any, params: Any = None, **extra: Any) -> Any:
        return _stages(settings, roles, extra["rates"]).update(gradient, state, params)

    init = _stages(settings, roles, Hyperparameters(0.0, 0.0, 1.0, 1.0)).init
    return optax.GradientTransformationExtraArgs(init, update)


def require_known(optimizer: str) -> None:
    """Refuses a name that is neither built in nor registered."""
    if optimizer not in (names := (*BUILT_IN_OPTIMIZERS, *REGISTERED)):
        raise UserError(
            f"config.optimizer must be {' or '.join(names)}, not {optimizer!r}. {NOT_IMPORTED}"
        )


def require_usable(name: str, params: Any) -> None:
    """Refuses a registered optimizer that the loop would run wrongly, or could not save."""
    if name not in REGISTERED:
        return
    make = REGISTERED[name]
    state = jax.eval_shape(make(0.0).init, params)
    try:
        step = jax.make_jaxpr(lambda lr, x, state: make(lr).update(x, state, x))(0.0, params, state)
    except TypeError as error:
        raise UserError(f"The optimizer {name} needs more than a gradient: {error}") from error
    if not any(x is step.jaxpr.invars[0] for line in step.eqns for x in line.invars):
        raise UserError(
            f"The optimizer {name} ignores the learning rate that it is given at each step, so "
            "base_lr would have no effect. Pass it on, without optax.inject_hyperparams."
        )
    if any(jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key) for x in jax.tree.leaves(state)):
        raise UserError(f"The optimizer {name} keeps a random key, which a checkpoint can't hold.")
    if "ScheduleFree" in str(jax.tree.structure(state)):
        raise UserError(f"The optimizer {name} is to be scored on other weights than it trains.")


def require_effect(rates: Hyperparameters, decay_on: str, roles: Mapping[str, Role]) -> None:
    """Refuses a rate that would reach none of the parameters, or not know where they lie."""
    if rates.layer_decay != 1 and (lost := [x for x in roles if roles[x].depth is None]):
        raise UserError(
            f"layer_decay needs each parameter's depth, and the model gives none for "
            f"{abridged(lost, 3)}; give it a method layer_depths(names)."
        )
    if rates.weight_decay and not any(_decays(decay_on, role) for role in roles.values()):
        raise UserError(
            "weight_decay would have no effect, because the model has no layer with a kernel; set "
            "weight_decay_on=all, or weight_decay=0."
        )
    if rates.head_lr_scale != 1 and not any(role.part == "head" for role in roles.values()):
        raise UserError(
            "head_lr_scale would have no effect, because no parameter's shape follows num_classes; "
            "set it to 1."
        )


def _stages(settings: Settings, roles: Roles, rates: Hyperparameters) -> Any:
    """Returns the optimizer as a chain. Checkpoints store each stage's state under its name."""
    clip, decay, rate = settings.grad_norm_clip, rates.weight_decay, -rates.lr
    if settings.optimizer in REGISTERED:  # It applies the rate itself, wherever it chooses to.
        moments, decay, rate = REGISTERED[settings.optimizer](rates.lr), rate * decay, 1.0
    else:
        moments = _moments(settings, roles)

    def decayed(params: Any) -> Any:
        return map_roles(lambda role, _: _decays(settings.weight_decay_on, role), roles, params)

    stages = {
        "clip": optax.clip_by_global_norm(clip) if clip else optax.identity(),
        "moments": moments,
        "decay": optax.add_decayed_weights(decay, decayed),
        "head": _scale_by_layer(rates, roles),
        "rate": optax.scale_by_schedule(lambda _: rate),
    }
    if settings.ema_decay:
        stages[averaging.STAGE] = averaging.track_average(settings.ema_decay)
    return optax.named_chain(*stages.items())


def _decays(decay_on: str, role: Role) -> bool:
    return role.part != "statistics" and role.kind in _DECAYED[decay_on]


def _moments(settings: Settings, roles: Roles) -> optax.GradientTransformation:
    require_known(settings.optimizer)
    dtype = jnp.dtype(settings.optim_dtype)
    if settings.optimizer == "sgd":
        return optax.trace(0.9, accumulator_dtype=dtype)
    adam = optax.scale_by_adam(b2=settings.adam_b2, mu_dtype=dtype)
    if settings.optimizer == "adamw":
        return adam

    def labels(params: Any) -> Any:
        return map_roles(lambda role, _: "muon" if role.is_hidden_matrix else "adam", roles, params)

    muon = scale_by_muon(dtype, hardware.resolve_precision(settings.precision), roles)
    return optax.partition({"muon": muon, "adam": adam}, labels)


def _scale_by_layer(rates: Hyperparameters, roles: Roles) -> optax.GradientTransformation:
    """Returns a stage that scales the updates of the head, and of each layer by its depth."""

    def update(changes: Any, state: Any, params: Any = None) -> tuple[Any, Any]:
        decay = functools.cache(lambda depth: rates.layer_decay ** (depth or 0))

        def scaled(role: Role, change: Any) -> Any:
            if role.part == "backbone":
                return change * rates.backbone_lr_scale * decay(role.depth)
            if role.part == "body":
                return change * (rates.backbone_lr_scale * decay(role.depth))
            return change * {"head": rates.head_lr_scale, "statistics": 0.0}[role.part]

        return map_roles(scaled, roles, changes), state

    return optax.GradientTransformation(lambda _: optax.MaskedState(optax.EmptyState()), update)
