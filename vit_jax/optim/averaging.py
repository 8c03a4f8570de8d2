"""A moving average of the weights. It is the last stage of the optimizer, and part of its state."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from vit_jax.models.params.tree import Params

STAGE = "average"


class Average(NamedTuple):
    """The mean of the weights after each of `count` updates."""

    count: Any
    params: Params


def track_average(decay: float) -> optax.GradientTransformation:
    """Returns a stage that averages the weights, counting those k updates old `decay ** k`.

    The initial weights don't count.
    """

    def init(params: Any) -> Average:
        return Average(jnp.zeros((), jnp.int32), jax.tree.map(jnp.zeros_like, params))

    def update(changes: Any, state: Any, params: Any = None) -> tuple[Any, Average]:
        count = state.count + 1
        rate = (1 - decay) / -jnp.expm1(count * jnp.log1p(decay - 1))
        mean: Any = jax.tree.map(
            lambda old, new: old + rate * (new - old),
            state.params,
            optax.apply_updates(params, changes),
        )
        return changes, Average(count, mean)

    return optax.GradientTransformation(init, update)


def swap_ema(params: Params, optimizer: Any) -> tuple[Params, Any]:
    """Exchanges the weights with their average, if there is one.

    Checkpoints are stored so, and evaluation reads the same: the model is the average.
    """
    if STAGE not in optimizer:
        return params, optimizer
    average, optimizer = optimizer[STAGE], optimizer.copy()
    optimizer[STAGE] = average._replace(params=params)
    return average.params, optimizer
