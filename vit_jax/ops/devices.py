"""Sums over the devices that share a batch. Outside a training step there is only one."""

import jax
from jaxtyping import Array

AXIS = "batch"


def count() -> int:
    """The number of devices that share the batch."""
    try:
        return int(jax.lax.axis_size(AXIS))
    except NameError:  # Nothing maps over the axis.
        return 1


def total(x: Array) -> Array:
    """The sum of every device's `x`."""
    return jax.lax.psum(x, AXIS) if count() > 1 else x
