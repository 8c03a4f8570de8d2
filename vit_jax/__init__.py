"""The Vision Transformer and the Pyramid Vision Transformer in JAX and Flax."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from vit_jax.library import train
    from vit_jax.model import Model, create, load
    from vit_jax.registry import register
    from vit_jax.tasks.base import Task
    from vit_jax.tasks.objective import Objective

__all__ = ["Model", "Objective", "Task", "create", "load", "register", "train"]

_HOMES = {
    **dict.fromkeys(("Model", "create", "load"), "model"),
    "register": "registry",
    "train": "library",
    "Task": "tasks.base",
    "Objective": "tasks.objective",
}


def __getattr__(name: str) -> Any:
    """Imports JAX only when a model is wanted, so that the command line starts at once."""
    if name in _HOMES:
        return getattr(importlib.import_module(f"vit_jax.{_HOMES[name]}"), name)
    if name in ("checkpoint", "errors", "models"):
        return importlib.import_module(f"vit_jax.{name}")
    raise AttributeError(f"module 'vit_jax' has no attribute {name!r}")
