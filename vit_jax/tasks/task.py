"""All that the training loop knows of a task."""

from collections.abc import Mapping
from typing import Protocol

from jaxtyping import Array, Float

from vit_jax.checkpoints.weights import Params

# Arrays with the examples on the first axis. The boolean `mask` says which of them count.
Arrays = Mapping[str, Array]


class Task(Protocol):
    """The first two methods run on the device, on its share of a batch."""

    def losses(self, params: Params, batch: Arrays, key: Array) -> Float[Array, " batch"]:
        """Each example's training loss."""

    def scores(self, params: Params, batch: Arrays) -> dict[str, Float[Array, " batch"]]:
        """Each example's part in each metric. A metric is their mean, and `loss` is among them."""

    def scalars(self, metrics: Mapping[str, float]) -> dict[str, float]:
        """An evaluation's metrics, under the names that the run's curves use."""
