"""Converts between the typed `Settings` and the ml_collections config that recipes edit."""

import ast
import dataclasses
import math
import types
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from ml_collections import ConfigDict, FieldReference

from vit_jax.config.combinations import check_combinations
from vit_jax.config.settings import HeadSettings, ModelSettings, Range, Settings
from vit_jax.errors import UserError, suggestion

# A module's fields that the run sets, and the key that decides each.
_SET_BY_THE_RUN = {"num_classes": "the data", "image_size": "pp.crop"}
_SET_BY_THE_RUN |= {"backbone": "the keys under model"}
_SET_BY_THE_RUN |= {name: f"the key {name}" for name in ("precision", "remat", "scan_layers")}
# The sections that also take any other field of their module, and the keys that they declare.
_OPEN_SECTIONS = {
    section: {field.name for field in dataclasses.fields(kind)} - {"fields"}
    for section, kind in (("model", ModelSettings), ("head", HeadSettings))
}
_NOT_KEYS = ("fields", "inherited_keys")


def default_config(section: Any = Settings) -> ConfigDict:
    """Returns a config with every key at its default, for a recipe to change.

    Args:
      section: the dataclass that declares the keys. Leave it as it is.

    Example:
      def get_config():
          config = default_config()
          config.model.model_name, config.epochs = "ViT-S_16", 90
          return config
    """
    config = ConfigDict()
    for field in dataclasses.fields(section):
        if dataclasses.is_dataclass(field.type):
            config[field.name] = default_config(field.type)
        elif field.name not in _NOT_KEYS:
            config[field.name] = FieldReference(field.default, _Rule(field.type).kind)
    return config


def read_config(config: ConfigDict) -> Settings:
    """Checks every key of a config, and returns them as settings."""
    return read_values(config.to_dict())


def read_values(values: Mapping[str, Any]) -> Settings:
    """Checks every key in nested dicts and how they combine, and returns them as settings."""
    settings = typed_values(values)
    check_combinations(settings)
    return settings


def typed_values(values: Mapping[str, Any]) -> Settings:
    """Returns nested values as settings. It checks each key's type, and not how they combine."""
    settings: Settings = _read(Settings, values, prefix="")
    return settings


def with_values(config: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a copy of nested dicts, with other values for some dotted keys."""
    result = {x: with_values(y, {}) if isinstance(y, Mapping) else y for x, y in config.items()}
    for key, value in changes.items():
        kind_of(key)  # This refuses an unknown key.
        *sections, name = key.split(".")
        place = result
        for section in sections:
            place = place.setdefault(section, {})
        place[name] = tuple(value) if isinstance(value, list) else value
    return result


def as_dict(settings: Settings) -> dict[str, Any]:
    """Returns the settings as nested dicts, with the keys that a config has."""
    config = dataclasses.asdict(settings)
    del config["inherited_keys"]
    for section in _OPEN_SECTIONS:
        config[section] |= dict(config[section].pop("fields"))
    return config


def is_module_field(key: str) -> bool:
    """Returns whether a key is a `model.FIELD` or a `head.FIELD` that only its module can check."""
    section, _, name = key.partition(".")
    return section in _OPEN_SECTIONS and name.isidentifier() and name not in _OPEN_SECTIONS[section]


def parse_field_value(text: str) -> Any:
    """Returns a module field's value: a Python literal, `true` or `false`, or else the text."""
    try:
        return ast.literal_eval(text.capitalize() if text.lower() in ("true", "false") else text)
    except (ValueError, SyntaxError, TypeError):
        return text


def kind_of(key: str) -> type:
    """Returns the type of a dotted key's values, and refuses a key that doesn't exist."""
    if is_module_field(key):
        return object
    if key not in _KEYS:
        raise _unknown_key(key)
    annotation: Any = Settings
    for name in key.split("."):
        annotation = annotation.__annotations__[name]
    return _Rule(annotation).kind


def flatten(config: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Returns a nested config's values under dotted keys, such as `pp.crop`."""
    flat: dict[str, Any] = {}
    for key, value in config.items():
        nested = isinstance(value, Mapping)
        flat |= flatten(value, f"{prefix}{key}.") if nested else {prefix + key: value}
    return flat


def _unknown_key(key: str) -> UserError:
    hint = suggestion(key, _KEYS) or " docs/config.md lists the keys."
    return UserError(f"There is no config key {key!r}.{hint}")


def _read(section: Any, values: Mapping[str, Any], prefix: str) -> Any:
    kinds = {field.name: field.type for field in dataclasses.fields(section)}
    checked: dict[str, Any] = {}
    for name, value in values.items():
        if is_module_field(prefix + name) and not isinstance(value, Mapping):
            fields = [*checked.get("fields", ()), (name, _module_field(prefix + name, value))]
            checked["fields"] = tuple(sorted(fields))
        elif name not in kinds or name in _NOT_KEYS:
            raise _unknown_key(prefix + name)
        elif dataclasses.is_dataclass(kinds[name]):
            checked[name] = _read(kinds[name], value or {}, f"{prefix}{name}.")
        else:
            checked[name] = _Rule(kinds[name]).check(prefix + name, value)
    return section(**checked)


def _module_field(key: str, value: Any) -> Any:
    if decider := _SET_BY_THE_RUN.get(key.partition(".")[2]):
        raise UserError(f"{key} can't be set, because the run takes it from {decider}.")
    if isinstance(value, list | tuple):
        return tuple(_module_field(key, item) for item in value)
    is_finite = not isinstance(value, float) or math.isfinite(value)
    if not (isinstance(value, int | float | str | None) and is_finite):
        raise UserError(
            f"config.{key} must be a finite number, text, None or a tuple of them, not "
            f"{value!r}; for anything else, register a module that has it."
        )
    return value


class _Rule:
    """The values that a key's annotation in `Settings` allows."""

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
