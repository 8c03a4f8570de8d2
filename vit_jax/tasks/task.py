"""All that the training loop knows of a task."""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import flax.linen as nn
import numpy as np
from jaxtyping import Array, Float

from vit_jax.checkpoints.weights import Params
from vit_jax.models.layers import STATISTICS, as_variables

# Arrays with the examples on the first axis. The boolean `mask` says which of them count.
Arrays = Mapping[str, Array]
Rows = Mapping[str, np.ndarray]  # The same, on the host.
# Each example's loss. A model that has running statistics gives their new values with it.
Losses = Float[Array, " batch"] | tuple[Float[Array, " batch"], Params]


class Task(Protocol):
    """The first two methods run on the device, on its share of a batch."""

    def losses(self, params: Params, batch: Arrays, key: Array) -> Losses:
        """Each example's training loss."""

    def scores(self, params: Params, batch: Arrays) -> dict[str, Array]:
        """What a `Scorer` needs of each example. By default, a metric is the mean of one."""

    def scalars(self, metrics: Mapping[str, float]) -> dict[str, float]:
        """An evaluation's metrics, under the names that the run's curves use."""


class Scorer(Protocol):
    """Turns a task's `scores` into metrics, on the host. One serves a single evaluation."""

    def add(self, batch: Rows, scores: Rows, rows: Sequence[int]) -> None:
        """Takes the rows that count of this host's share of a batch."""

    def totals(self) -> Any:
        """What this host has seen, in a form that JSON holds."""

    def metrics(self, totals: Sequence[Any], examples: int) -> dict[str, float]:
        """From every host's `totals`."""


def apply_in_training(
    module: nn.Module, params: Params, key: Array, *inputs: Any, method: str = "__call__"
) -> tuple[Any, Params]:
    """A module's outputs, and its running statistics after them."""
    outputs, changed = module.apply(
        as_variables(params),
        *inputs,
        train=True,
        rngs={"dropout": key},
        mutable=[STATISTICS],
        method=method,
    )
    return outputs, changed.get(STATISTICS, {})
