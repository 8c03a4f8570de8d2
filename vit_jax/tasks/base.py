"""The interface of a task, which supplies a run's data, starting weights, losses and scores."""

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
    """What a task may need to know about its run. A dry run may have no `folder`."""

    total_steps: int
    folder: Path | None
    features: FeatureCache
    is_dry: bool = False


class Evaluation(NamedTuple):
    """What `vit-jax eval` needs to score some weights. It calls `write` for the details' files."""

    task: BoundTask
    feed: Feed
    batch: int
    scorer: Scorer
    write: Callable[[], None] = lambda: None


class Task(abc.ABC):
    """What a model is trained for. A run's set-up calls the methods from `data` to `job`, in turn.

    For another loss on labelled images, subclass `Objective`, which is much shorter.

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
        """Returns the data to train on, once any validation split has been set aside."""
        return data

    def can_calibrate(self) -> bool:
        """Returns whether `calibrate` applies, so that it is worth setting images aside."""
        return False

    def definitions(self, settings: Settings) -> dict[str, str]:
        """Returns what names in the settings stand for. A run can't resume if that changes."""
        return {}

    def compared(self, data: Data) -> tuple[str, ...]:
        """Returns the names of the metrics that a sweep reports. It chooses by the first."""
        return ("top1", "loss")

    def outputs(self, classes: tuple[str, ...]) -> tuple[str, ...]:
        """Returns the names of the model's outputs, for data with these classes."""
        return classes

    def has_classes(self, weights: Weights, data: Data) -> bool:
        """Returns whether a resumed run's weights have outputs for this data's classes."""
        return weights.labels == tuple(self.outputs(data.classes))

    @abc.abstractmethod
    def first_weights(self, settings: Settings, data: Data, read: ReadWeights) -> Weights:
        """Returns the weights that a new run starts from. `read` loads or initialises them."""

    def fitted_weights(
        self, settings: Settings, data: Data, weights: Weights, context: Context
    ) -> Weights:
        """Returns the starting weights after any fitting to the data. A dry run skips this."""
        return weights

    @abc.abstractmethod
    def job(self, settings: Settings, data: Data, weights: Weights, context: Context) -> Job:
        """Returns the batches, the losses and the scorer that the training loop runs."""

    def scoring(
        self, settings: Settings, data: Data, split: Any, weights: Weights, context: Context
    ) -> tuple[Feed, Callable[[], Scorer]]:
        """Returns another split's batches, and what makes a scorer that writes no files."""
        other = data.replace(test=split, validation=None)
        job = self.job(settings, other, weights, dataclasses.replace(context, folder=None))
        return job.test, job.scorer

    def weights_to_score(self, source: str) -> Weights:
        """Reads the weights that `evaluation` is given."""
        weights = read_weights(source, {})
        if not weights.text:  # Otherwise it gets a head once the classes are known.
            weights.require_trained_head()
        return weights

    def open_for(self, weights: Weights, address: Address) -> Any:
        """Opens the data set on which some weights are to be scored."""
        return open_source(address, self.target)

    @abc.abstractmethod
    def evaluation(
        self, weights: Weights, dataset: Any, split: str, out: Path | None
    ) -> Evaluation:
        """Returns what `vit-jax eval` runs on a split. `out` is a folder for the details."""
