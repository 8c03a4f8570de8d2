"""Between the typed settings and the ml_collections config that recipes and flags edit."""

import ast
import dataclasses
import math
import types
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from ml_collections import ConfigDict, FieldReference

from vit_jax.config import lists
from vit_jax.config.settings import AugmentSettings, ModelSettings, Range, Settings
from vit_jax.errors import UserError, suggestion

# The keys that only some runs read.
_READERS: dict[str, tuple[str, Callable[[Settings], Any]]] = {
    "lora.": ("method=lora", lambda run: run.method == "lora"),
    **dict.fromkeys(
        ("layer_decay", "frozen_share"), ("method=full or lora", lambda run: run.method != "linear")
    ),
    **dict.fromkeys(
        ("resolution_schedule", "model.patch_drop_rate"),
        (
            "a classifier, and method=full or lora",
            lambda run: run.method != "linear" and not run.head.name,
        ),
    ),
    "fewshot.": ("fewshot.datasets", lambda run: run.fewshot.datasets),
    "pp.validation": (
        "sweep, keep_best or calibrate",
        lambda run: run.sweep or run.keep_best or run.calibrate,
    ),
    "patience": ("keep_best", lambda run: run.keep_best),
    "keep_models": ("sweep, seeds or tasks", lambda run: not run.is_one_run),
    "image_folder": ("a detector or a table", lambda run: run.head.name != "semantic_fpn"),
    "download": ("tasks", lambda run: run.tasks),
    **dict.fromkeys(
        ("head.", "pp.max_aspect", "pp.min_scale", "pp.jitter"),
        ("head.name", lambda run: run.head.name),
    ),
    **dict.fromkeys(
        ("head.num_classes", "head.ignore_label", "pp.crop_width", "pp.max_scale", "class_table"),
        ("head.name=semantic_fpn", lambda run: run.head.name == "semantic_fpn"),
    ),
    **dict.fromkeys(
        ("pp.max_objects", "pp.keep_empty"),
        ("a detector as head.name", lambda run: run.head.name not in (None, "semantic_fpn")),
    ),
    **dict.fromkeys(
        (
            *("aug.", "loss", "label_smoothing", "method", "cache_mb", "fewshot.datasets"),
            *("pp.augment", "pp.resize", "pp.min_area", "pp.squash_eval", "pp.crop_fraction"),
            *("problem", "image_column", "label_column", "split_column", "group_column"),
            *("class_balance", "stream_window", "merged_share", "head_shots"),
        ),
        ("a classifier", lambda run: not run.head.name),
    ),
    "mae.": ("the recipe mae", lambda run: run.task == "mae"),
    **dict.fromkeys(("distillation.", "unlabelled"), ("teacher", lambda run: run.teacher)),
    "distillation.temperature": ("soft targets", lambda run: run.distillation.targets == "soft"),
    "pp.unlabelled": ("unlabelled", lambda run: run.unlabelled),
}
# The keys that a task has no use for.
_UNREAD = {
    "mae": (
        "aug.",
        "loss",
        "label_smoothing",
        "method",
        "class_balance",
        "calibrate",
        "reset_head",
        "model.patch_drop_rate",
    ),
    "distil": ("loss", "class_balance", "resolution_schedule"),
}
# A module's fields that the run sets, and the key that decides each.
_OF_THE_RUN = {"num_classes": "the data", "image_size": "pp.crop"}
_OF_THE_RUN |= {name: f"the key {name}" for name in ("precision", "remat", "scan_layers")}
_MODEL_KEYS = {field.name for field in dataclasses.fields(ModelSettings)} - {"fields"}


def default_config(section: Any = Settings) -> ConfigDict:
    """A config that has every key, for a recipe to change. Flags can set any of them."""
    config = ConfigDict()
    for field in dataclasses.fields(section):
        if dataclasses.is_dataclass(field.type):
            config[field.name] = default_config(field.type)
        elif field.name != "fields":
            config[field.name] = FieldReference(field.default, _Rule(field.type).kind)
    return config


def read_config(config: ConfigDict) -> Settings:
    """Checks every key of a config, and returns them typed."""
    return read_values(config.to_dict())


def read_values(values: Mapping[str, Any]) -> Settings:
    """`read_config`, of nested dicts."""
    settings = _checked(values)
    if not settings.sweep:  # Otherwise it depends on the settings that are tried.
        require_read(settings, [settings])
    return settings


def typed_values(values: Mapping[str, Any]) -> Settings:
    """Returns nested values as settings. It checks each key's type, and not how they combine."""
    settings: Settings = _read(Settings, values, prefix="")
    return settings


def with_keys(settings: Settings, changes: Mapping[str, Any]) -> Settings:
    """The settings with other values for some dotted keys, checked as a config is."""
    return _checked(with_values(as_dict(settings), changes))


def with_values(config: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """A copy of nested dicts, with other values for some dotted keys."""
    result = {x: with_values(y, {}) if isinstance(y, Mapping) else y for x, y in config.items()}
    for key, value in changes.items():
        kind_of(key)
        (*sections, name), place = key.split("."), result
        for section in sections:
            place = place.setdefault(section, {})
        place[name] = tuple(value) if isinstance(value, list) else value
    return result


def as_dict(settings: Settings) -> dict[str, Any]:
    """The settings as nested dicts, with the keys that a config has."""
    config = dataclasses.asdict(settings)
    config["model"] |= dict(config["model"].pop("fields"))
    return config


def is_model_field(key: str) -> bool:
    """Whether a dotted key is a `model.FIELD` that only the module can check."""
    section, _, name = key.partition(".")
    return section == "model" and name.isidentifier() and name not in _MODEL_KEYS


def parsed(text: str) -> Any:
    """The value of a `model.FIELD`: a Python literal, `true` or `false`, or else the text."""
    try:
        return ast.literal_eval(text.capitalize() if text.lower() in ("true", "false") else text)
    except (ValueError, SyntaxError):
        return text


def kind_of(key: str) -> type:
    """The type of a dotted key's values."""
    if is_model_field(key):
        return object
    if key not in _KEYS:
        raise unknown_key(key)
    annotation: Any = Settings
    for name in key.split("."):
        annotation = annotation.__annotations__[name]
    return _Rule(annotation).kind


def _checked(config: Mapping[str, Any]) -> Settings:
    settings = typed_values(config)
    pp = settings.pp
    if not settings.dataset:
        raise UserError("No data is named; set --config.dataset to a folder or a TFDS name.")
    if not settings.total_steps and not settings.epochs:
        raise UserError("The run has no length; set --config.total_steps or --config.epochs.")
    if pp.augmentation == "resize_crop" and not pp.resize:
        raise UserError("pp.augment=resize_crop needs --config.pp.resize.")
    if pp.resize and pp.squash_eval and pp.augmentation != "resize_crop":
        raise UserError(
            "Nothing would read pp.resize; set pp.augment=resize_crop or pp.squash_eval=False."
        )
    if pp.crop_fraction and pp.crop_fraction < 0.01:
        raise UserError(f"pp.crop_fraction must be 0 or at least 0.01, not {pp.crop_fraction:g}.")
    if pp.crop_fraction and (pp.resize or pp.squash_eval):
        raise UserError(
            "pp.crop_fraction sets the evaluation crop, and so does pp.resize or pp.squash_eval; "
            "use one of them. pp.crop_fraction=0 turns it off."
        )
    lists.levels(pp)
    lists.resolutions(settings.resolution_schedule)
    lists.depths(settings.merged_at)
    if settings.merged_share and (settings.remat or settings.scan_layers):
        raise UserError("Merged tokens can't go with remat or scan_layers; set merged_share=0.")
    _check_pretraining_keys(settings)
    _check_transfer_keys(settings)
    if settings.head.name and not settings.is_one_run:
        raise UserError("sweep, seeds and tasks are for classifiers, and head.name is set.")
    return settings


def _check_pretraining_keys(settings: Settings) -> None:
    if not settings.epochs and (settings.warmup_epochs or settings.decay_type == "cosine_by_epoch"):
        raise UserError("warmup_epochs and decay_type=cosine_by_epoch need --config.epochs.")
    if settings.decay_type == "steps":
        if not settings.epochs or settings.end_lr is not None:
            raise UserError("decay_type=steps needs --config.epochs, and takes no end_lr.")
        if max(lists.decay_epochs(settings)) >= settings.epochs:
            raise UserError(
                f"decay_epochs ({settings.decay_epochs}) must come before the last of the "
                f"{settings.epochs:g} epochs; change it too, or shorten the run with total_steps."
            )
    elif settings.decay_epochs:
        raise UserError("Only decay_type=steps reads decay_epochs; set --config.decay_epochs=''.")
    if settings.weight_decay_by == "schedule" and not settings.base_lr:
        raise UserError("weight_decay_by=schedule needs a base_lr above 0.")
    aug = settings.aug
    if aug.randaugment == "timm" and aug.magnitude > 10:
        raise UserError(f"timm's RandAugment has magnitudes up to 10, not {aug.magnitude:g}.")
    if aug.repeats > settings.batch:
        raise UserError(f"aug.repeats ({aug.repeats}) can't exceed the batch ({settings.batch}).")


def _check_transfer_keys(settings: Settings) -> None:
    lists.seeds(settings)
    lists.lora_parts(settings.lora)
    lists.shots_and_seeds(settings.fewshot)
    if settings.keep_best and not settings.is_one_run:
        raise UserError(
            "sweep, seeds and tasks compare last steps, so they can't go with keep_best."
        )
    if settings.seeds and settings.seed:
        raise UserError("Both seed and seeds are set; use one of them.")
    if settings.fewshot.datasets and (settings.method == "linear" or not settings.is_one_run):
        raise UserError(
            "fewshot.datasets follows one run whose features change, so it can't go with "
            "method=linear, sweep, seeds or tasks; use `vit-jax fewshot` on the result."
        )
    augments = settings.aug != AugmentSettings() or settings.pp.augment not in (None, "none")
    if settings.method == "linear" and augments:
        raise UserError(
            "method=linear computes each image's features once, so it can't augment; "
            "set pp.augment=none, and leave the aug keys as they are."
        )


def require_read(settings: Settings, runs: Sequence[Settings], swept: Iterable[str] = ()) -> None:
    """Refuses a key that is set or swept, if none of the runs would read it."""
    defaults, values = (flatten(as_dict(x)) for x in (Settings(), settings))
    for key in (*swept, *(key for key in values if values[key] != defaults.get(key))):
        for start, (needed, reads) in _READERS.items():
            if key.startswith(start) and not any(map(reads, runs)):
                raise UserError(f"Nothing would read {key}; it needs {needed}.")
        if all(key.startswith(_UNREAD.get(run.task_name or "", ())) for run in runs):
            raise UserError(
                f"Nothing would read {key}, since the task {runs[0].task_name} has no use for it; "
                f"set it to {defaults.get(key)}."
            )


def flatten(config: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """A nested config under dotted keys, such as `pp.crop`."""
    flat: dict[str, Any] = {}
    for key, value in config.items():
        nested = isinstance(value, Mapping)
        flat |= flatten(value, f"{prefix}{key}.") if nested else {prefix + key: value}
    return flat


def unknown_key(key: str) -> UserError:
    """The error for a dotted key that does not exist."""
    hint = suggestion(key, _KEYS) or " docs/config.md lists the keys."
    return UserError(f"There is no config key {key!r}.{hint}")


def _read(section: Any, values: Mapping[str, Any], prefix: str) -> Any:
    kinds = {field.name: field.type for field in dataclasses.fields(section)}
    checked: dict[str, Any] = {}
    for name, value in values.items():
        if is_model_field(prefix + name) and not isinstance(value, Mapping):
            fields = [*checked.get("fields", ()), (name, _model_field(name, value))]
            checked["fields"] = tuple(sorted(fields))
        elif name not in kinds:
            raise unknown_key(prefix + name)
        elif dataclasses.is_dataclass(kinds[name]):
            checked[name] = _read(kinds[name], value or {}, f"{prefix}{name}.")
        else:
            checked[name] = _Rule(kinds[name]).check(prefix + name, value)
    return section(**checked)


def _model_field(name: str, value: Any) -> Any:
    if name in _OF_THE_RUN:
        raise UserError(f"model.{name} is the run's to set, from {_OF_THE_RUN[name]}.")
    if isinstance(value, list | tuple):
        return tuple(_model_field(name, x) for x in value)
    if (
        not isinstance(value, int | float | str | None)
        or value in (math.inf, -math.inf)
        or value != value
    ):
        raise UserError(
            f"config.model.{name} must be a finite number, text, None or a tuple of them, not "
            f"{value!r}; for anything else, register a module that has it."
        )
    return value


class _Rule:
    """What a key's annotation allows."""

    def __init__(self, annotation: Any) -> None:
        self.optional = get_origin(annotation) in (Union, types.UnionType)
        if self.optional:
            annotation = get_args(annotation)[0]
        self.range = Range(-math.inf)
        if get_origin(annotation) is Annotated:
            annotation, self.range = get_args(annotation)
        self.choices = get_args(annotation) if get_origin(annotation) is Literal else ()
        self.kind: Any = str if self.choices else get_origin(annotation) or annotation

    def check(self, key: str, value: Any) -> Any:
        if value is None and self.optional:
            return None
        if self.kind is float and isinstance(value, int):
            value = float(value)
        low, high = self.range.low, self.range.high
        if not isinstance(value, self.kind):
            wanted = f"of type {self.kind.__name__}"
        elif self.kind is tuple and not all(isinstance(n, int) and n > 0 for n in value):
            wanted = "a tuple of positive integers"
        elif self.choices and value not in self.choices:
            wanted = " or ".join(self.choices)
        elif self.kind is float and not math.isfinite(value):
            wanted = "finite"
        elif self.kind in (int, float) and not low <= value <= high:
            wanted = f"at least {low}" if high == math.inf else f"between {low} and {high}"
        else:
            return value
        raise UserError(f"config.{key} must be {wanted}, not {value!r}.")


_KEYS = flatten(as_dict(Settings())).keys()
