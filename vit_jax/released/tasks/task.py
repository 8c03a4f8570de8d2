"""Now `vit_jax.tasks.bound` and `vit_jax.tasks.forward`."""

from typing import Any

import flax.linen as nn
from jaxtyping import Array

from vit_jax.models.params import Params
from vit_jax.tasks.bound import Arrays, Losses, Rows, Scorer
from vit_jax.tasks.bound import BoundTask as Task
from vit_jax.tasks.forward import Forward

__all__ = ["Arrays", "Losses", "Rows", "Scorer", "Task", "apply_in_training"]


def apply_in_training(
    module: nn.Module, params: Params, key: Array, *inputs: Any, method: str = "__call__"
) -> tuple[Any, Params]:
    """A module's outputs, and its running statistics after them."""
    model = Forward(module, params, key)
    return model(*inputs, method=method), model.statistics
