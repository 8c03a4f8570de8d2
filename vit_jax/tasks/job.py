"""All that the training loop knows of a task: a `Job`, and the functions that it compiles."""

import dataclasses
import types
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Protocol, Self

import jax.numpy as jnp
from jaxtyping import Array, Float

from vit_jax.data.pipeline.loader import Feed
from vit_jax.errors import UserError
from vit_jax.metrics.scorer import MeanScorer, Scorer
from vit_jax.models.head import Scaling
from vit_jax.models.params.tree import Params

# Arrays with the examples on the first axis. The boolean `mask` says which of them count.
Arrays = Mapping[str, Array]


class NamedLosses(NamedTuple):
    """Each example's training loss, the model's new running statistics, and the loss's terms."""

    total: Float[Array, " batch"]
    statistics: Params
    terms: Arrays = types.MappingProxyType({})

    @classmethod
    def of(cls, terms: Mapping[str, Any], statistics: Params, examples: int) -> Self:
        """Sums named terms, each of which has a value for each example or one for them all."""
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
        return cls(jnp.stack([*each.values()]).sum(axis=0), statistics, each)


# Each example's loss. A model that has running statistics gives their new values with it.
Losses = Float[Array, " batch"] | tuple[Float[Array, " batch"], Params] | NamedLosses


class BoundTask(Protocol):
    """A task for one module. The first two methods run on a device, on its share of a batch.

    Its attributes `module` and `preprocessing` tell the optimizer what each parameter is.
    """

    def losses(self, params: Params, batch: Arrays, key: Array) -> Losses:
        """Returns each example's training loss."""

    def scores(self, params: Params, batch: Arrays) -> dict[str, Array]:
        """Returns what a `Scorer` needs of each example. The default one takes their means."""

    def scalars(self, metrics: Mapping[str, float]) -> dict[str, float]:
        """Returns an evaluation's metrics under the names that the run's curves use."""


class Calibration(NamedTuple):
    """How a run calibrates: `scorer` collects the outputs on `feed`, and `fit` scales them."""

    feed: Feed
    scorer: Callable[[], Scorer]
    fit: Callable[[Any], Scaling]


class BestStepRule(NamedTuple):
    """How `keep_best` chooses a step. The run ends after `patience` scores that are no better."""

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
    scorer: Callable[[], Scorer] = MeanScorer
    score_names: tuple[str, ...] = ()
    scaling: Scaling | None = None
    calibration: Calibration | None = None
    choice: BestStepRule | None = None
    constants: Params = dataclasses.field(default_factory=dict, repr=False)
    notes: Mapping[str, int] = dataclasses.field(default_factory=dict)
