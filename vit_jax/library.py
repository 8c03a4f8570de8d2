"""Defines `vit_jax.train` and `vit_jax.finetune`, which do from Python what the commands do."""

import contextlib
import logging
import os
import time
from collections.abc import Mapping
from typing import Any

from ml_collections import ConfigDict

from vit_jax.config.schema import as_dict, flatten, with_values
from vit_jax.config.settings import MODEL_ALIASES, Settings
from vit_jax.errors import UserError
from vit_jax.finetuning import run as finetuning
from vit_jax.finetuning.planning import Request
from vit_jax.io.console import logging_to_console
from vit_jax.model import Model
from vit_jax.models.backbone import backbone_of
from vit_jax.models.fields import fields_of
from vit_jax.recipes import files
from vit_jax.recipes.changes import plain_value, settings_for
from vit_jax.registry import is_data
from vit_jax.tasks.base import Task
from vit_jax.tasks.start import GIVEN_DATA, GIVEN_MODEL
from vit_jax.training.run_cache import UserObjects
from vit_jax.transfer import run


def train(
    config: str | os.PathLike[str] | ConfigDict | Settings | Mapping[str, Any],
    workdir: str | os.PathLike[str],
    overrides: Mapping[str, Any] | None = None,
    model: Model | None = None,
    task: Task | str | None = None,
    data: Any = None,
) -> dict[str, Any]:
    """Runs or resumes a training run, a sweep or VTAB, and returns what its results.json holds.

    The log goes to standard error, unless the program has set up `logging` itself.

    Args:
      config: what `--config` takes, such as `"small_data:my_net"`, or a `ConfigDict`.
      workdir: the folder for the run's checkpoints, logs and results.
      overrides: other values for some config keys.
      model: the weights to start from, in place of the config's. The object is not changed.
      task: an `Objective` or another `Task`, or its registered name, in place of the usual one.
      data: in place of the key `dataset`, a `Dataset` or a dict from each split's name to a
        sequence of `(image, label)`. An image is an array, a Pillow image, bytes or a path.

    Example:
      >>> results = vit_jax.train("demo", "runs/demo", {"batch": 64})
      >>> results["top1"]
    """
    with _logging():
        given = flatten(overrides or {})
        if isinstance(task, str):
            given["task"], task = task, None
        own = _check_arguments(model, task, data, given)
        is_name = isinstance(config, str | os.PathLike)
        recipe_name = files.shipped_name(str(config)) if is_name else None
        recipe = _as_nested_dict(files.read_recipe(str(config)) if is_name else config)
        if own.weights:
            recipe |= {"pretrained_dir": None, "model_or_filename": None}
            recipe["model"] = _keep_fields_of(recipe.get("model", {}), own.weights.module)
            given["pretrained"] = GIVEN_MODEL
        if data is not None:
            given["dataset"] = GIVEN_DATA
        if own.task:
            recipe["task"] = None
        settings = settings_for(recipe, given, recipe_name, workdir)
        if data is not None and settings.tasks:
            raise UserError("VTAB reads each task's own images, so it takes no data.")
        return run.train(settings, os.fspath(workdir), own)


def finetune(
    data: Any,
    workdir: str | os.PathLike[str],
    changes: Mapping[str, Any] | None = None,
    *,
    model: Model | str | os.PathLike[str] | None = None,
    kind: str | None = None,
    minutes: float | None = None,
) -> dict[str, Any]:
    """Fine-tunes with settings chosen from the data, and returns what results.json holds.

    The same call resumes the run. docs/finetune.md explains the choices.

    Args:
      data: a folder, a file or a data set's name, or any object that `train` takes as its `data`.
      workdir: the folder for the run's files. `vit_jax.load(workdir)` returns the trained model.
      changes: values for config keys, which replace the chosen ones.
      model: the pretrained weights, as a source or a `Model`. By default they are DINOv2's.
      kind: `classification`, `segmentation`, `detection` or `instances`; by default, the data's.
      minutes: how long the whole call should take.

    Example:
      >>> results = vit_jax.finetune("flowers/", "runs/flowers", minutes=5)
      >>> results["top1"], results["intervals"]["top1"]
    """
    started, names = time.monotonic(), str | os.PathLike
    own_data = None if isinstance(data, names) else data
    own_model = None if isinstance(model, names) else model
    with _logging():
        own = _check_arguments(own_model, None, own_data, {})
        source = GIVEN_MODEL if own_model else model
        given = finetuning_keys(
            flatten(changes or {}), data if own_data is None else GIVEN_DATA, source
        )
        request = Request(given, kind, minutes, started)
        return finetuning.finetune(request, os.fspath(workdir), own)


def finetuning_keys(keys: Mapping[str, Any], data: Any, source: Any) -> dict[str, Any]:
    """Returns the user's config keys, with those that name the data and any weights."""
    for key, remedy in {"dataset": "its first argument", "pretrained": "--model"}.items():
        if key in keys:
            raise UserError(f"finetune takes {key} as {remedy}, and not as a config key.")
    named = {"dataset": data} | ({} if source is None else {"pretrained": source})
    return {key: plain_value(value) for key, value in {**keys, **named}.items()}


def _logging() -> contextlib.AbstractContextManager[None]:
    """Shows the log on standard error, unless the program has set up `logging` itself."""
    has_handlers = logging.getLogger("vit_jax").hasHandlers()
    return contextlib.nullcontext() if has_handlers else logging_to_console()


def _as_nested_dict(config: Any) -> dict[str, Any]:
    if isinstance(config, Settings):
        return as_dict(config)
    if isinstance(config, ConfigDict):
        return dict(config.to_dict())
    if not isinstance(config, Mapping):
        raise UserError(
            f"A config is a recipe's name or a ConfigDict, not a {type(config).__name__}."
        )
    return with_values({}, flatten(config))


def _keep_fields_of(keys: Mapping[str, Any], module: Any) -> dict[str, Any]:
    """Returns those of a recipe's `model` keys that are fields of this module's backbone."""
    fields = fields_of(backbone_of(module))
    known = {*fields, *map(MODEL_ALIASES.get, fields)}
    kept = {f"model.{key}": value for key, value in flatten(keys).items() if key in known}
    return dict(with_values({}, kept).get("model", {}))


def _check_arguments(model: Any, task: Any, data: Any, given: dict[str, Any]) -> UserObjects:
    """Checks `train`'s objects, and removes from `given` the empty keys that they replace."""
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
    return UserObjects(model.to_weights() if model else None, task, data)
