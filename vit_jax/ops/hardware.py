"""Finds out what the devices can do, and makes the choices that depend on it."""

import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar, cast

import jax
import jax.numpy as jnp

from vit_jax.errors import UserError
from vit_jax.ops.cpu import heap, huge_pages

Arrays = TypeVar("Arrays")
Function = TypeVar("Function", bound=Callable[..., Any])

_CPU_BFLOAT16_FLAGS = {"avx512_bf16", "amx_bf16"}
_CPU_CHUNK_VALUES = 2_000_000
_STAND_INS = contextvars.ContextVar[dict[str, Any] | None]("stand_ins", default=None)
_ABSENT_GPU = contextvars.ContextVar[str | None]("absent_gpu", default=None)


def platform() -> str:
    """Returns "cpu", "gpu" or "tpu", or "any" while a portable graph is being traced."""
    if _STAND_INS.get() is not None:
        return "any"
    return "gpu" if _ABSENT_GPU.get() else jax.default_backend()


def device_kind() -> str:
    """Returns the name of the devices that programs are traced for, such as "cpu"."""
    return _ABSENT_GPU.get() or jax.devices()[0].device_kind


@contextlib.contextmanager
def as_on_gpu(kind: str) -> Iterator[None]:
    """Makes the code traced inside choose the operations for a recent NVIDIA GPU of this name."""
    token = _ABSENT_GPU.set(kind)
    try:
        yield
    finally:
        _ABSENT_GPU.reset(token)


@contextlib.contextmanager
def portable(stand_ins: Sequence[Callable[..., Any]] = ()) -> Iterator[None]:
    """Makes the code traced inside use plain operations, and none of this machine's fast paths.

    Each of `stand_ins` replaces the `replaceable` function of the same name. ONNX export uses this.
    """
    token = _STAND_INS.set({function.__name__: function for function in stand_ins})
    try:
        yield
    finally:
        _STAND_INS.reset(token)


def replaceable(function: Function) -> Function:
    """Marks a function for which an exporter may supply its own version."""

    @functools.wraps(function)
    def dispatch(*args: Any, **kwargs: Any) -> Any:
        return (_STAND_INS.get() or {}).get(function.__name__, function)(*args, **kwargs)

    return cast(Function, dispatch)


def is_ampere_or_newer() -> bool:
    """Returns whether the device is an NVIDIA GPU with bfloat16 cores and cuDNN attention."""
    if platform() != "gpu":
        return False
    if _ABSENT_GPU.get():
        return True
    # AMD's GPUs give a name such as "gfx90a" here.
    major = str(jax.local_devices()[0].compute_capability).partition(".")[0]
    return major.isdigit() and int(major) >= 8


@functools.cache
def _cpu_flags() -> frozenset[str]:
    cpuinfo = Path("/proc/cpuinfo")
    return frozenset(cpuinfo.read_text().split() if cpuinfo.exists() else ())


def has_bfloat16() -> bool:
    """Returns whether the device multiplies bfloat16 natively. Emulation is slower than float32."""
    if platform() == "cpu":
        return bool(_cpu_flags() & _CPU_BFLOAT16_FLAGS)
    return platform() == "tpu" or is_ampere_or_newer()


def resolve_precision(precision: str) -> str:
    """Returns the type of matmul operands, "float32" or "bfloat16", for a `precision` setting."""
    if precision == "auto":
        return "bfloat16" if has_bfloat16() else "float32"
    if precision not in ("float32", "bfloat16"):
        raise UserError(f"precision must be auto, float32 or bfloat16, not {precision!r}.")
    return precision


def compiler_options(precision: str) -> dict[str, str | int]:
    """Returns XLA's options for a whole program that computes in `precision`.

    XLA leaves half of an AVX-512 register unused unless it is asked. On AVX2, its older float32
    matmul beats its YNNPACK one at ViT-B's sizes; that option is experimental, so it is set only
    for the release of JAX that it was measured on. Older releases drop barriers before they
    schedule, so they recompute every `remat` block at once and save no memory.
    """
    options: dict[str, str | int] = {}
    if platform() != "cpu":
        return options
    flags, release = _cpu_flags(), jax.__version_info__[:2]
    if "avx512f" in flags:
        options["xla_cpu_prefer_vector_width"] = 512
    elif "avx2" in flags and precision != "bfloat16" and release == (0, 12):
        options["xla_cpu_experimental_ynn_fusion_type"] = "LIBRARY_FUSION_TYPE_REDUCE"
    if release < (0, 12):
        options["xla_disable_hlo_passes"] = "cse_barrier_expander"
    return options


def expect_program() -> None:
    """Tunes a CPU's allocator for large temporaries. Call it just before each compiled step.

    It does nothing on an accelerator, or if the environment already configures glibc's allocator.
    """
    if platform() == "cpu" and not heap.is_tuned_by_user():
        heap.reuse_buffers()
        huge_pages.watch()


def materialise(x: Arrays) -> Arrays:
    """Returns `x`, and stops XLA on a CPU from recomputing it in each operation that reads it."""
    return jax.lax.optimization_barrier(x) if platform() == "cpu" else x


def zeros_after(x: jax.Array, shape: Sequence[int]) -> jax.Array:
    """Returns zeros that take no memory until `x` is computed. XLA allocates plain zeros first."""
    zero, _ = materialise(jax.lax.stop_gradient((jnp.zeros_like(x, shape=()), x)))
    return jnp.broadcast_to(zero, shape)


def stored(x: jax.Array, precision: str) -> jax.Array:
    """Rounds `x` to `precision`, and makes XLA on a CPU compute it once and keep it in memory."""
    return materialise(x.astype(precision))


@replaceable
def map_examples(function: Callable[..., Arrays], *batches: Any) -> Arrays:
    """Maps a function over batches: by `vmap`, or on a CPU by a loop, which can skip branches."""
    if platform() == "cpu":
        return jax.lax.map(lambda example: function(*example), batches)
    return jax.vmap(function)(*batches)


def loop_width() -> int:
    """Returns how many items one pass of a loop should take. An accelerator needs more."""
    return 32 if platform() == "cpu" else 256


def chunk_count(batch: int, values_per_image: int) -> int:
    """Returns how many equal chunks of a batch keep a wide layer's values in a CPU's cache."""
    if platform() != "cpu":
        return 1
    needed = batch * values_per_image / _CPU_CHUNK_VALUES
    return next((n for n in range(1, batch) if batch % n == 0 and n >= needed), max(batch, 1))
