"""`train`: what the command line does, from Python."""

import contextlib
import logging
import os
from collections.abc import Mapping
from typing import Any

from ml_collections import ConfigDict

from vit_jax.config.schema import as_dict, flatten, with_values
from vit_jax.config.settings import MODEL_ALIASES, Settings
from vit_jax.errors import UserError
from vit_jax.io.console import logging_to_console
from vit_jax.model import Model
from vit_jax.models.backbone import body_of
from vit_jax.models.fields import fields_of
from vit_jax.recipes import changes, files
from vit_jax.registry import is_data
from vit_jax.tasks.base import Task
from vit_jax.tasks.start import GIVEN_DATA, GIVEN_MODEL
from vit_jax.training.reuse import Own
from vit_jax.transfer import run


def train(
    config: str | os.PathLike[str] | ConfigDict | Settings | Mapping[str, Any],
    workdir: str | os.PathLike[str],
    overrides: Mapping[str, Any] | None = None,
    model: Model | None = None,
    task: Task | str | None = None,
    data: Any = None,
) -> dict[str, Any]:
    """Runs or resumes a run, a sweep or VTAB, and returns what its results.json holds.

    The log goes to standard error, unless the program has set up `logging` itself.

    Args:
      config: what `--config` takes, such as `"small_data:my_net"`, or a config.
      workdir: the folder for the run's files.
      overrides: other values for some keys, such as `{"pp.crop": 32}`.
      model: the weights to start from, in place of the config's. It is left as it is.
      task: an `Objective` or another `Task`, in place of the usual one.
      data: in place of `dataset`, a sequence of `(image, label)` under each split's name, or a
        `Dataset`. An image is an array, a Pillow image, bytes or a path.
    """
    has_handlers = logging.getLogger("vit_jax").hasHandlers()
    with contextlib.nullcontext() if has_handlers else logging_to_console():
        given = flatten(overrides or {}) | ({"task": task} if isinstance(task, str) else {})
        own = _checked(model, None if isinstance(task, str) else task, data, given)
        is_file = isinstance(config, str | os.PathLike)
        recipe_name = files.shipped_name(str(config)) if is_file else None
        recipe = _values(files.read_recipe(str(config)) if is_file else config)
        if own.weights:
            recipe |= {"pretrained_dir": None, "model_or_filename": None}
            recipe["model"] = _for_module(recipe.get("model", {}), own.weights.module)
            given["pretrained"] = GIVEN_MODEL
        if data is not None:
            given["dataset"] = GIVEN_DATA
        recipe |= {"task": None} if own.task else {}
        settings = changes.settings_for(recipe, given, recipe_name, workdir)
        if data is not None and settings.tasks:
            raise UserError("VTAB reads each task's own images, so it takes no data.")
        return run.train(settings, os.fspath(workdir), own)


def _values(config: Any) -> dict[str, Any]:
    if isinstance(config, Settings):
        return as_dict(config)
    if isinstance(config, ConfigDict):
        return dict(config.to_dict())
    if not isinstance(config, Mapping):
        raise UserError(
            f"A config is a recipe's name or a ConfigDict, not a {type(config).__name__}."
        )
    return with_values({}, flatten(config))


def _for_module(keys: Mapping[str, Any], module: Any) -> dict[str, Any]:
    """A recipe's `model` keys, without its own model's name and the fields that this one lacks."""
    known = {x for name in fields_of(body_of(module)) for x in (name, MODEL_ALIASES.get(name))}
    kept = {f"model.{key}": value for key, value in flatten(keys).items() if key in known}
    return dict(with_values({}, kept).get("model", {}))


def _checked(model: Any, task: Any, data: Any, given: dict[str, Any]) -> Own:
    """Each takes the place of a key. One that is given empty leaves `given`."""
    if not isinstance(model, Model | None):
        raise UserError(
            f"model must be a Model, not a {type(model).__name__}; register a linen module, and "
            "then name it in the recipe or pass vit_jax.create(NAME)."
        )
    if not isinstance(task, Task | None):
        raise UserError(
            f"task must be an instance of vit_jax.Objective or vit_jax.Task, not {task!r}."
        )
    if data is not None and not is_data(data):
        raise UserError(
            f"data must map split names to sequences, as in {{'train': pairs}}, and is a "
            f"{type(data).__name__}."
        )
    replaced = {"pretrained": model, "model.model_name": model, "task": task, "dataset": data}
    for key, argument in replaced.items():
        if argument is not None and given.pop(key, None):
            raise UserError(f"{key} would have no effect, because an argument takes its place.")
    return Own(model.to_weights() if model else None, task, data)
