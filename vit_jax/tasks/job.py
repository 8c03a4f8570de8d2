"""All that the training loop knows of a task: a `Job`, and the functions that it compiles."""

import collections
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol, Self

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from vit_jax.data.pipeline.loader import Feed
from vit_jax.errors import UserError
from vit_jax.models.head import Scaling
from vit_jax.models.params.tree import Params

# Arrays with the examples on the first axis. The boolean `mask` says which of them count.
Arrays = Mapping[str, Array]
Rows = Mapping[str, np.ndarray]  # The same, on the host.
# Each example's loss. A model that has running statistics gives their new values with it.
Losses = Float[Array, " batch"] | tuple[Float[Array, " batch"], Params]


class _Pair(NamedTuple):
    total: Float[Array, " batch"]
    statistics: Params


class NamedLosses(_Pair):
    """`Losses` that also keep the `terms` of their sum, for the log."""

    terms: Arrays

    @classmethod
    def of(cls, terms: Mapping[str, Any], statistics: Params, examples: int) -> Self:
        """Each term is a value for each example, or one for them all."""
        if not isinstance(terms, Mapping) or not terms:
            raise UserError("A task's losses must be a dict, with a name for each term.")
        for name, x in terms.items():
            if jnp.shape(x) not in ((), (examples,)):
                raise UserError(
                    f"The loss {name!r} must have a value for each of {examples} examples, or one "
                    f"for all, and has the shape {jnp.shape(x)}."
                )
        each = {
            name: jnp.broadcast_to(x, examples).astype(jnp.float32) for name, x in terms.items()
        }
        losses = cls(jnp.stack([*each.values()]).sum(axis=0), statistics)
        losses.terms = each
        return losses


class BoundTask(Protocol):
    """A task for one module. The first two methods run on a device, on its share of a batch.

    Its attributes `module` and `preprocessing` tell the optimizer what each parameter is.
    """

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


class Means:
    """The default `Scorer`: each metric is the mean of the examples' values."""

    def __init__(self) -> None:
        self._sums: dict[str, float] = collections.defaultdict(float)

    def add(self, batch: Rows, scores: Rows, rows: Sequence[int]) -> None:
        """Adds some examples."""
        for name, values in scores.items():
            self._sums[name] += float(values[rows].sum(dtype=np.float64))

    def totals(self) -> dict[str, float]:
        """The sums."""
        return self._sums

    def metrics(self, totals: Sequence[Any], examples: int) -> dict[str, float]:
        """The means."""
        return {name: sum(host[name] for host in totals) / examples for name in self._sums}


class Calibration(NamedTuple):
    """Once a `scorer` has been given the `feed`'s outputs, `fit` says from it how to scale them."""

    feed: Feed
    scorer: Callable[[], Scorer]
    fit: Callable[[Any], Scaling]


class Choice(NamedTuple):
    """How the best step is chosen, and after how many scores that are no better the run ends."""

    metric: str
    feed: Feed
    scorer: Callable[[], Scorer]
    patience: int | None


@dataclasses.dataclass(frozen=True)
class Job:
    """What to train on, and for how long.

    Attributes:
      chance_loss: a fall back to this loss is flagged.
      probe: more scalars, from the model's parameters on the devices, every `fewshot.every` steps.
      saves_last: false if only the score of the last weights is wanted.
      scorer: makes what turns the task's scores into one evaluation's metrics.
      score_names: those metrics', if they are known beforehand.
      scaling: from what the head learns to give to what is scored and handed over.
      calibration: then scales the last weights' outputs again.
      constants: more branches of the `params` that `losses` gets. They are not trained or saved.
      notes: what the results say of the splits, such as that the score is on training images.
    """

    task: BoundTask
    train: Feed
    test: Feed
    total_steps: int
    chance_loss: float | None = None
    probe: Callable[[Params], dict[str, float]] | None = None
    saves_last: bool = True
    scorer: Callable[[], Scorer] = Means
    score_names: tuple[str, ...] = ()
    scaling: Scaling | None = None
    calibration: Calibration | None = None
    choice: Choice | None = None
    constants: Params = dataclasses.field(default_factory=dict, repr=False)
    notes: Mapping[str, int] = dataclasses.field(default_factory=dict)
