"""Compiles a step for NVIDIA GPUs that this machine doesn't have (`--dry_run --target`).

The run is set up on as many CPU devices as the target has GPUs, with the operations that a GPU
would get. XLA's real GPU compiler then compiles the step, given only a description of the GPU.
"""

import contextlib
import dataclasses
import importlib.util
import mmap
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.experimental import topologies
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from vit_jax.errors import UserError
from vit_jax.ops import hardware
from vit_jax.ops.attention import fused_attention
from vit_jax.ops.devices import AXIS

_USABLE_SHARE = 0.75  # JAX takes this much of a GPU's memory, unless it is told otherwise.
_MOST_GPUS = 64  # Each is stood in for by a CPU device, which has threads of its own.


class Gpu(NamedTuple):
    """A kind of GPU. `flops` is NVIDIA's figure for dense bfloat16 operations a second."""

    name_in_xla: str
    flops: float


GPUS = {
    "a100": Gpu("NVIDIA A100-SXM4-80GB", 312e12),
    "a100-40gb": Gpu("NVIDIA A100-SXM4-40GB", 312e12),
    "h100": Gpu("NVIDIA H100 80GB HBM3", 989e12),
    "h200": Gpu("NVIDIA H200 141GB HBM3e", 989e12),
    "b200": Gpu("NVIDIA B200", 2250e12),
}


@dataclasses.dataclass(frozen=True)
class Target:
    """Some GPUs of one kind. `description` is XLA's own text about that kind."""

    gpu: Gpu
    count: int
    description: str

    @classmethod
    def named(cls, text: str) -> "Target":
        """Returns the target for a name such as `h100:8`, or `h100` for a single GPU."""
        name, _, count = text.lower().partition(":")
        if name not in GPUS or not re.fullmatch(r"([1-9][0-9]{0,5})?", count):
            raise UserError(
                f"--target is a GPU and a count, such as h100:8, and not {text!r}. The GPUs are "
                f"{', '.join(GPUS)}."
            )
        if int(count or 1) > _MOST_GPUS:
            raise UserError(
                f"--target takes at most {_MOST_GPUS} GPUs. For more, divide both the count and "
                "--config.batch by the same number, which leaves each GPU the same images."
            )
        return cls(GPUS[name], int(count or 1), _read_description(GPUS[name]))

    @property
    def usable_bytes(self) -> int:
        """The memory that JAX would take of one GPU."""
        share = os.getenv("XLA_PYTHON_CLIENT_MEM_FRACTION") or _USABLE_SHARE
        return int(float(share) * self._number("device_memory_size"))

    @property
    def bandwidth(self) -> int:
        """The bytes that one GPU's memory moves in a second."""
        return self._number("memory_bandwidth")

    @contextlib.contextmanager
    def standing_in(self) -> Iterator[None]:
        """Makes CPU devices stand in for the GPUs. JAX must not have started a backend yet."""
        jax.config.update("jax_platforms", "cpu")
        jax.config.update("jax_num_cpu_devices", self.count)
        jax.config.update("jax_enable_compilation_cache", False)
        # cuDNN's attention can't be compiled without the driver.
        with hardware.as_on_gpu(self.gpu.name_in_xla), fused_attention(False):
            yield

    def compile(self, update: Any, arguments: Any) -> jax.stages.Compiled:
        """Compiles a training step, which was made for the CPU devices, for the GPUs."""
        gpus = topologies.get_topology_desc(
            "target", "cuda", target_config=self.description, topology=f"1x1x{self.count}"
        ).devices

        def on_gpus(x: Any) -> jax.ShapeDtypeStruct:
            # An array with no sharding is one of pmap's, whose first axis is that of the devices.
            shape, names, spec = (self.count,), (AXIS,), PartitionSpec(AXIS)
            if isinstance(x.sharding, NamedSharding):
                shape, names = x.sharding.mesh.devices.shape, x.sharding.mesh.axis_names
                spec = x.sharding.spec
            mesh = Mesh(np.reshape(gpus, shape), names)
            return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=NamedSharding(mesh, spec))

        # An exported program names no devices, so it can be called on others.
        flat, tree = jax.tree.flatten(arguments)
        exported = jax.export.export(
            jax.jit(lambda *flat: jax.tree.leaves(update(*jax.tree.unflatten(tree, flat)))),
            platforms=["cuda"],
            disabled_checks=[jax.export.DisabledSafetyCheck.custom_call("LayoutConstraint")],
        )(*flat)
        state = range(len(jax.tree.leaves(arguments[0])))
        step = jax.jit(exported.call, donate_argnums=tuple(state))
        # Tuning would time kernels on a real GPU.
        options: dict[str, Any] = {"xla_gpu_autotune_level": 0}
        return step.lower(*map(on_gpus, flat)).compile(options)

    def _number(self, field: str) -> int:
        return int(re.findall(rf"{field}: (\d+)", self.description)[0])


def _read_description(gpu: Gpu) -> str:
    """Finds a GPU's description among the strings in the library of JAX's CUDA plugin."""
    plugins = importlib.util.find_spec("jax_plugins")
    folders = (plugins and plugins.submodule_search_locations) or ()
    libraries = [x for folder in folders for x in Path(folder).glob("xla_cuda*/*plugin.so")]
    if not libraries:
        raise UserError(
            "--target needs JAX's CUDA plugin, though no GPU; on Linux, pip install 'jax[cuda13]'."
        )
    name = f'device_description_str: "{gpu.name_in_xla}"'.encode()
    with libraries[0].open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as code:
        found = [x for x in re.findall(rb"gpu_device_info \{[^\0]*", code) if name in x]
    if not found:
        raise UserError(
            f"The CUDA plugin of JAX {jax.__version__} doesn't describe the {gpu.name_in_xla}. "
            "--target is known to work with JAX 0.12.1."
        )
    return found[0].decode()
