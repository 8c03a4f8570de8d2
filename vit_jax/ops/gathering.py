"""Weights that are split among devices, and gathered only for as long as a block needs them.

`whole` gives a model ordinary arrays, so any module and any loss computes rightly with them. A
block asks for their `slices_of` and gathers those again `when_due`. Then nothing reads the first
gathering, and the compiler drops it.
"""

import contextlib
import contextvars
import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import jax
from jax.custom_derivatives import SymbolicZero
from jaxtyping import Array

from vit_jax.ops.devices import AXIS


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Slice:
    """This device's part of an array, which each run of so many `devices` splits along `axis`."""

    part: Array
    axis: int = dataclasses.field(metadata={"static": True})
    devices: int = dataclasses.field(metadata={"static": True})

    def gathered(self) -> Array:
        """The array. Its gradient is summed over those devices, and scattered among them."""
        starts = range(0, jax.lax.axis_size(AXIS), self.devices)
        groups = [[*range(start, start + self.devices)] for start in starts]
        return jax.lax.all_gather(
            self.part, AXIS, axis_index_groups=groups, axis=self.axis, tiled=True
        )


# By the `id` of each array that `whole` made. Holding the array keeps that from being used again.
_ORIGINS = contextvars.ContextVar[dict[int, tuple[Array, Slice]]]("origins")


@contextlib.contextmanager
def remembering() -> Iterator[None]:
    """Surrounds the tracing of `whole`, and of the model that is given its results."""
    token = _ORIGINS.set({})
    try:
        yield
    finally:
        _ORIGINS.reset(token)


def whole(tree: Any) -> Any:
    """With an array in the place of each `Slice`."""

    def remembered(x: Slice) -> Array:
        array = x.gathered()
        _ORIGINS.get()[id(array)] = array, x
        return array

    return jax.tree.map(lambda x: remembered(x) if _is_slice(x) else x, tree, is_leaf=_is_slice)


def slices_of(tree: Any) -> Any:
    """The inverse of `whole`. An array that came from elsewhere stays as it is."""
    origins = _ORIGINS.get({})
    return jax.tree.map(lambda x: origins[id(x)][1] if id(x) in origins else x, tree)


def has_slices(tree: Any) -> bool:
    """Whether there is anything to gather."""
    return any(map(_is_slice, jax.tree.leaves(tree, is_leaf=_is_slice)))


def when_due(tree: Any, x: Any) -> tuple[Any, Any]:
    """The gathered `tree`, and `x`. The compiler may not gather before `x` has been computed.

    Likewise the gradient of `x` waits until the tree's has been scattered.
    """
    leaves, structure = jax.tree.flatten((tree, x))
    tree, x = jax.tree.unflatten(structure, _together(leaves))
    return jax.tree.map(lambda y: y.gathered() if _is_slice(y) else y, tree, is_leaf=_is_slice), x


def _is_slice(x: Any) -> bool:
    return isinstance(x, Slice)


@jax.custom_jvp
def _together(arrays: list[Array]) -> list[Array]:
    return jax.lax.optimization_barrier(arrays)


def _moved_together(inputs: Sequence[Any], tangents: Sequence[Any]) -> tuple[Any, Any]:
    """The barrier's own rule would have the gradients of frozen weights computed."""
    every = dict(enumerate(tangents[0]))
    moved = {n: x for n, x in every.items() if not isinstance(x, SymbolicZero)}
    return _together(*inputs), [*(every | jax.lax.optimization_barrier(moved)).values()]


_together.defjvp(_moved_together, symbolic_zeros=True)
