"""From a recipe and the keys that a user gave, on the command line or in Python, to settings."""

import os
from collections.abc import Collection, Mapping
from typing import Any

from vit_jax.config import sweep, unused_keys
from vit_jax.config.schema import (
    as_dict,
    flatten,
    is_model_field,
    read_values,
    typed_values,
    with_keys,
    with_values,
)
from vit_jax.config.settings import MODEL_ALIASES, Settings
from vit_jax.errors import UserError
from vit_jax.io.storage import locate
from vit_jax.recipes import files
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
    settings = read_values(changed(recipe, given) | {"recipe": recipe_name})

    began_with = flatten(stored_values(stored)) if stored else {}
    values = flatten(as_dict(settings))
    unused = _unused_keys(settings, as_written or recipe, given, bool(recipe_name))
    for key, reason in unused.items():
        # A run that has begun can't drop the key, since that would make it another run.
        if key not in began_with or began_with[key] != values.get(key):
            raise unused_keys.unused_key_error(key, reason)
    return settings


def keys_left_to_recipe(settings: Settings) -> set[str]:
    """Returns the keys that still have the values of the shipped recipe that the run names."""
    if not settings.recipe:
        return set()
    recipe = flatten(files.read_shipped(settings.recipe).to_dict())
    return {key for key, value in flatten(as_dict(settings)).items() if recipe.get(key) == value}


def _for_regression(recipe: Mapping[str, Any], recipe_name: str) -> Mapping[str, Any]:
    """Turns off the shifts and flips of the small-data recipes, since they can change a target."""
    if not recipe_name.startswith("small_data"):
        return recipe
    return with_values(recipe, {"pp.flip": False, "pp.augment": "none"})


def _unused_keys(
    settings: Settings, recipe: Mapping[str, Any], given: Mapping[str, Any], is_shipped: bool
) -> dict[str, str]:
    """Returns each key that the user set and that no run would read, with the reason.

    A recipe's own key may be switched off by a given one, as `total_steps` switches off `epochs`.
    """
    runs = [with_keys(settings, x) for x in sweep.grid(settings)] if settings.sweep else [settings]
    keys = {*given, *(sweep.swept_keys(settings.sweep) if "sweep" in given else ())}
    if not is_shipped:
        alone = typed_values(recipe)
        keys |= unused_keys.idle_keys(flatten(as_dict(alone)), [alone]).keys()
    unused = unused_keys.idle_keys(keys, runs)
    if settings.pretrained and "model.model_name" in given and _is_built_in(settings):
        unused["model.model_name"] = "pretrained is set, and brings its own architecture"
    before = flatten(recipe)
    for key in (x for x in given if x.startswith("model.") and not is_model_field(x)):
        if given[key] is None and before.get(key) is None:
            unused[key] = "None keeps the variant's value for this key"
    return unused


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
