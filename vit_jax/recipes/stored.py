"""The config that a workdir stores, and what a resumed run takes from it."""

from collections.abc import Mapping
from typing import Any

from vit_jax.config.schema import as_dict, flatten, with_values
from vit_jax.config.settings import Settings
from vit_jax.io.bucket_path import BucketError
from vit_jax.io.files import json_object
from vit_jax.io.storage import Location

CONFIG_FILE, RECORD_FILE = "config.json", "run.json"
DEFINITIONS = "definitions"  # The entry of that file which is no config key.

# These keys say what a recipe trains, so they tell recipes apart where a workdir names none.
_SUBJECT = ("model.model_name", "model_or_filename", "head.name", "task", "method", "dataset")


def stored_config(workdir: Location) -> dict[str, Any] | None:
    """Returns the config of the run in a folder, or None if the folder holds no run of ours."""
    try:
        config = json_object((workdir / CONFIG_FILE).read_bytes())
    except BucketError:
        raise
    except (OSError, ValueError):
        return None
    is_ours = {"pp", "trainer"} <= config.keys() and isinstance(config.get(DEFINITIONS, {}), dict)
    return config if is_ours else None


def stored_values(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a stored config as nested values. Keys newer than the run get their defaults."""
    return with_values(as_dict(Settings()), flatten({**stored, DEFINITIONS: {}}))


def values_to_resume(
    stored: Mapping[str, Any], recipe: Mapping[str, Any], recipe_name: str | None
) -> dict[str, Any]:
    """Returns the values that take a recipe's place when its workdir already holds a run.

    Every key that the command doesn't set comes from the stored config, so a run is not affected
    when a shipped recipe's defaults change. A user's own recipe sets all the keys that it has. So
    does a shipped recipe other than the one that began the run, which the workdir then refuses.

    Args:
      stored: the contents of the workdir's config.json.
      recipe: the values of the recipe that the command names.
      recipe_name: that recipe as `NAME[:ARG]` if it is shipped, and otherwise None.
    """
    began_with, values = stored.get("recipe"), flatten(recipe)
    if recipe_name is None or began_with not in (None, recipe_name):
        set_by_command = values
    elif began_with is None:
        set_by_command = {key: values[key] for key in _SUBJECT if values.get(key)}
    else:
        set_by_command = {}
    return with_values(stored_values(stored), set_by_command)
