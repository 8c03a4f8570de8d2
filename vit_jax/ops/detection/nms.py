"""Greedy non-maximum suppression with a fixed number of results."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from vit_jax.ops import hardware
from vit_jax.ops.detection.boxes import iou


@hardware.replaceable
def nms(
    boxes: Float[Array, "#groups candidates 4"],
    scores: Float[Array, "groups candidates"],
    threshold: float,
    count: int,
) -> tuple[Float[Array, "count 4"], Float[Array, " count"], Int[Array, " count"]]:
    """Returns the best `count` boxes, their scores and their groups, best first.

    A box suppresses those of its own group whose IoU with it is above the threshold. A score of
    minus infinity marks a candidate that is absent. Spare results are zeros in the group -1.
    """
    if not scores.size:
        return jnp.zeros((count, 4)), jnp.zeros(count), jnp.full(count, -1)

    def take_best(state: tuple[Array, Array], _: None) -> tuple[tuple[Array, Array], tuple]:
        scores, best_in_group = state
        group = best_in_group.argmax()
        rivals, row = boxes[group % len(boxes)], scores[group]
        index = row.argmax()
        left = jnp.where(iou(rivals[index], rivals) > threshold, -jnp.inf, row)
        left = left.at[index].set(-jnp.inf)
        state = scores.at[group].set(left), best_in_group.at[group].set(left.max())
        return state, (rivals[index], best_in_group[group], group)

    _, (kept, best, groups) = jax.lax.scan(take_best, (scores, scores.max(axis=1)), length=count)
    found = best > -jnp.inf
    return (
        jnp.where(found[:, None], kept, 0),
        jnp.where(found, best, 0),
        jnp.where(found, groups, -1),
    )
