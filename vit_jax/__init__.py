"""The Vision Transformer and the Pyramid Vision Transformer in JAX and Flax."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from vit_jax.data.augment.custom import Augmentation
    from vit_jax.library import finetune, train
    from vit_jax.metrics.custom import Metric
    from vit_jax.model import Model, create, load
    from vit_jax.registry import register
    from vit_jax.tasks.base import Task
    from vit_jax.tasks.objective import Objective

__all__ = [
    "Augmentation",
    "Metric",
    "Model",
    "Objective",
    "Task",
    "create",
    "finetune",
    "load",
    "register",
    "train",
]

# The module that defines each public name.
_MODULES = {
    **dict.fromkeys(("Model", "create", "load"), "model"),
    "Augmentation": "data.augment.custom",
    "Metric": "metrics.custom",
    "Objective": "tasks.objective",
    "Task": "tasks.base",
    "register": "registry",
    **dict.fromkeys(("finetune", "train"), "library"),
}
_SUBMODULES = ("checkpoint", "errors", "models")


def __getattr__(name: str) -> Any:
    """Imports a public name on first use, so that the command line starts without JAX."""
    if name in _MODULES:
        return getattr(importlib.import_module(f"vit_jax.{_MODULES[name]}"), name)
    if name in _SUBMODULES:
        return importlib.import_module(f"vit_jax.{name}")
    raise AttributeError(f"module 'vit_jax' has no attribute {name!r}")


def __dir__() -> list[str]:
    """Lists the public names, including those that have not been imported yet."""
    return [*__all__, *_SUBMODULES]
