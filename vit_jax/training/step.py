"""The training step: the gradient of a batch's loss, and the optimizer's update."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array

from vit_jax.devices.sharding import Layout, Whole
from vit_jax.models.params.tree import STATISTICS, Params, merge_params
from vit_jax.ops.devices import AXIS
from vit_jax.optim.optimizer import Hyperparameters
from vit_jax.tasks.job import Arrays, BoundTask, NamedLosses

TOTAL = ""  # The key of the whole loss, beside those of its terms.


class State(NamedTuple):
    """What an update changes. `step` counts the updates made."""

    step: Any
    params: Params
    optimizer: optax.OptState


class StepConstants(NamedTuple):
    """What an update reads but doesn't change. New values of these need no recompilation."""

    frozen: Params
    rates: Hyperparameters
    seed: Any


def make_update(
    task: BoundTask,
    optimizer: optax.GradientTransformationExtraArgs,
    accum_steps: int,
    layout: Layout,
) -> Callable[..., tuple[State, Arrays]]:
    """Returns the training step, `update(state, batch, constants)`, which runs on all devices.

    It returns the next state, and a dict of the `TOTAL` loss and any terms. Each is the mean over
    the unmasked examples of the whole batch. The state that is passed in is donated.

    The change of any running statistics travels in the place of their gradient, so that it is
    averaged over the devices and the micro-batches. The optimizer does not see it.
    """

    def device_gradient(
        whole: Whole, params: Params, step: Array, batch: Arrays, frozen: Params, seed: Any
    ) -> tuple[Arrays, Params]:
        """Returns one device's share of the losses and the gradient. `whole` gathers shards."""
        examples = jnp.maximum(jax.lax.psum(batch["mask"].sum(), AXIS), 1)
        key = jax.random.fold_in(jax.random.key(seed), step)
        key = jax.random.fold_in(key, jax.lax.axis_index(AXIS))

        @functools.partial(jax.value_and_grad, has_aux=True)
        def share_of_loss(params: Params, part: Arrays, key: Array) -> tuple[Array, Any]:
            result = task.losses(merge_params(frozen, whole(params)), part, key)
            total, statistics, terms = NamedLosses(
                *(result if isinstance(result, tuple) else (result, {}))
            )
            means = {
                name: jnp.where(part["mask"], losses, 0).sum() / examples
                for name, losses in {TOTAL: total, **terms}.items()
            }
            return means[TOTAL], (means, statistics)

        def micro_batch_gradient(params: Params, part: Arrays, key: Array) -> tuple[Arrays, Params]:
            (_, (losses, statistics)), gradient = share_of_loss(params, part, key)
            if statistics and STATISTICS in params:
                shares = jax.lax.axis_size(AXIS) * max(accum_steps, 1)
                # The transpose of gathering takes the change back to this device's shards.
                before, to_shards = jax.vjp(
                    lambda own: whole(params | {STATISTICS: own})[STATISTICS], params[STATISTICS]
                )
                drift = jax.tree.map(lambda new, old: (new - old) / shares, statistics, before)
                (gradient[STATISTICS],) = to_shards(drift)
            return losses, gradient

        return _accumulate(micro_batch_gradient, params, batch, key, accum_steps)

    def update(state: State, batch: Arrays, constants: StepConstants) -> tuple[State, Any]:
        fixed = constants.frozen, constants.seed
        losses, gradient = layout.summed(device_gradient, state.params, state.step, batch, fixed)
        drift = {name: x for name, x in gradient.items() if name == STATISTICS}
        gradient = gradient | jax.tree.map(jnp.zeros_like, drift)
        changes: Any
        changes, optimizer_state = optimizer.update(
            gradient, state.optimizer, state.params, rates=constants.rates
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
