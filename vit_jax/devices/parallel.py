"""Moves arrays to and from the local devices. Under pmap each has a leading device axis."""

import collections
import logging
import math
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from vit_jax.data.pipeline.batch import Batch
from vit_jax.devices import kernel_check
from vit_jax.errors import UserError
from vit_jax.io.heartbeat import activity
from vit_jax.ops import attention, hardware
from vit_jax.ops.cpu import heap
from vit_jax.ops.devices import AXIS

_LOG = logging.getLogger(__name__)


def check_batch(batch: int, accum_steps: int, *, in_pairs: bool = False) -> None:
    """Refuses a batch that does not split evenly into micro-batches on the devices."""
    devices, micro_batches = jax.device_count(), max(accum_steps, 1)
    if batch % (parts := devices * micro_batches * (2 if in_pairs else 1)):
        how = " in pairs, as mixup and CutMix need," if in_pairs else ""
        raise UserError(
            f"A batch of {batch} can't be shared{how} among {devices} device(s) with "
            f"accum_steps={micro_batches}; make --config.batch a multiple of {parts}."
        )


def evaluation_batch(batch: int, images: int) -> int:
    """Returns a batch size for so many images, rounded up to a multiple of the devices."""
    return math.ceil(min(batch, images) / jax.device_count()) * jax.device_count()


def compile_on_devices(pmapped: Any, precision: str, title: str) -> Callable[..., Any]:
    """Wraps a step, which takes a state and a batch, to run with the hardware's compiler options.

    Each new shape of batch is compiled first, and the compiler's memory is returned before it runs.
    Fused attention is checked at each shape that it is traced for.
    """
    checking = attention.fusing_only(kernel_check.is_sound)
    programs: dict[tuple[Any, ...], Any] = {}

    def run(state: Any, batch: Any, *rest: Any) -> Any:
        hardware.expect_program()
        if jax.process_count() > 1:  # There, a pmap that is compiled ahead refuses a host's arrays.
            return pmapped(state, batch, *rest)
        shapes = tuple((name, x.shape) for name, x in batch.items())
        if shapes not in programs:
            started, options = time.perf_counter(), hardware.compiler_options(precision)
            with activity(lambda: f"Compiling the {title} step."):
                programs[shapes] = pmapped.lower(state, batch, *rest).compile(options)
            heap.release_freed_memory()
            _LOG.info("Prepared the %s step in %.1f s.", title, time.perf_counter() - started)
            hardware.expect_program()
        return programs[shapes](state, batch, *rest)

    return checking(run)


def replicate(tree: Any) -> Any:
    """Gives every device its own copy."""

    def copies(x: Any) -> jax.Array:
        one = np.asarray(x)[None]
        shape = (jax.local_device_count(), *one.shape[1:])
        # A copy, because a CPU device would otherwise share memory that a step then overwrites.
        return jax.make_array_from_callback(shape, _sharding(), lambda _: one.copy())

    return jax.tree.map(copies, tree)


def unreplicate(tree: Any) -> Any:
    """Returns the first device's copy, on the host."""
    return jax.tree.map(lambda x: np.asarray(x.addressable_data(0)).reshape(x.shape[1:]), tree)


def local_rows(x: jax.Array) -> np.ndarray:
    """Returns the rows of an array that this host's devices hold."""
    shards = sorted(x.addressable_shards, key=lambda shard: shard.index[0].start or 0)
    return np.concatenate([np.reshape(shard.data, (-1, *x.shape[1:])) for shard in shards])


def local_examples(x: jax.Array) -> np.ndarray:
    """Returns this host's part of a batch, without the axis of devices."""
    return local_rows(x).reshape(-1, *x.shape[2:])


def on_devices(batches: Iterable[Batch], prefetch: int) -> Iterator[Batch]:
    """Splits each batch among the devices, and starts the transfer of `prefetch` more."""
    sharding, devices = _sharding(), jax.local_device_count()
    queue: collections.deque[Batch] = collections.deque()
    for batch in batches:
        shares = {name: x.reshape(devices, -1, *x.shape[1:]) for name, x in batch.arrays.items()}
        queue.append(batch._replace(arrays=jax.device_put(shares, sharding)))
        if len(queue) > prefetch:
            yield queue.popleft()
    yield from queue


def _sharding() -> NamedSharding:
    return NamedSharding(Mesh(np.array(jax.local_devices()), (AXIS,)), PartitionSpec(AXIS))
