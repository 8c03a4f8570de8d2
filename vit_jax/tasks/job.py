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
    """What a task's loss function returns for one training batch.

    Attributes:
      total: each example's loss, which training minimises.
      statistics: the model's updated running statistics, such as BatchNorm's.
      terms: the named parts of the loss, for the log.
    """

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
      task: the losses and the scores, for one module.
      train, test: the loaders of the training split and of the scored split.
      chance_loss: the loss of guessing. A run whose loss climbs back to it is flagged.
      probe: computes more scalars from the model's parameters, every `fewshot.every` steps.
      saves_last: is false if only the score of the last weights is wanted.
      scorer: makes the object that turns the task's scores into one evaluation's metrics.
      score_names: the names of those metrics, if they are known before training.
      scaling: converts what the head learns, such as standardised targets, to what it reports.
      calibration: says how to scale the last weights' outputs again, after training.
      best_step_rule: says how `keep_best` chooses a step.
      constants: more branches of the `params` that `losses` gets. They are not trained or saved.
      extra_results: entries to add to the results, such as the number of copies left out.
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
    best_step_rule: BestStepRule | None = None
    constants: Params = dataclasses.field(default_factory=dict, repr=False)
    extra_results: Mapping[str, int] = dataclasses.field(default_factory=dict)
