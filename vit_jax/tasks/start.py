"""What a new run starts from: its splits, and weights that are fresh or published."""

import dataclasses
import logging
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

from vit_jax import models
from vit_jax.config import unused_keys
from vit_jax.config.preprocessing import Preprocessing
from vit_jax.config.settings import ImageSettings, Settings
from vit_jax.config.upstream import PRESETS
from vit_jax.data.datasets import open_source
from vit_jax.data.layouts.class_folders.folders import FolderDataset
from vit_jax.data.source import Address, Dataset, Split, checked_splits, problem_of
from vit_jax.errors import UserError
from vit_jax.models.backbone import size_of
from vit_jax.models.head import Scaling, can_scale_head, require_logits
from vit_jax.models.variants import BUILT_IN
from vit_jax.weights import adapt, zero_shot
from vit_jax.weights.augreg import augreg_filename
from vit_jax.weights.class_rows import with_matching_rows
from vit_jax.weights.sources import read_weights
from vit_jax.weights.weights import Weights, initialise_weights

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


TABLE_KEYS = ("image_column", "label_column", "split_column", "group_column", "image_folder")

# The keys that every task on cropped images reads.
CROP_KEYS = frozenset(
    {
        *("pp.augment", "pp.resize", "pp.min_area", "pp.squash_eval", "pp.crop_fraction"),
        *("pp.resize_on_host", "aug.repeats", "cache_mb", "stream_window", "fewshot.", "problem"),
        *("pp.filter", *TABLE_KEYS),
    }
)

# What `pretrained` and `dataset` say of the objects that `vit_jax.train` is given.
GIVEN_MODEL, GIVEN_DATA = "the model given in Python", "the data given in Python"


@dataclasses.dataclass(frozen=True)
class Data:
    """The classes, the training split and the scored split of a run.

    Attributes:
      dataset: the data set that the splits come from, if the task says.
      validation: the split on which a step is chosen and the outputs are calibrated, if any.
      owner: the `SplitOwner` that has kept the splits apart. The run sets it.
      unlabelled: the hashes of any extra images that are trained on without labels.
      reported: in a sweep's trial, where `test` is the validation split, the real test split.
    """

    classes: tuple[str, ...]
    train: Any
    test: Any
    dataset: Any = None
    validation: Any = None
    owner: Any = None
    unlabelled: Any = None
    reported: Any = None

    @classmethod
    def of(
        cls, dataset: Any, classes: tuple[str, ...], train: Any, test: Any, validation: Any = None
    ) -> Self:
        """Builds `Data` with its data set and its validation split."""
        return cls(classes, train, test, dataset, validation)

    def replace(self, **changes: Any) -> Self:
        """Returns a copy with other values for some fields."""
        return dataclasses.replace(self, **changes)


class Origin(NamedTuple):
    """Where a run's weights come from: the source `name` or, with a `seed`, a fresh variant.

    `into` has a registered variant that is to take a source's weights, and a seed for what it adds.
    """

    name: str
    fields: tuple[tuple[str, Any], ...]
    seed: int | None = None
    into: tuple[str, int] | None = None
    with_decoder: bool = False

    @classmethod
    def of(cls, settings: Settings, num_classes: int) -> Self:
        """Returns the origin that the settings name."""
        fields, name = settings.model.overrides(), settings.model.model_name or ""
        if settings.pretrained or settings.pretrained_dir:
            source, fields = _published(settings, fields)
            is_own = name and name not in BUILT_IN and source != GIVEN_MODEL
            return cls(
                source, tuple(fields.items()), None, (name, settings.seed) if is_own else None
            )
        fields |= {"num_classes": num_classes, "image_size": settings.pp.crop}
        return cls(name, tuple(fields.items()), settings.seed)

    def read(self, given: Weights | None = None) -> Weights:
        """Loads or initialises the weights. `given` is the model that was passed to `train`."""
        fields = dict(self.fields)
        if self.seed is not None:
            return initialise_weights(models.get_model(self.name), self.seed, fields)
        if self.name == GIVEN_MODEL and given:
            return adapt.with_overrides(given, fields)
        if self.into:
            name, seed = self.into
            return adapt.load_into_variant(read_weights(self.name, {}), name, fields, seed)
        return read_weights(self.name, fields, with_decoder=self.with_decoder)

    def with_fields(self, **fields: Any) -> Self:
        """Returns a copy that also sets these fields of the module."""
        return self._replace(fields=tuple((dict(self.fields) | fields).items()))


ReadWeights = Callable[[Origin], Weights]


def address_of(settings: Settings) -> Address:
    """Returns the address of the data set that the settings name."""
    names = ("tfds_data_dir", "tfds_manual_dir", "problem", *TABLE_KEYS)
    keys = {name: getattr(settings, name) for name in names}
    return Address(settings.dataset or "", **keys)


def open_data(settings: Settings, given: Any = None) -> Dataset:
    """Opens the classifier's data set that the settings name, or the `given` one."""
    address = address_of(settings)
    dataset: Dataset = open_source(address, "classes", given)
    require_data_keys_used(address, dataset)
    if settings.problem not in (None, problem_of(dataset)):
        raise UserError(
            f"problem={settings.problem} needs a table of labels, and {settings.dataset} is "
            f"{problem_of(dataset)}."
        )
    return dataset


def require_data_keys_used(address: Address, dataset: Any) -> None:
    """Refuses a key for tables, if a classifier's data is none."""
    given = [key for key in TABLE_KEYS if getattr(address, key)]
    if given and not getattr(dataset, "reads_columns", False):
        raise unused_keys.unused_key_error(given[0], f"{address.name} is not a table")


def choose_splits(dataset: Dataset, settings: Settings) -> tuple[Split, Split]:
    """Returns the training split and the evaluation split that the settings name."""
    if len(dataset.classes) < 2 and problem_of(dataset) == "single_label":
        raise UserError(f"Training needs two classes or more, and the data has {dataset.classes}.")
    train, test = settings.pp.train, settings.pp.test
    is_preset = any((train, test) == (preset.train, preset.test) for preset in PRESETS.values())
    if isinstance(dataset, FolderDataset) and settings.pretrained_dir and is_preset:
        _LOG.info("As in upstream, the preset's %s and %s do not apply to a folder.", train, test)
        train, test = "train", None
    if isinstance(dataset, FolderDataset) and dataset.holds_out:
        _LOG.info("The folder has no evaluation split, so a tenth of each class is `test`.")
    elif getattr(dataset, "holds_out", False):
        _LOG.info("The data has no labelled evaluation split, so a tenth of it is `test`.")
    return checked_splits(dataset, train, test)


def check_model(settings: Settings) -> None:
    """Refuses what can be seen to be wrong before any data or weights are read."""
    if not (settings.pretrained or settings.model.model_name):
        raise UserError(
            "No model is named; set --config.pretrained to a name from `vit-jax models`, "
            "an address or a path."
        )
    variant_of(settings)
    if head := settings.head.name:
        fields = settings.head.overrides()
        if foreign := [name for name in fields if name not in models.head_fields(head)]:
            raise unused_keys.unused_key_error(f"head.{foreign[0]}", f"{head} has no such field")
        models.get_model("resnet18", head=head, **fields)  # The backbone has no say in them.
    if settings.pp.crop:
        _check_resize(settings.pp.resize, settings.pp.crop)


def variant_of(settings: Settings) -> Any:
    """Returns the named variant with the run's fields, or None if the weights bring their own."""
    name = settings.model.model_name
    is_unused = settings.pretrained == GIVEN_MODEL or (settings.pretrained and name in BUILT_IN)
    if not name or is_unused:
        return None
    return models.with_fields(models.get_model(name), **settings.model.overrides())


def first_weights(
    settings: Settings,
    classes: Sequence[str],
    read: ReadWeights = Origin.read,
    problem: str = "single_label",
    *,
    zero_head: bool = False,
) -> Weights:
    """Returns a classifier's fresh or published weights, at the run's image size and classes.

    With `zero_head`, a new head starts at zero, even in a module that would draw it at random.
    """
    pp, origin = settings.pp, Origin.of(settings, len(classes))
    if origin.seed is None:
        _LOG.info("Starting from %s.", origin.name)
        weights = read(origin)
        weights.require_classifier()
        if pp.crop and (pp.crop, pp.crop) != size_of(weights.module, weights.preprocessing.size):
            weights = adapt.for_fine_tuning_at(weights, pp.crop)
        weights = _with_any_text_head(weights, settings, classes, problem)
        is_unnamed = origin.name == GIVEN_MODEL and weights.labels is None
        same_task = weights.has_trained_head and weights.labels == tuple(classes)
        same_task = same_task or (is_unnamed and weights.module.num_classes == len(classes))
        # Other problems' heads are scaled by their data, so they start again.
        can_keep = problem == weights.problem and (problem == "single_label" or weights.text)
        if same_task and can_keep and not settings.reset_head:
            _LOG.info("Kept the head, which has the data's classes.")
            if settings.model.head_bias_init is not None:
                unused_keys.report_unused(settings, "model.head_bias_init", "the head is kept")
        else:
            keep = settings.model.representation_size is not None
            published = weights
            weights = adapt.with_new_head(weights, len(classes), keep_pre_logits=keep)
            is_random = zero_head and weights.has_trained_head  # That only says it is not zero.
            if is_random and can_scale_head(weights.module, weights.preprocessing.size):
                weights = adapt.with_scaled_head(weights, Scaling.of(0, 0))  # Times 0, plus 0.
            # Classes that the published head knows by name keep its rows, if the new head reads the
            # same features. That needs `probe_images`, whose linear fit before the first step puts
            # the trained rows and the new ones on one scale.
            has_same_inputs = not getattr(published.module, "representation_size", None) or keep
            if settings.probe_images and has_same_inputs and not settings.reset_head:
                weights = with_matching_rows(weights, published, classes)
    else:
        _LOG.info("Starting %s from scratch.", origin.name)
        if settings.prompt and not settings.teacher:
            unused_keys.report_unused(settings, "prompt", "fresh weights can't read text")
        weights = read(origin)
    require_logits(weights.module, weights.preprocessing.size)
    preprocessing = fitted_preprocessing(weights.preprocessing, pp)
    return Weights(weights.module, weights.params, preprocessing, tuple(classes), problem)


def _with_any_text_head(
    weights: Weights, settings: Settings, classes: Sequence[str], problem: str
) -> Weights:
    """Computes the head from the classes' names, if `prompt` asks or the weights' own came so."""
    prompt = None if settings.teacher else settings.prompt  # A student's is for its teacher.
    if settings.reset_head and prompt:
        unused_keys.report_unused(settings, "prompt", "reset_head is set")
    is_wanted = prompt or (weights.text and weights.has_trained_head and problem != "regression")
    if settings.reset_head or not is_wanted:
        return weights
    return zero_shot.for_data(weights, classes, problem, prompt)


def fitted_preprocessing(preprocessing: Preprocessing, pp: ImageSettings) -> Preprocessing:
    """Returns the weights' own preprocessing, with the run's image size, filter and crop."""
    preprocessing = dataclasses.replace(preprocessing, filter=pp.filter or preprocessing.filter)
    if pp.crop:
        preprocessing = dataclasses.replace(preprocessing, size=(pp.crop, pp.crop))
    _check_resize(pp.resize, max(preprocessing.size))
    if pp.squash_eval:
        preprocessing = dataclasses.replace(preprocessing, squash=True, crop_fraction=1.0)
    elif fraction := (preprocessing.size[0] / pp.resize if pp.resize else pp.crop_fraction):
        preprocessing = dataclasses.replace(preprocessing, squash=False, crop_fraction=fraction)
    return preprocessing


def _published(settings: Settings, overrides: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    """Returns the source of the starting weights, and the fields to load them with."""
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
