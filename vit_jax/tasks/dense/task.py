"""What segmentation and detection share. Their losses are the modules' own."""

import abc
import contextlib
import dataclasses
import functools
import logging
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, ClassVar

import jax
from jaxtyping import Array

from vit_jax import models
from vit_jax.config.preprocessing import Preprocessing
from vit_jax.config.settings import Settings
from vit_jax.data.augment.on_device import on_canvas
from vit_jax.data.datasets import open_source
from vit_jax.data.dense.examples import Examples
from vit_jax.data.dense.hold_out import WithHoldOut
from vit_jax.data.dense.loader import DenseLoader
from vit_jax.data.dense.source import Scenes, evaluation_split
from vit_jax.data.pipeline.loader import Feed
from vit_jax.data.source import Address, checked_splits
from vit_jax.metrics.scorer import Scorer
from vit_jax.models.backbone import backbone_of, predicts
from vit_jax.models.dense import Targets
from vit_jax.models.params.tree import Params, as_variables
from vit_jax.tasks.base import Context, Evaluation, Task
from vit_jax.tasks.dense import frozen
from vit_jax.tasks.forward import Forward
from vit_jax.tasks.job import Arrays, Job, Losses
from vit_jax.tasks.start import Data, Origin, ReadWeights, variant_of
from vit_jax.weights.class_rows import with_matching_rows
from vit_jax.weights.dense_start import dense_backbone_digest, with_dense_head, with_limits
from vit_jax.weights.weights import Weights, initialise_weights

_LOG = logging.getLogger(__name__)

_CURVES = ("miou", "pixel_accuracy", "box_ap", "box_ap50", "mask_ap", "mask_ap50")


@dataclasses.dataclass(frozen=True)
class DensePrediction:
    """A dense model's bound task. Each `image` lies on a canvas, and `size` is its size there.

    A backbone that `is_frozen` runs as in evaluation, or not at all if the batch has its maps.
    """

    module: models.DenseModel
    preprocessing: Preprocessing
    is_frozen: bool = False

    def losses(self, params: Params, batch: Arrays, key: Array) -> Losses:
        """Returns each image's training loss, as the module defines it."""
        objects = {name: batch[name] for name in ("boxes", "masks") if name in batch}
        targets = Targets(batch["size"], batch["mask"], batch["labels"], **objects)
        images = on_canvas(batch["image"], batch["size"], self.preprocessing)
        model = Forward(self.module, params, key)
        with self._backbone_for(batch):
            return model.with_sown(model(images, targets, method="losses"), len(images))

    def scores(self, params: Params, batch: Arrays) -> dict[str, Array]:
        """Returns the predictions on the canvas, for a `Scorer` to compare with annotations."""
        images = on_canvas(batch["image"], batch["size"], self.preprocessing)
        with self._backbone_for(batch):
            return self.module.apply(as_variables(params), images, batch["size"], method="predict")  # type: ignore[return-value]

    def scalars(self, metrics: Mapping[str, float]) -> dict[str, float]:
        """Returns the main metrics, for the run's curves."""
        return {name: metrics[name] for name in _CURVES if name in metrics}

    def _backbone_for(self, batch: Arrays) -> contextlib.AbstractContextManager[None]:
        return frozen.frozen_backbone(batch) if self.is_frozen else contextlib.nullcontext()


class DenseTask(Task):
    """A head on a backbone, trained on images that lie on a canvas.

    Attributes:
      freezes_statistics: those of a published backbone, as in mmdetection and unlike in
        mmsegmentation.
    """

    config_keys: ClassVar[frozenset[str]] = frozenset(
        {
            "head.",
            "reset_head",
            "pp.max_aspect",
            "pp.min_scale",
            "pp.max_scale",
            "pp.jitter",
            "cache_mb",
        }
    )
    freezes_statistics: ClassVar[bool] = False

    @abc.abstractmethod
    def examples(self, settings: Settings, split: Scenes, weights: Weights) -> Examples:
        """Returns what turns an annotated image into a training example."""

    @abc.abstractmethod
    def scorer(self, split: Scenes, weights: Weights, folder: Path | None) -> Callable[[], Scorer]:
        """Returns what makes each evaluation's scorer. `folder` gets any results files."""

    def score_names(self, weights: Weights) -> tuple[str, ...]:
        """Returns the names of the scorer's metrics, if they are known beforehand."""
        return ()

    def fields(self, split: Scenes) -> dict[str, Any]:
        """Returns the head's fields that the data decides, besides `num_classes`."""
        return {}

    def data(self, settings: Settings, given: Any = None) -> Data:
        """Opens a data set in any layout that has this task's kind of target."""
        folders = settings.tfds_data_dir, settings.tfds_manual_dir, settings.image_folder
        head, pp = settings.head, settings.pp
        address = Address(settings.dataset or "", *folders, head.num_classes, head.ignore_label)
        address = address._replace(class_table=settings.class_table)
        address = address._replace(wants_masks=models.predicts_masks(head.name))
        dataset = open_source(address, self.target, given)
        if not (pp.test or evaluation_split(dataset)) and pp.train == "train":
            _LOG.info("The data has no evaluation split, so a tenth of it is `test`.")
            dataset = WithHoldOut.of(dataset)
        train, test = checked_splits(dataset, pp.train, pp.test)
        return Data.of(dataset, train.classes, train, test)

    def first_weights(self, settings: Settings, data: Data, read: ReadWeights) -> Weights:
        """Returns a dense model that is fresh, or built on a classifier or another dense model."""
        head, origin = settings.head.name or "", Origin.of(settings, len(data.classes))
        fields = settings.head.overrides() | self.fields(data.train)
        fields["num_classes"] = len(data.classes)
        if origin.seed is None:
            _LOG.info("Starting from %s.", origin.name)
            weights = published = read(origin)
            can_freeze = "frozen_statistics" in models.fields_of(backbone_of(weights.module))
            if can_freeze and settings.model.frozen_statistics is None:
                fields["frozen_statistics"] = self.freezes_statistics
            keep = weights.labels == data.classes and not settings.reset_head
            weights = with_dense_head(weights, head, fields, seed=settings.seed, keep_classes=keep)
            if not (keep or settings.reset_head):
                weights = with_matching_rows(weights, published, data.classes)
        else:
            _LOG.info("Starting %s on %s from scratch.", head, origin.name)
            module = models.with_head(variant_of(settings), head)
            weights = initialise_weights(module, settings.seed, fields)
        weights = with_limits(weights, settings.pp.crop, settings.pp.max_aspect)
        return dataclasses.replace(weights, labels=data.classes)

    def job(self, settings: Settings, data: Data, weights: Weights, context: Context) -> Job:
        """Returns the job. A detector writes its results into the workdir at each evaluation."""
        examples, steps = self.examples(settings, data.train, weights), context.total_steps
        feed = loader_for(data.train, weights, settings.workers, examples, settings.loader)
        lasts_an_epoch = steps * settings.batch >= data.train.size
        if lasts_an_epoch and (unseen := feed.never_reached(settings.pp, steps)):
            _LOG.warning(
                "Each batch has images of one shape, and the run ends before it reaches %d "
                "image(s) with a rare shape. A lower pp.max_aspect pads them to a common one.",
                unseen,
            )
        task = DensePrediction(weights.module, weights.preprocessing, settings.method == "linear")
        train = _with_cached_maps(feed, settings, weights, context)
        test = _evaluation_feed(data.test, settings, weights, context)
        scorer, names = self.scorer(data.test, weights, context.folder), self.score_names(weights)
        return Job(task, train, test, steps, scorer=scorer, score_names=names)

    def scoring(
        self, settings: Settings, data: Data, split: Scenes, weights: Weights, context: Context
    ) -> tuple[Feed, Callable[[], Scorer]]:
        """Returns a split's whole images, and what makes a scorer that writes no files."""
        return _evaluation_feed(split, settings, weights, context), self.scorer(
            split, weights, None
        )

    def open_for(self, weights: Weights, address: Address) -> Any:
        """Opens the data set. For a model of masks, PNG maps are taken to number objects."""
        wants_masks = getattr(weights.module, "predicts_masks", False)
        return super().open_for(weights, address._replace(wants_masks=wants_masks))

    def evaluation(
        self, weights: Weights, dataset: Any, split: str, out: Path | None
    ) -> Evaluation:
        """Returns an evaluation that gives each device one image at a time."""
        scenes = dataset.split(split)
        scenes.check()
        task, scorer = (
            DensePrediction(weights.module, weights.preprocessing),
            self.scorer(scenes, weights, out),
        )
        return Evaluation(task, loader_for(scenes, weights), jax.device_count(), scorer())


def _evaluation_feed(split: Scenes, settings: Settings, weights: Weights, context: Context) -> Any:
    """Returns the batches on which a run scores a split."""
    loader = loader_for(split, weights, settings.workers, loader=settings.loader)
    return _with_cached_maps(loader, settings, weights, context)


def _with_cached_maps(
    loader: DenseLoader, settings: Settings, weights: Weights, context: Context
) -> Any:
    """Returns a feed with the maps of a frozen backbone if they can be reused, or else `loader`."""
    if settings.method != "linear" or not settings.pp.has_few_views:
        return loader
    key = (models.with_fields(weights.module, num_classes=1), weights.preprocessing)
    key += (dense_backbone_digest(weights.params), settings.cache_mb)  # type: ignore[assignment]
    make = functools.partial(frozen.BackboneMaps, weights, settings.cache_mb)
    return frozen.MapFeed(loader, context.features.shared(key, make))


def loader_for(
    split: Scenes,
    weights: Weights,
    workers: int | None = None,
    examples: Examples | None = None,
    loader: str = "auto",
) -> DenseLoader:
    """Returns the loader of this host's part of each batch."""
    return DenseLoader(
        split.with_pixel_options(weights.preprocessing.pixel_options),
        weights.preprocessing.limits,
        stretch=predicts(weights.module) == "pixels",
        examples=examples,
        devices=jax.device_count(),
        host=jax.process_index(),
        hosts=jax.process_count(),
        workers=workers,
        like=weights.preprocessing,
        loader=loader,
    )
