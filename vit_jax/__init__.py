"""The Vision Transformer and the Pyramid Vision Transformer in JAX and Flax."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from vit_jax.model import Model, create, load

__all__ = ["Model", "create", "load"]


def __getattr__(name: str) -> Any:
    """Imports JAX only when a model is wanted, so that the command line starts at once."""
    if name in __all__:
        return getattr(importlib.import_module("vit_jax.model"), name)
    if name in ("checkpoint", "models"):
        return importlib.import_module(f"vit_jax.{name}")
    raise AttributeError(f"module 'vit_jax' has no attribute {name!r}")
