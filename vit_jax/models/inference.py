"""Runs a module outside training, compiled with the best options for the hardware."""

import functools
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
from jaxtyping import Array

from vit_jax.models import head
from vit_jax.models.backbone import precision_of
from vit_jax.models.params.tree import from_variables
from vit_jax.ops import hardware
from vit_jax.ops.cpu.chunks import map_over_chunks

_HEAD_INPUT = "the head's input"  # Stands in for a method's name, since no model has this method.


def infer(
    module: nn.Module, method: str | Callable[..., Any], variables: dict[str, Any], *inputs: Any
) -> Any:
    """Calls one of a module's methods, compiled once for each shape of its inputs."""
    # JAX refuses compiler options inside a caller's own `jit`, where even a constant is a tracer.
    leaves = jax.tree.leaves((variables, inputs, jax.device_put(0)))
    is_traced = any(isinstance(leaf, jax.core.Tracer) for leaf in leaves)
    options = {} if is_traced else hardware.compiler_options(precision_of(module))
    hardware.expect_program()  # It tunes a CPU's allocator.
    return _jitted_apply(**options)(module, method, variables, *inputs)


def embeddings(module: nn.Module, variables: dict[str, Any], images: Any) -> Array:
    """Returns the vectors that a classifier's head reads, compiled once for each shape."""
    return infer(module, _HEAD_INPUT, variables, images)


@functools.cache
def _jitted_apply(**compiler_options: str | int) -> Callable[..., Any]:
    return jax.jit(_apply, static_argnums=(0, 1), compiler_options=compiler_options or None)


def _apply(module: nn.Module, method: Any, variables: Any, *inputs: Array) -> Any:
    """Calls the method, on a few images at a time if the module asks a CPU to do so."""
    call = functools.partial(_call, module, method, variables)
    pixels = getattr(module, "cpu_chunk_pixels", None)
    if pixels and [x.ndim for x in inputs] == [4]:  # The only input is a batch of images.
        return map_over_chunks(call, inputs[0], pixels)
    return call(*inputs)


def _call(module: nn.Module, method: Any, variables: Any, *inputs: Array) -> Any:
    if method == _HEAD_INPUT:
        return head.embed(module, from_variables(variables), *inputs)
    mode: Any = {} if method == "predict" else {"train": False}  # `predict` has no mode.
    return module.apply(variables, *inputs, method=method, **mode)
