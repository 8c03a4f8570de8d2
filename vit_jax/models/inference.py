"""Running a module outside training, with the hardware's compiler options."""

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


def infer(module: nn.Module, method: str, variables: dict[str, Any], *inputs: Any) -> Any:
    """Calls one of a module's methods, compiled once for each shape of its inputs."""
    return _run(_apply, module, method, variables, *inputs)


def embeddings(module: nn.Module, variables: dict[str, Any], images: Any) -> Array:
    """What a classifier's head reads, compiled likewise."""
    return _run(_embed, module, "", variables, images)


def _run(function: Callable[..., Any], module: nn.Module, method: str, *arrays: Any) -> Any:
    # JAX refuses compiler options inside a caller's own `jit`, where every result is a tracer.
    leaves = jax.tree.leaves((arrays, jax.device_put(0)))
    nested = any(isinstance(leaf, jax.core.Tracer) for leaf in leaves)
    options = {} if nested else hardware.compiler_options(precision_of(module))
    hardware.expect_program()
    return _jitted(function, **options)(module, method, *arrays)


@functools.cache
def _jitted(function: Callable[..., Any], **compiler_options: str | int) -> Callable[..., Any]:
    return jax.jit(function, static_argnums=(0, 1), compiler_options=compiler_options or None)


def _apply(module: nn.Module, method: str, variables: Any, *inputs: Array) -> Any:
    mode = {} if method == "predict" else {"train": False}
    return module.apply(variables, *inputs, method=method, **mode)  # type: ignore[arg-type]


def _embed(module: nn.Module, _: str, variables: Any, images: Array) -> Array:
    return head.embed(module, from_variables(variables), images)
