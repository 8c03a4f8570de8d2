"""Gathers sharded weights (FSDP) for only as long as a block needs them.

`gather_all` hands the model ordinary arrays, so any module and any loss is correct with them. An
encoder block then asks `slices_of` where its arrays came from, and gathers them again with
`gather_after`. Nothing reads the first copies any more, so the compiler drops them.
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
    """This device's `part` of an array, which each group of so many `devices` splits on `axis`."""

    part: Array
    axis: int = dataclasses.field(metadata={"static": True})
    devices: int = dataclasses.field(metadata={"static": True})

    def gathered(self) -> Array:
        """Returns the whole array. Its gradient is summed over the group, and scattered in it."""
        starts = range(0, jax.lax.axis_size(AXIS), self.devices)
        groups = [[*range(start, start + self.devices)] for start in starts]
        return jax.lax.all_gather(
            self.part, AXIS, axis_index_groups=groups, axis=self.axis, tiled=True
        )


# Each gathered array and its slice, by the array's `id`. Holding the array stops its `id`'s reuse.
_ORIGINS = contextvars.ContextVar[dict[int, tuple[Array, Slice]]]("origins")


@contextlib.contextmanager
def remembering() -> Iterator[None]:
    """Records which slice each gathered array came from. Trace the whole step inside it."""
    token = _ORIGINS.set({})
    try:
        yield
    finally:
        _ORIGINS.reset(token)


def whole(tree: Any) -> Any:
    """Replaces each `Slice` in a tree by its whole array, and records where that came from."""

    def gather(x: Slice) -> Array:
        array = x.gathered()
        _ORIGINS.get()[id(array)] = array, x
        return array

    return jax.tree.map(lambda x: gather(x) if _is_slice(x) else x, tree, is_leaf=_is_slice)


def slices_of(tree: Any) -> Any:
    """Replaces each array that `gather_all` made by its `Slice`, and leaves any other alone."""
    origins = _ORIGINS.get({})
    return jax.tree.map(lambda x: origins[id(x)][1] if id(x) in origins else x, tree)


def has_slices(tree: Any) -> bool:
    """Returns whether a tree holds any `Slice`."""
    return any(map(_is_slice, jax.tree.leaves(tree, is_leaf=_is_slice)))


def gather_after(tree: Any, x: Any) -> tuple[Any, Any]:
    """Returns the gathered `tree`, and `x`. The compiler may not gather before it has computed `x`.

    Likewise the gradient of `x` waits until the tree's has been scattered.
    """
    leaves, structure = jax.tree.flatten((tree, x))
    tree, x = jax.tree.unflatten(structure, _barrier(leaves))
    return jax.tree.map(lambda y: y.gathered() if _is_slice(y) else y, tree, is_leaf=_is_slice), x


def _is_slice(x: Any) -> bool:
    return isinstance(x, Slice)


@jax.custom_jvp
def _barrier(arrays: list[Array]) -> list[Array]:
    return jax.lax.optimization_barrier(arrays)


def _barrier_jvp(inputs: Sequence[Any], tangents: Sequence[Any]) -> tuple[Any, Any]:
    """Skips zero tangents. JAX's own rule would cause frozen weights' gradients to be computed."""
    every = dict(enumerate(tangents[0]))
    nonzero = {n: x for n, x in every.items() if not isinstance(x, SymbolicZero)}
    return _barrier(*inputs), [*(every | jax.lax.optimization_barrier(nonzero)).values()]


_barrier.defjvp(_barrier_jvp, symbolic_zeros=True)
