"""Assigns predictions to objects for training: by overlap and sampling, or by optimal matching."""

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Bool, Float, Int

from vit_jax.ops.detection.boxes import iou

# In place of an object's index: no object; an overlap too unclear to train on; padding.
BACKGROUND, BETWEEN, ABSENT = -1, -2, -3
_NEVER = 1e9  # The cost of a match that is not to be made.


def assign(
    candidates: Float[Array, "candidates 4"],
    present: Bool[Array, " candidates"],
    objects: Float[Array, "objects 4"],
    real: Bool[Array, " objects"],
    *,
    low: float,
    high: float,
    least: float,
) -> Int[Array, " candidates"]:
    """Returns the index of each candidate's object, or a negative code, by mmdetection's rule.

    An IoU of `high` or more assigns, and one under `low` is background. Then each object whose best
    IoU is `least` or more takes every candidate that has that IoU; the last such object wins.
    `present` and `real` are False for the candidates and the objects that are padding.
    """
    overlaps = jnp.where(real[:, None] & present, iou(objects[:, None], candidates), -1)
    overlaps = jax.lax.optimization_barrier(overlaps)  # Ties need the same bits in every use.
    best, closest = overlaps.max(axis=0), overlaps.max(axis=1, keepdims=True)
    order = jnp.arange(len(objects))[:, None]
    first_best = jnp.where(overlaps == best, order, len(objects)).min(axis=0)
    assigned = jnp.where(best >= high, first_best, jnp.where(best < low, BACKGROUND, BETWEEN))
    claims = (overlaps == closest) & (closest >= least) & (closest > 0)
    claimant = jnp.where(claims, order, -1).max(axis=0)
    return jnp.where(present, jnp.where(claimant >= 0, claimant, assigned), ABSENT)


def sample(
    key: Array, assigned: Int[Array, " candidates"], count: int, positives: int
) -> tuple[Int[Array, " count"], Int[Array, " count"]]:
    """Draws up to `positives` assigned candidates, which come first, and fills up with background.

    Returns `count` indices and their assignments, which are `ABSENT` where too few were left.
    """
    noise, size = jax.random.uniform(key, assigned.shape), len(assigned)
    _, chosen = jax.lax.top_k(jnp.where(assigned >= 0, noise, -1), min(positives, size))
    priority = jnp.where(assigned == BACKGROUND, noise, -1)
    priority = priority.at[chosen].max(jnp.where(assigned[chosen] >= 0, 2.0, -1))
    priority, places = jax.lax.top_k(priority, min(count, size))
    return places, jnp.where(priority >= 0, assigned[places], ABSENT)


def match(
    costs: Float[Array, "objects predictions"], real: Bool[Array, " objects"]
) -> Int[Array, " objects"]:
    """Gives each real object a different prediction, at the least total cost. Padding gets -1."""
    if not len(costs):
        return jnp.zeros(0, int)
    costs = jnp.where(jnp.isfinite(costs), costs.clip(max=_NEVER / 2), 0)  # NaN would never end.
    # Each row of padding gets a spare column of its own, which settles it at once. Rows of equal
    # costs would take the solver thousands of iterations, each a trip to the host on a GPU.
    spare = jnp.where(jnp.diag(~real), 0, _NEVER)
    padded = jnp.concatenate([jnp.where(real[:, None], costs, _NEVER), spare], axis=1)
    objects, columns = optax.assignment.hungarian_algorithm(padded)
    matches = jnp.zeros(len(real), int).at[objects].set(columns)
    return jnp.where(matches < costs.shape[1], matches, -1)
