"""Builds a run's settings from a recipe and the keys that the user gave."""

import dataclasses
import os
from collections.abc import Collection, Mapping
from typing import Any

from vit_jax.config import sweep, unused_keys
from vit_jax.config.schema import (
    as_dict,
    flatten,
    is_module_field,
    read_values,
    typed_values,
    with_values,
)
from vit_jax.config.settings import MODEL_ALIASES, Settings
from vit_jax.errors import UserError
from vit_jax.io.storage import locate
from vit_jax.recipes.stored import stored_config, stored_values, values_to_resume


def settings_for(
    recipe: Mapping[str, Any],
    given: Mapping[str, Any],
    recipe_name: str | None = None,
    workdir: str | os.PathLike[str] | None = None,
    as_written: Mapping[str, Any] | None = None,
) -> Settings:
    """Returns the checked settings of a command.

    Args:
      recipe: the recipe's nested values.
      given: the values that the user set in their place, under dotted keys.
      recipe_name: the recipe as `NAME[:ARG]` if it is shipped, and otherwise None.
      workdir: if it already holds a run, the keys that the command doesn't set come from there.
      as_written: the recipe's values as its file has them, if `recipe` already has the given ones.
    """
    if "recipe" in given:
        raise UserError("config.recipe only records a recipe's name; choose one with --config.")
    stored = stored_config(locate(workdir)) if workdir else None
    if stored:
        recipe = values_to_resume(stored, recipe, recipe_name)
    elif recipe_name and given.get("problem") == "regression":
        recipe = _for_regression(recipe, recipe_name)
    settings = read_values(apply_changes(recipe, given) | {"recipe": recipe_name})

    # A run that has begun can't drop a key, since that would make it another run.
    began_with = flatten(stored_values(stored)) if stored else {}
    values = flatten(as_dict(settings))
    inherited = {key for key in began_with if began_with[key] == values.get(key)}
    chosen = {*given, *(sweep.swept_keys(settings.sweep) if "sweep" in given else ())}
    chosen |= sweep.ablated_keys(settings.ablate)
    points = sweep.ablation(settings)
    if overruled := [x for x in given if all(x in point for point in points)]:
        raise UserError(f"{overruled[0]} is both set and ablated; leave it out of one of the two.")
    if recipe_name:
        inherited |= values.keys() - chosen
    else:
        inherited |= _switched_off_by_flags(settings, as_written or recipe) - chosen
        # A user's recipe that leaves these at their defaults lets the run fit them to its memory.
        unset = {key for key in ("remat", "accum_steps") if values[key] == getattr(Settings, key)}
        inherited |= unset - chosen
    settings = dataclasses.replace(settings, inherited_keys=frozenset(inherited))
    _report_ignored_model_keys(settings, flatten(as_written or recipe), given)
    return settings


def _for_regression(recipe: Mapping[str, Any], recipe_name: str) -> Mapping[str, Any]:
    """Turns off the shifts of the small-data recipes, since they can change a target."""
    if not recipe_name.startswith(("small_data", "distil")):
        return recipe
    return with_values(recipe, {"pp.augment": "none"})


def _switched_off_by_flags(settings: Settings, recipe: Mapping[str, Any]) -> set[str]:
    """Returns the keys of a user's recipe that flags switch off, as `total_steps` does `epochs`."""
    runs = sweep.every_run(settings)
    already_off = unused_keys.switched_off([typed_values(recipe)])
    return unused_keys.switched_off(runs).keys() - already_off.keys()


def _report_ignored_model_keys(
    settings: Settings, recipe: Mapping[str, Any], given: Mapping[str, Any]
) -> None:
    if settings.pretrained and "model.model_name" in given and _is_built_in(settings):
        reason = "pretrained is set, and brings its own architecture"
        unused_keys.report_unused(settings, "model.model_name", reason)
    for key, value in given.items():
        is_declared = key.startswith("model.") and not is_module_field(key)
        if is_declared and value is None and recipe.get(key) is None:
            unused_keys.report_unused(settings, key, "None keeps the variant's value for this key")


def apply_changes(recipe: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a recipe's values with the given ones in their place.

    A given key also replaces its other spelling, and its values in a sweep. A learning rate that
    is given or swept is meant as it stands, so it is not capped for the backbone.
    """
    given = {key: plain_value(value) for key, value in given.items()}
    values = with_values(recipe, given)
    swept = sweep.swept_keys(text) if isinstance(text := values.get("sweep"), str) else ()
    if isinstance(text := values.get("ablate"), str):
        swept = {*swept, *sweep.ablated_keys(text)}
    is_capped = values.get("backbone_lr_scale") is None and "backbone_lr_scale" not in given
    if is_capped and "base_lr" in (*given, *swept):
        values["backbone_lr_scale"] = 1.0
    for field, nested in MODEL_ALIASES.items():
        if f"model.{nested}" in given:
            if f"model.{field}" in given:
                raise UserError(f"model.{field} and model.{nested} are one setting; give one.")
            values["model"].pop(field, None)
    return values | {"sweep": _pinned(values, given.keys())}


def plain_value(value: Any) -> Any:
    """Converts a path to text, and NumPy's numbers to Python's."""
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return value.tolist() if hasattr(value, "tolist") else value


def _pinned(values: Mapping[str, Any], given: Collection[str]) -> Any:
    text = values.get("sweep")
    if not isinstance(text, str) or not (both := sorted({*given} & {*sweep.swept_keys(text)})):
        return text
    if "sweep" in given:
        raise UserError(f"{both[0]} is both set and swept; leave it out of one of the two flags.")
    return sweep.pin_values(text, {key: flatten(values)[key] for key in both})


def _is_built_in(settings: Settings) -> bool:
    from vit_jax.models.variants import BUILT_IN  # It imports JAX.

    return settings.model.model_name in BUILT_IN
