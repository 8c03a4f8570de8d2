"""One update of the weights."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array

from vit_jax.devices.sharding import Layout, Whole
from vit_jax.models.params.tree import STATISTICS, Params, overlaid
from vit_jax.ops.devices import AXIS
from vit_jax.optim.optimizer import Rates
from vit_jax.tasks.job import Arrays, BoundTask, NamedLosses

TOTAL = ""  # The name of the whole loss, among its terms'.


class State(NamedTuple):
    """What an update changes. `step` counts the updates made."""

    step: Any
    params: Params
    optimizer: optax.OptState


class Given(NamedTuple):
    """What an update reads and leaves as it is. Other values need no new compilation."""

    frozen: Params
    rates: Rates
    seed: Any


Update = Callable[..., tuple[State, Any]]


def make_update(
    task: BoundTask,
    optimizer: optax.GradientTransformationExtraArgs,
    accum_steps: int,
    layout: Layout,
) -> Update:
    """Returns the training step, `update(state, batch, given)`, which runs on all devices.

    It returns the next state, and a dict of the `TOTAL` loss and any terms. Each is the mean over
    the unmasked examples of the whole batch. The state that is passed in is donated.

    The change of any running statistics travels in the place of their gradient, so that it is
    averaged over the devices and the micro-batches. The optimizer does not see it.
    """

    def own_gradient(
        whole: Whole, params: Params, step: Array, batch: Arrays, frozen: Params, seed: Any
    ) -> tuple[Arrays, Params]:
        examples = jnp.maximum(jax.lax.psum(batch["mask"].sum(), AXIS), 1)
        key = jax.random.fold_in(jax.random.key(seed), step)
        key = jax.random.fold_in(key, jax.lax.axis_index(AXIS))

        @functools.partial(jax.value_and_grad, has_aux=True)
        def share_of_loss(params: Params, part: Arrays, key: Array) -> tuple[Array, Any]:
            result = task.losses(overlaid(frozen, whole(params)), part, key)
            total, statistics, terms = NamedLosses(
                *(result if isinstance(result, tuple) else (result, {}))
            )
            each = {TOTAL: total, **terms}
            means = {x: jnp.where(part["mask"], each[x], 0).sum() / examples for x in each}
            return means[TOTAL], (means, statistics)

        def share(params: Params, part: Arrays, key: Array) -> tuple[Arrays, Params]:
            (_, (losses, statistics)), gradient = share_of_loss(params, part, key)
            if statistics and STATISTICS in params:
                shares = jax.lax.axis_size(AXIS) * max(accum_steps, 1)
                before, to_own = jax.vjp(
                    lambda own: whole(params | {STATISTICS: own})[STATISTICS], params[STATISTICS]
                )
                drift = jax.tree.map(lambda new, old: (new - old) / shares, statistics, before)
                (gradient[STATISTICS],) = to_own(drift)
            return losses, gradient

        return _accumulate(share, params, batch, key, accum_steps)

    def update(state: State, batch: Arrays, given: Given) -> tuple[State, Any]:
        fixed = given.frozen, given.seed
        losses, gradient = layout.summed(own_gradient, state.params, state.step, batch, fixed)
        drift = {name: x for name, x in gradient.items() if name == STATISTICS}
        gradient = gradient | jax.tree.map(jnp.zeros_like, drift)
        changes: Any
        changes, optimizer_state = optimizer.update(
            gradient, state.optimizer, state.params, rates=given.rates
        )
        params: Any = optax.apply_updates(state.params, changes | drift)
        return State(state.step + 1, params, optimizer_state), losses

    return layout.on_state(update, donate=True)


def _accumulate(
    loss_and_gradient: Callable[[Params, Arrays, Array], tuple[Arrays, Params]],
    params: Params,
    batch: Arrays,
    key: Array,
    parts: int,
) -> tuple[Arrays, Params]:
    """Sums over micro-batches, so that only one's activations are in memory at a time."""
    if parts <= 1:
        return loss_and_gradient(params, batch, key)

    def add(total: Params, part_and_key: tuple[Arrays, Array]) -> tuple[Params, Arrays]:
        losses, gradient = loss_and_gradient(params, *part_and_key)
        return jax.tree.map(jnp.add, total, gradient), losses

    micro_batches = jax.tree.map(lambda x: x.reshape(parts, -1, *x.shape[1:]), batch)
    zeros = jax.tree.map(jnp.zeros_like, params)
    gradient, losses = jax.lax.scan(add, zeros, (micro_batches, jax.random.split(key, parts)))
    return jax.tree.map(jnp.sum, losses), gradient
