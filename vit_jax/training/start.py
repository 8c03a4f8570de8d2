"""What a new classification run starts from: its splits and its first weights."""

import dataclasses
import logging
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

from vit_jax import models
from vit_jax.checkpoints import adapt
from vit_jax.checkpoints.augreg import augreg_filename
from vit_jax.checkpoints.sources import read_weights
from vit_jax.checkpoints.weights import Weights, fresh_weights
from vit_jax.config.preprocessing import Preprocessing
from vit_jax.config.settings import ImageSettings, Settings
from vit_jax.config.upstream import PRESETS
from vit_jax.data.datasets import open_dataset
from vit_jax.data.folders import FolderDataset
from vit_jax.data.source import Dataset, Split
from vit_jax.errors import UserError

_LOG = logging.getLogger(__name__)

# A recipe's own file must be the variant that the recipe names, in these fields.
_VARIANT_FIELDS = (
    "patch_size",
    "hidden_size",
    "num_layers",
    "mlp_dim",
    "resnet_layers",
    "dropout_rate",
)


class Data(NamedTuple):
    """The classes and the two splits of a run."""

    classes: tuple[str, ...]
    train: Split
    test: Split


class Origin(NamedTuple):
    """Weights before they are fitted to a run: a source's or, with a seed, a variant's."""

    name: str
    fields: tuple[tuple[str, Any], ...]
    seed: int | None = None

    @classmethod
    def of(cls, settings: Settings, num_classes: int) -> Self:
        """Those that the settings name."""
        fields = settings.model.overrides()
        if settings.pretrained or settings.pretrained_dir:
            source, fields = _published(settings, fields)
            return cls(source, tuple(fields.items()))
        fields |= {"num_classes": num_classes, "image_size": settings.pp.crop or 224}
        return cls(settings.model.model_name or "", tuple(fields.items()), settings.seed)

    def read(self) -> Weights:
        """Loads or draws them."""
        if self.seed is None:
            return read_weights(self.name, dict(self.fields))
        return fresh_weights(self.name, self.seed, **dict(self.fields))


def open_data(settings: Settings) -> Dataset:
    """The set that the settings name."""
    return open_dataset(settings.dataset or "", settings.tfds_data_dir, settings.tfds_manual_dir)


def choose_splits(dataset: Dataset, settings: Settings) -> tuple[Split, Split]:
    """The training split and the evaluation split."""
    if len(dataset.classes) < 2:
        raise UserError(f"Training needs two classes or more, and the data has {dataset.classes}.")
    train, test = settings.pp.train, settings.pp.test
    is_preset = any((train, test) == (preset.train, preset.test) for preset in PRESETS.values())
    if isinstance(dataset, FolderDataset) and settings.pretrained_dir and is_preset:
        _LOG.info("As in upstream, the preset's %s and %s do not apply to a folder.", train, test)
        train, test = "train", None
    splits = dataset.split(train), dataset.split(test or dataset.evaluation_split())

    if isinstance(dataset, FolderDataset) and dataset.holds_out:
        _LOG.info("The folder has no evaluation split, so a tenth of each class is `test`.")
    if hasattr(dataset, "overlap") and (shared := dataset.overlap(*(x.name for x in splits))):
        _LOG.warning("%d of the evaluation images are also training images.", shared)
    for split in splits:
        split.sample_shapes()
    return splits


def check_model(settings: Settings) -> None:
    """Refuses what can be seen to be wrong before any data or weights are read."""
    if not (settings.pretrained or settings.model.model_name):
        raise UserError(
            "No model is named; set --config.pretrained to a name from `vit-jax models`, "
            "an address or a path."
        )
    if not settings.pretrained:
        models.get_model(settings.model.model_name or "", **settings.model.overrides())
    if head := settings.head.name:
        fields = settings.head.overrides()
        if foreign := [name for name in fields if name not in models.head_fields(head)]:
            raise UserError(f"Nothing would read head.{foreign[0]}: {head} has no such setting.")
        models.get_model("resnet18", head=head, **fields)  # The backbone has no say in them.
    if settings.pp.crop:
        _check_resize(settings.pp.resize, settings.pp.crop)


def first_weights(
    settings: Settings, classes: Sequence[str], read: Callable[[Origin], Weights] = Origin.read
) -> Weights:
    """Fresh or published weights, fitted to the run's image size and classes."""
    pp, origin = settings.pp, Origin.of(settings, len(classes))
    if origin.seed is None:
        _LOG.info("Starting from %s.", origin.name)
        weights = read(origin)
        weights.require_classifier()
        if pp.crop:
            weights = adapt.with_image_size(weights, pp.crop)
        same_task = weights.has_trained_head and weights.labels == tuple(classes)
        if same_task and not settings.reset_head:
            _LOG.info("Kept the head, which has the data's classes.")
        else:
            keep = settings.model.representation_size is not None
            weights = adapt.with_new_head(weights, len(classes), keep_pre_logits=keep)
    else:
        _LOG.info("Starting %s from scratch.", origin.name)
        weights = read(origin)
    if "unpooled" in getattr(weights.module, "classifier", ""):
        raise UserError("An unpooled model can't classify; set --config.model.classifier.")

    preprocessing = fitted_preprocessing(weights.preprocessing, pp)
    return Weights(weights.module, weights.params, preprocessing, tuple(classes))


def fitted_preprocessing(preprocessing: Preprocessing, pp: ImageSettings) -> Preprocessing:
    """The weights' own, with the run's size and evaluation crop."""
    if pp.crop:
        preprocessing = dataclasses.replace(preprocessing, size=(pp.crop, pp.crop))
    _check_resize(pp.resize, max(preprocessing.size))
    if pp.squash_eval:
        preprocessing = dataclasses.replace(preprocessing, squash=True, crop_fraction=1.0)
    elif fraction := (preprocessing.size[0] / pp.resize if pp.resize else pp.crop_fraction):
        preprocessing = dataclasses.replace(preprocessing, squash=False, crop_fraction=fraction)
    return preprocessing


def _published(settings: Settings, overrides: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    source, name = settings.pretrained, settings.model.model_name or ""
    if not source:
        folder, stem = settings.pretrained_dir or "", name
        if settings.model_or_filename:
            stem = augreg_filename(settings.model_or_filename, folder)
        source = f"{folder.rstrip('/')}/{stem}.npz"
        if "://" not in source and not Path(source).expanduser().exists():
            raise UserError(
                f"There is no file {source}; set --config.pretrained_dir to its folder, such as "
                "gs://vit_models/imagenet21k, or set --config.pretrained."
            )
        variant = models.fields_of(models.get_model(name))
        overrides = {key: variant[key] for key in _VARIANT_FIELDS if key in variant} | overrides
    return source, overrides


def _check_resize(resize: int | None, crop: int) -> None:
    if resize and resize < crop:
        raise UserError(f"pp.resize ({resize}) must be at least the crop's size ({crop}).")
