"""Dividing a state among the hosts for a save, so that each element is copied once, by one host."""

import collections
import functools
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from vit_jax.checkpoints.pieces import Piece, Share
from vit_jax.devices.sharding import Layout

Start = tuple[int, ...]


def own_shares(state: Any, layout: Layout) -> Any:
    """The same tree, with a `Share` on the host in the place of each array on the devices.

    A piece that several hosts have goes to the one with the fewest bytes so far. Every host works
    that out for itself, so nothing passes between them.
    """
    arrays, structure = jax.tree.flatten(state)
    loads = [0] * jax.process_count()
    has_device_axis = layout.abstract(np.zeros((), np.float32)).ndim > 0
    chosen = [_own(x, loads, has_device_axis) for x in arrays]
    copies = jax.device_get(chosen)  # All the transfers start before any is waited for.

    def share(x: jax.Array, own: Mapping[Start, np.ndarray]) -> Share:
        if has_device_axis:
            own = {start: values.reshape(x.shape[1:]) for start, values in own.items()}
        return Share(x.shape[has_device_axis:], x.dtype, [Piece(*y) for y in own.items()])

    return jax.tree.unflatten(structure, map(share, arrays, copies))


def _own(x: jax.Array, loads: list[int], has_device_axis: bool) -> dict[Start, jax.Array]:
    """This host's pieces of an array, still on its devices. All the hosts' `loads` grow."""
    holders: Mapping[Start, tuple[int, ...]]
    if has_device_axis:
        start = (0,) * (x.ndim - 1)
        holders, local = {start: tuple(range(len(loads)))}, {start: x.addressable_data(0)}
    else:
        holders = _holders(x.sharding, x.shape)
        local = {_start(shard.index): shard.data for shard in x.addressable_shards}
    own, size = {}, x.addressable_data(0).nbytes
    for start, hosts in holders.items():
        host = min(hosts, key=loads.__getitem__)
        loads[host] += size
        if host == jax.process_index():
            own[start] = local[start]
    return own


@functools.lru_cache(maxsize=256)
def _holders(sharding: Any, shape: tuple[int, ...]) -> Mapping[Start, tuple[int, ...]]:
    """The hosts that have each piece, in an order that is the same on all of them."""
    hosts = collections.defaultdict(set)
    for device, index in sharding.devices_indices_map(shape).items():
        hosts[_start(index)].add(device.process_index)
    return {start: tuple(sorted(hosts[start])) for start in sorted(hosts)}


def _start(index: tuple[slice, ...]) -> Start:
    return tuple(axis.start or 0 for axis in index)
