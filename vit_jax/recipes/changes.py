"""From a recipe and the keys that a user gave, on the command line or in Python, to settings."""

import os
from collections.abc import Collection, Mapping
from typing import Any

from vit_jax.config import effects, sweep
from vit_jax.config.schema import (
    as_dict,
    flatten,
    is_model_field,
    read_values,
    with_keys,
    with_values,
)
from vit_jax.config.settings import MODEL_ALIASES, Settings
from vit_jax.errors import UserError


def settings_for(
    recipe: Mapping[str, Any], given: Mapping[str, Any], *, is_shipped: bool, is_strict: bool
) -> Settings:
    """Checks a recipe's values with the `given` ones, under dotted keys, in their place.

    A key that would have no effect is refused if `is_strict` and it is given, and otherwise gets a
    warning. A shipped recipe's own are no mistake: they serve it when other keys are left alone.
    """
    values = changed(recipe, given)
    settings = read_values(values)
    runs = [with_keys(settings, x) for x in sweep.grid(settings)] if settings.sweep else [settings]
    asked = {*given, *(sweep.swept_keys(settings.sweep) if "sweep" in given else ())}
    keys = asked if is_shipped else asked | {*flatten(as_dict(runs[0]))}
    idle = effects.idle_keys(keys, runs)
    if settings.pretrained and "model.model_name" in given and _is_built_in(settings):
        idle["model.model_name"] = "pretrained is set, and brings its own architecture"
    before = flatten(recipe)
    for key in (x for x in given if x.startswith("model.") and not is_model_field(x)):
        if given[key] is None and before.get(key) is None:
            idle[key] = "None keeps the variant's value for this key"
    for key, reason in idle.items():
        effects.report_idle(key, reason, refuse=is_strict and key in asked)
    return settings


def changed(recipe: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """A given key also takes the place of its other spelling, and of its values in a sweep.

    A rate that is given or swept is meant as it stands, so the weights have no say in it.
    """
    given = {key: _plain(value) for key, value in given.items()}
    values = with_values(recipe, given)
    swept = sweep.swept_keys(text) if isinstance(text := values.get("sweep"), str) else ()
    if "base_lr" in (*given, *swept) and "backbone_lr_scale" not in given:
        values["backbone_lr_scale"] = _or_one(values.get("backbone_lr_scale"))
    for field, nested in MODEL_ALIASES.items():
        if f"model.{nested}" in given:
            if f"model.{field}" in given:
                raise UserError(f"model.{field} and model.{nested} are one setting; give one.")
            values["model"].pop(field, None)
    return values | {"sweep": _pinned(values, given.keys())}


def _or_one(scale: float | None) -> float:
    return 1.0 if scale is None else scale


def _plain(value: Any) -> Any:
    """Text for a path, and Python's numbers for NumPy's."""
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return value.tolist() if hasattr(value, "tolist") else value


def _pinned(values: Mapping[str, Any], given: Collection[str]) -> Any:
    text = values.get("sweep")
    if not isinstance(text, str) or not (both := sorted({*given} & {*sweep.swept_keys(text)})):
        return text
    if "sweep" in given:
        raise UserError(f"{both[0]} is both set and swept; leave it out of one of the two flags.")
    return sweep.pinned(text, {key: flatten(values)[key] for key in both})


def _is_built_in(settings: Settings) -> bool:
    from vit_jax.models.variants import BUILT_IN  # It imports JAX.

    return settings.model.model_name in BUILT_IN
