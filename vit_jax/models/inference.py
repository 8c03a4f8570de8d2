"""Running a module outside training, with the hardware's compiler options."""

import functools
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
from jaxtyping import Array

from vit_jax.models.backbone import precision_of
from vit_jax.ops import hardware


def infer(module: nn.Module, method: str, variables: dict[str, Any], *inputs: Any) -> Any:
    """Calls one of a module's methods, compiled once for each shape of its inputs."""
    # JAX refuses compiler options inside a caller's own `jit`, where every result is a tracer.
    leaves = jax.tree.leaves((variables, inputs, jax.device_put(0)))
    nested = any(isinstance(leaf, jax.core.Tracer) for leaf in leaves)
    options = {} if nested else hardware.compiler_options(precision_of(module))
    return _jitted(**options)(module, method, variables, *inputs)


@functools.cache
def _jitted(**compiler_options: str | int) -> Callable[..., Any]:
    def apply(module: nn.Module, method: str, variables: Any, *inputs: Array) -> Any:
        mode = {} if method == "predict" else {"train": False}
        return module.apply(variables, *inputs, method=method, **mode)  # type: ignore[arg-type]

    return jax.jit(apply, static_argnums=(0, 1), compiler_options=compiler_options or None)
