"""Sums over the devices that share a batch. Outside a training step there is only one."""

import jax
from jaxtyping import Array

AXIS = "batch"  # The name under which a training step maps over the devices.


def count() -> int:
    """Returns the number of devices that share the batch."""
    try:
        return int(jax.lax.axis_size(AXIS))
    except NameError:  # Nothing maps over the axis.
        return 1


def total(x: Array) -> Array:
    """Returns the sum of `x` over the devices that share the batch."""
    return jax.lax.psum(x, AXIS) if count() > 1 else x
