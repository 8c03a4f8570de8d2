"""How the weights and the optimizer's state lie on the devices: whole on each, or split.

Either way a batch has a leading device axis, and each device computes on its own share of it.
The key `sharding` chooses one of the `LAYOUTS`.
"""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, Protocol

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array

from vit_jax.devices import parallel
from vit_jax.models.params.tree import Params
from vit_jax.ops import gathering, hardware
from vit_jax.ops.devices import AXIS

Arrays = Mapping[str, Array]
# Gathers the whole parameters from the shards that one device holds.
Whole = Callable[[Params], Params]
# Returns one device's part of the losses and the gradient, given a `Whole`, its parameters, the
# step, its examples and any fixed states.
DeviceGradient = Callable[..., tuple[Any, Params]]

_GROUPS, _WITHIN = "groups", "within_group"  # The axes of the mesh of a sharded state.
_SHARES = PartitionSpec(AXIS)


class Layout(Protocol):
    """Places a state, which is any tree of arrays that belongs to the model and not to a batch."""

    def place(self, state: Any) -> Any:
        """Puts a state on the devices."""

    def fetch(self, state: Any) -> Any:
        """Copies a whole state from the devices to every host."""

    def for_saving(self, state: Any) -> Any:
        """Returns a placed state in the form that Orbax saves, with the model's own shapes."""

    def restore_sharding(self, shape: tuple[int, ...]) -> NamedSharding | None:
        """Returns the sharding to restore an array into, or None to read it whole for `place`."""

    def abstract(self, state: Any) -> Any:
        """Returns the shapes and shardings that `place` would give."""

    def fed(self, batch: Arrays) -> Arrays:
        """Returns this host's share of a batch in the form that the compiled functions take."""

    def on_state(self, function: Callable[..., Any], *, donate: bool = False) -> Any:
        """Compiles a function whose first argument and whose result are states."""

    def summed(
        self, gradient: DeviceGradient, params: Params, step: Array, batch: Arrays, fixed: Any = ()
    ) -> tuple[Any, Params]:
        """Returns the loss and the gradient, summed over the devices. Call it inside `on_state`.

        `fixed` is a tuple of states that get no gradient. `gradient` is given them whole.
        """

    def on_shares(self, function: Callable[[Params, Arrays], Arrays]) -> Any:
        """Compiles a function of the whole parameters and one device's examples."""


class _Replicated:
    """Every device holds everything, under pmap."""

    def place(self, state: Any) -> Any:
        return parallel.replicate(state)

    def fetch(self, state: Any) -> Any:
        return parallel.unreplicate(state)

    def for_saving(self, state: Any) -> Any:
        copies = jax.device_get(jax.tree.map(lambda x: x.addressable_data(0), state))
        return jax.tree.map(lambda copy, x: copy.reshape(x.shape[1:]), copies, state)

    def restore_sharding(self, shape: tuple[int, ...]) -> None:
        return None

    def abstract(self, state: Any) -> Any:
        copies = jax.local_device_count()
        return jax.tree.map(lambda x: jax.ShapeDtypeStruct((copies, *x.shape), x.dtype), state)

    def fed(self, batch: Arrays) -> Arrays:
        return batch

    def on_state(self, function: Callable[..., Any], *, donate: bool = False) -> Any:
        def in_place(state: Any, *rest: Any, **named: Any) -> Any:
            # On CPU, XLA would fuse pmap's reshapes into the update, and then copy the state.
            return hardware.materialise(function(hardware.materialise(state), *rest, **named))

        return jax.pmap(in_place, AXIS, donate_argnums=0) if donate else jax.pmap(function, AXIS)

    def summed(
        self, gradient: DeviceGradient, params: Params, step: Array, batch: Arrays, fixed: Any = ()
    ) -> tuple[Any, Params]:
        own = gradient(lambda params: params, params, step, batch, *fixed)
        return own if jax.lax.axis_size(AXIS) == 1 else jax.lax.psum(own, AXIS)  # That would copy.

    def on_shares(self, function: Callable[[Params, Arrays], Arrays]) -> Any:
        return jax.pmap(function, AXIS)


@dataclasses.dataclass(frozen=True)
class _Sharded:
    """Fully sharded data parallelism. Each group of devices holds one copy of the state.

    A matrix is gathered within its group, as `ops.gathering` describes. Its gradient is scattered
    there, and then summed over the groups, once in a step.
    """

    group_size: Callable[[], int]

    def place(self, state: Any) -> Any:
        def split(x: Any) -> jax.Array:
            sharding = self._sharding(x)
            if isinstance(x, jax.Array) and x.sharding == sharding:  # It was restored there.
                return x
            whole = np.asarray(x)
            return jax.make_array_from_callback(whole.shape, sharding, lambda i: np.array(whole[i]))

        return jax.tree.map(split, state)

    def fetch(self, state: Any) -> Any:
        return multihost_utils.process_allgather(state, tiled=True)

    def for_saving(self, state: Any) -> Any:
        return state

    def restore_sharding(self, shape: tuple[int, ...]) -> NamedSharding:
        return self._sharding(jax.ShapeDtypeStruct(shape, np.float32))

    def abstract(self, state: Any) -> Any:
        return jax.tree.map(
            lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=self._sharding(x)), state
        )

    def fed(self, batch: Arrays) -> Arrays:
        shares = PartitionSpec((_GROUPS, _WITHIN))
        return multihost_utils.host_local_array_to_global_array(batch, self._grid(), shares)

    def on_state(self, function: Callable[..., Any], *, donate: bool = False) -> Any:
        def constrained(*arguments: Any) -> Any:
            result = function(*arguments)
            return jax.lax.with_sharding_constraint(result, jax.tree.map(self._sharding, result))

        return jax.jit(constrained, donate_argnums=0 if donate else ())

    def summed(
        self, gradient: DeviceGradient, params: Params, step: Array, batch: Arrays, fixed: Any = ()
    ) -> tuple[Any, Params]:
        specs = self._specs(params, AXIS)

        def on_device(batch: Arrays, own: Params, step: Array, *others: Any) -> tuple[Any, Params]:
            whole = functools.partial(self._whole, specs)
            others = self._whole(self._specs(fixed, AXIS), others)
            loss, parts = gradient(whole, own, step, batch, *others)
            # The gradient of gathering has already summed those that are split, within their group.
            parts = jax.tree.map(lambda x, s: x if s else jax.lax.psum(x, AXIS), parts, specs)
            return jax.lax.psum(loss, AXIS), parts

        def over_groups(parts: Params) -> Params:
            return jax.tree.map(lambda x, s: jax.lax.psum(x, _GROUPS) if s else x, parts, specs)

        loss, parts = self._on_each(
            on_device, (PartitionSpec(), specs), batch, params, step, *fixed
        )
        inputs, outputs = self._specs(params, (_GROUPS, _WITHIN)), self._specs(params, _WITHIN)
        return loss, _mapped(over_groups, self._grid(), (inputs,), outputs)(parts)

    def on_shares(self, function: Callable[[Params, Arrays], Arrays]) -> Any:
        def on_all(params: Params, batch: Arrays) -> Arrays:
            def on_device(batch: Arrays, own: Params) -> Arrays:
                results = function(self._whole(self._specs(params, AXIS), own), batch)
                return {name: x[None] for name, x in results.items()}

            return self._on_each(on_device, _SHARES, batch, params)

        return jax.jit(on_all)

    def _on_each(self, function: Callable[..., Any], outputs: Any, batch: Any, *states: Any) -> Any:
        """Calls a function on each device, with its examples and its slices of some states.

        A model sums over the one axis of a line of all the devices. To lie on that line, the
        groups' copies of an array are taken to be end to end, which moves nothing. The line is
        abstract, because a program with cuDNN's attention may have only one mesh of real devices.
        """

        def on_device(batch: Arrays, *states: Any) -> Any:
            with gathering.remembering():
                return function({name: x[0] for name, x in batch.items()}, *states)

        stored, joined, lined = (
            self._specs(states, x) for x in (_WITHIN, (_GROUPS, _WITHIN), AXIS)
        )
        states = _mapped(lambda *x: x, self._grid(), stored, joined)(*states)
        line = AbstractMesh((jax.device_count(),), (AXIS,), (AxisType.Auto,))
        return _mapped(on_device, line, (_SHARES, *lined), outputs)(batch, *states)

    def _whole(self, specs: Any, own: Any) -> Any:
        """Returns the all-gathered arrays, given this device's slices of them.

        Inside `gathering.remembering`, each encoder block gathers its own arrays again just before
        it runs, and the compiler then drops these copies.
        """

        def as_slice(x: Array, spec: PartitionSpec) -> Any:
            return gathering.Slice(x, len(spec) - 1, self.group_size()) if spec else x

        return gathering.whole(jax.tree.map(as_slice, own, specs))

    def _specs(self, state: Any, over: str | tuple[str, ...]) -> Any:
        """Splits each array's longest axis that the devices divide. Vectors are not worth it."""

        def spec(shape: tuple[int, ...]) -> PartitionSpec:
            even = [axis for axis, n in enumerate(shape) if n % self.group_size() == 0]
            if len(shape) < 2 or not even:
                return PartitionSpec()
            return PartitionSpec(*[None] * max(even, key=shape.__getitem__), over)

        return jax.tree.map(lambda x: spec(np.shape(x)), state)

    def _sharding(self, x: Any) -> NamedSharding:
        return NamedSharding(self._grid(), self._specs(x, _WITHIN))

    def _grid(self) -> Mesh:
        """Returns the mesh, in which the devices are in the order of their hosts."""
        devices = np.array(sorted(jax.devices(), key=lambda device: device.process_index))
        return Mesh(devices.reshape(-1, self.group_size()), (_GROUPS, _WITHIN))


LAYOUTS: dict[str, Layout] = {
    "pmap": _Replicated(),
    "fsdp": _Sharded(jax.device_count),
    "hsdp": _Sharded(jax.local_device_count),
}


def _mapped(function: Callable[..., Any], mesh: Any, inputs: Any, outputs: Any) -> Any:
    return jax.shard_map(function, mesh=mesh, in_specs=inputs, out_specs=outputs, check_vma=False)
