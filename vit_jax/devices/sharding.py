"""How the weights and the optimizer's state lie on the devices: whole on each, or split.

Either way a batch has a leading device axis, and each device computes on its own share of it.
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any, Protocol

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array

from vit_jax.devices import parallel
from vit_jax.models.params import Params
from vit_jax.ops.devices import AXIS

Arrays = Mapping[str, Array]
# From the parameters that one device holds to all of them.
Whole = Callable[[Params], Params]
# One device's part of the losses and the gradient, from its parameters, the step and its examples.
OwnGradient = Callable[[Whole, Params, Array, Arrays], tuple[Any, Params]]


class Layout(Protocol):
    """A state is any tree of arrays that belongs to the model rather than to a batch."""

    def place(self, state: Any) -> Any:
        """From the host to the devices."""

    def fetch(self, state: Any) -> Any:
        """From the devices to every host."""

    def abstract(self, state: Any) -> Any:
        """The shapes that `place` would give."""

    def fed(self, batch: Arrays) -> Arrays:
        """This host's share of a batch, as the functions below take it."""

    def on_state(self, function: Callable[..., Any], *, donate: bool = False) -> Any:
        """Compiles a function whose first argument and whose result are states."""

    def summed(
        self, gradient: OwnGradient, params: Params, step: Array, batch: Arrays
    ) -> tuple[Any, Params]:
        """Within `on_state`: the loss and the gradient, summed over the devices."""

    def on_shares(self, function: Callable[[Params, Arrays], Arrays]) -> Any:
        """Compiles a function of the whole parameters and one device's examples."""


class _Replicated:
    """Every device holds everything, under pmap."""

    def place(self, state: Any) -> Any:
        return parallel.replicate(state)

    def fetch(self, state: Any) -> Any:
        return parallel.unreplicate(state)

    def abstract(self, state: Any) -> Any:
        copies = jax.local_device_count()
        return jax.tree.map(lambda x: jax.ShapeDtypeStruct((copies, *x.shape), x.dtype), state)

    def fed(self, batch: Arrays) -> Arrays:
        return batch

    def on_state(self, function: Callable[..., Any], *, donate: bool = False) -> Any:
        return jax.pmap(function, AXIS, donate_argnums=0 if donate else ())

    def summed(
        self, gradient: OwnGradient, params: Params, step: Array, batch: Arrays
    ) -> tuple[Any, Params]:
        return jax.lax.psum(gradient(lambda params: params, params, step, batch), AXIS)

    def on_shares(self, function: Callable[[Params, Arrays], Arrays]) -> Any:
        return jax.pmap(function, AXIS)


class _Split:
    """Fully sharded data parallelism: a matrix is gathered for use, and its gradient scattered."""

    def place(self, state: Any) -> Any:
        def split(x: np.ndarray) -> jax.Array:
            return jax.make_array_from_callback(x.shape, _sharding(x), lambda at: np.array(x[at]))

        return jax.tree.map(lambda x: split(np.asarray(x)), state)

    def fetch(self, state: Any) -> Any:
        return multihost_utils.process_allgather(state, tiled=True)

    def abstract(self, state: Any) -> Any:
        return jax.tree.map(
            lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=_sharding(x)), state
        )

    def fed(self, batch: Arrays) -> Arrays:
        return multihost_utils.host_local_array_to_global_array(batch, _mesh(), PartitionSpec(AXIS))

    def on_state(self, function: Callable[..., Any], *, donate: bool = False) -> Any:
        def constrained(*arguments: Any) -> Any:
            result = function(*arguments)
            return jax.lax.with_sharding_constraint(result, jax.tree.map(_sharding, result))

        return jax.jit(constrained, donate_argnums=0 if donate else ())

    def summed(
        self, gradient: OwnGradient, params: Params, step: Array, batch: Arrays
    ) -> tuple[Any, Params]:
        specs, unsplit = jax.tree.map(_spec, params), PartitionSpec()

        def on_device(params: Params, step: Array, batch: Arrays) -> tuple[Any, Params]:
            loss, parts = gradient(functools.partial(_gathered, specs), params, step, _own(batch))
            # The gradient of gathering has already summed those that are split.
            parts = jax.tree.map(lambda x, s: x if s else jax.lax.psum(x, AXIS), parts, specs)
            return jax.lax.psum(loss, AXIS), parts

        inputs = (specs, unsplit, PartitionSpec(AXIS))
        return _mapped(on_device, inputs, (unsplit, specs))(params, step, batch)

    def on_shares(self, function: Callable[[Params, Arrays], Arrays]) -> Any:
        def on_all(params: Params, batch: Arrays) -> Arrays:
            specs, shares = jax.tree.map(_spec, params), PartitionSpec(AXIS)

            def on_device(params: Params, batch: Arrays) -> Arrays:
                results = function(_gathered(specs, params), _own(batch))
                return {name: x[None] for name, x in results.items()}

            return _mapped(on_device, (specs, shares), shares)(params, batch)

        return jax.jit(on_all)


LAYOUTS: dict[str, Layout] = {"pmap": _Replicated(), "fsdp": _Split()}


def _mesh() -> Mesh:
    """Each host's devices are together, and in the order of the hosts' shares."""
    return Mesh(np.array(sorted(jax.devices(), key=lambda d: d.process_index)), (AXIS,))


def _spec(x: Any) -> PartitionSpec:
    """Splits the longest axis that the devices divide. Vectors are not worth it."""
    even = [axis for axis, n in enumerate(x.shape) if n % jax.device_count() == 0]
    if len(x.shape) < 2 or not even:
        return PartitionSpec()
    return PartitionSpec(*[None] * max(even, key=lambda axis: x.shape[axis]), AXIS)


def _sharding(x: Any) -> NamedSharding:
    return NamedSharding(_mesh(), _spec(x))


def _mapped(function: Callable[..., Any], inputs: Any, outputs: Any) -> Any:
    return jax.shard_map(
        function, mesh=_mesh(), in_specs=inputs, out_specs=outputs, check_vma=False
    )


def _gathered(specs: Any, params: Params) -> Params:
    def whole(x: Array, spec: PartitionSpec) -> Array:
        return jax.lax.all_gather(x, AXIS, axis=len(spec) - 1, tiled=True) if spec else x

    return jax.tree.map(whole, params, specs)


def _own(batch: Arrays) -> Arrays:
    return {name: x[0] for name, x in batch.items()}
