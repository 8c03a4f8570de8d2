"""The task seam: an objective says what its data, first weights, batches, losses and scores are."""

import abc
import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

from vit_jax.config.settings import Settings
from vit_jax.data.datasets import open_source
from vit_jax.data.pipeline.loader import Feed
from vit_jax.data.source import Address
from vit_jax.metrics.scorer import Scorer
from vit_jax.tasks.classification.features import FeatureCache
from vit_jax.tasks.job import BoundTask, Job
from vit_jax.tasks.start import Data, ReadWeights
from vit_jax.weights.sources import read_weights
from vit_jax.weights.weights import Weights


@dataclasses.dataclass(frozen=True)
class Context:
    """What a job may need of its run. A dry run may have no `folder`."""

    total_steps: int
    folder: Path | None
    features: FeatureCache
    is_dry: bool = False


class Evaluation(NamedTuple):
    """How some weights are scored apart from any run. `write` then leaves any details."""

    task: BoundTask
    feed: Feed
    batch: int
    scorer: Scorer
    write: Callable[[], None] = lambda: None


class Task(abc.ABC):
    """`training.run.make_job` calls the methods from `data` to `job`, in turn.

    Attributes:
      config_keys: the keys that it reads, among those that only some tasks read. One that ends in
        a dot stands for a section. Setting any other such key is an error, unless this is None.
      target: what its data has for each image, and its model predicts: `classes`, `pixels` or
        `objects`.
    """

    config_keys: ClassVar[frozenset[str] | None] = None
    target: ClassVar[str] = "classes"

    @abc.abstractmethod
    def data(self, settings: Settings, given: Any = None) -> Data:
        """Opens the data set that the settings name, or the `given` one, and chooses its splits."""

    def training_data(self, settings: Settings, data: Data) -> Data:
        """The last word on what is trained on, once any validation split is set aside."""
        return data

    def can_calibrate(self) -> bool:
        """Whether `calibrate` applies to this task, so that it is worth setting images aside."""
        return False

    def definitions(self, settings: Settings) -> dict[str, str]:
        """What some names in the settings stand for. A run can't go on once that has changed."""
        return {}

    def compared(self, data: Data) -> tuple[str, ...]:
        """The scores that a sweep reports. It chooses by the first."""
        return ("top1", "loss")

    def outputs(self, classes: tuple[str, ...]) -> tuple[str, ...]:
        """The names of the model's outputs, for data with these classes."""
        return classes

    def has_classes(self, weights: Weights, data: Data) -> bool:
        """Whether a run's weights can go on with this data."""
        return weights.labels == tuple(self.outputs(data.classes))

    @abc.abstractmethod
    def first_weights(self, settings: Settings, data: Data, read: ReadWeights) -> Weights:
        """What a new run starts from. A resumed one does not ask."""

    def fitted_weights(
        self, settings: Settings, data: Data, weights: Weights, context: Context
    ) -> Weights:
        """The first weights, after any fitting that must run them. A dry run does not ask."""
        return weights

    @abc.abstractmethod
    def job(self, settings: Settings, data: Data, weights: Weights, context: Context) -> Job:
        """The batches, the losses and the scorer."""

    def scoring(
        self, settings: Settings, data: Data, split: Any, weights: Weights, context: Context
    ) -> tuple[Feed, Callable[[], Scorer]]:
        """How a run scores another split than `data.test`. It leaves no files."""
        other = data.replace(test=split, validation=None)
        job = self.job(settings, other, weights, dataclasses.replace(context, folder=None))
        return job.test, job.scorer

    def weights_to_score(self, source: str) -> Weights:
        """Those that `evaluation` takes."""
        weights = read_weights(source, {})
        weights.require_trained_head()
        return weights

    def open_for(self, weights: Weights, address: Address) -> Any:
        """The data set to score some weights on."""
        return open_source(address, self.target)

    @abc.abstractmethod
    def evaluation(
        self, weights: Weights, dataset: Any, split: str, out: Path | None
    ) -> Evaluation:
        """What `vit-jax eval` runs. `out` is a folder for the details."""
