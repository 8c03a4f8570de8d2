"""Defines `vit_jax.register`, which gives a name to a user's own model, task, data and so on."""

import inspect
import re
from collections.abc import Collection, Mapping
from typing import Any

import flax.linen as nn
import optax

from vit_jax import models
from vit_jax.config.settings import BUILT_IN_OPTIMIZERS
from vit_jax.data import datasets
from vit_jax.data.augment import custom as augmentations
from vit_jax.errors import UserError
from vit_jax.metrics import custom as metrics
from vit_jax.models.backbone import is_dense
from vit_jax.models.fields import fields_of, with_fields
from vit_jax.models.variants import BUILT_IN
from vit_jax.optim import optimizer
from vit_jax.weights import sources
from vit_jax.weights.reader import Reader

_BUILT_IN_HEADS = frozenset(models.HEADS)


def register(name: str, thing: Any) -> None:
    """Gives a name to something of your own, so that configs and the command line can use it.

    You may register one of your own names again, as when a notebook's cell is run twice.

    Args:
      name: letters, digits and any of `_+.-`.
      thing: what the name stands for. Its type decides which config key accepts the name.
        `model.model_name`: a linen module with the field `num_classes`, which is called as
          `module(images, train=...)`. `vit_jax.models.backbone` lists what else it may offer.
        `task`: an `Objective` or another `Task`.
        `optimizer`: a function from a learning rate to an Optax optimizer.
        `aug.custom`: an `Augmentation`.
        `metrics`: a `Metric`.
        `dataset`: what `train` takes as `data`.
        `head.name`: a subclass of `DenseModel`.
        A `Reader` of a format of weights needs no key; it is asked about every source.

    Example:
      >>> vit_jax.register("lion", optax.lion)
      >>> vit_jax.train("demo", "runs/lion", {"optimizer": "lion"})
    """
    if not (isinstance(name, str) and re.fullmatch(r"[\w+.-]+", name)):
        raise UserError(f"A name to register has letters, digits and any of _+.-, unlike {name!r}.")
    taken: Collection[str]
    if isinstance(thing, nn.Module):
        table, taken, thing = models.VARIANTS, BUILT_IN, _check_module(thing)
    else:
        table, taken = _find_table(thing)
    if name in taken:
        raise UserError(f"{name} is one of vit_jax's own names; choose another.")
    table[name] = thing


def is_data(thing: Any) -> bool:
    """Returns whether an object is a data set, or a mapping from names of splits to sequences."""
    is_dataset = hasattr(thing, "split") and hasattr(thing, "evaluation_split")
    return is_dataset or isinstance(thing, Mapping)


def _find_table(thing: Any) -> tuple[dict[str, Any], Collection[str]]:
    """Returns the table that an object is registered in, and the built-in names there."""
    from vit_jax.tasks import base, table  # They take a second to import, and a model needs none.
    from vit_jax.tasks.classification.task import PROBLEMS

    if isinstance(thing, type):
        if is_dense(thing):
            return models.HEADS, _BUILT_IN_HEADS
        raise UserError(f"Register an instance, such as {thing.__name__}(...), and not its class.")
    if isinstance(thing, base.Task):
        return table.TASKS, table.BUILT_IN
    if isinstance(thing, augmentations.Augmentation):
        return augmentations.REGISTERED, ()
    if isinstance(thing, metrics.Metric):
        usual = [name for problem in PROBLEMS.values() for name in problem.score_names]
        return metrics.REGISTERED, ("examples", "skipped", *usual)
    if is_data(thing):
        return datasets.REGISTERED, ("digits", "tfds")
    if isinstance(thing, Reader):
        return sources.REGISTERED, ()
    if isinstance(thing, optax.GradientTransformation):
        raise UserError(
            "That optimizer has its learning rate already, so base_lr and the schedule would have "
            "no effect; register a function of the rate, such as optax.lion or "
            "lambda lr: optax.sgd(lr, 0.8)."
        )
    if callable(thing) and _makes_optimizer(thing):
        return optimizer.REGISTERED, BUILT_IN_OPTIMIZERS
    raise UserError(
        f"A {type(thing).__name__} can't be registered; it is not a linen module, a task, an "
        "augmentation, a metric, a function from a learning rate to an optax optimizer, data or a "
        "reader of weights."
    )


def _makes_optimizer(function: Any) -> bool:
    """Returns whether a function makes an Optax optimizer from a learning rate."""
    try:
        first = next(iter(inspect.signature(function).bind(1.0).arguments))
    except (TypeError, ValueError):
        return False
    # `optax.scale_by_adam` would take the learning rate for its decay, and climb the gradient.
    if getattr(function, "__module__", "").startswith("optax") and first != "learning_rate":
        return False
    return isinstance(function(1.0), optax.GradientTransformation)


def _check_module(module: nn.Module) -> nn.Module:
    """Returns the module with tuples for its lists, or raises if a run could not use it."""
    kind = type(module).__name__
    if is_dense(module):
        raise UserError(f"Register a {kind}'s backbone, and name its head with head.name.")
    if "num_classes" not in (fields := fields_of(module)):
        raise UserError(f"{kind} needs a field num_classes, which a run sets from its data.")
    try:
        inspect.signature(module).bind("images", train=True)
    except TypeError as error:
        raise UserError(f"{kind} must be called as module(images, train=...): {error}.") from error
    module = with_fields(module, **fields)
    for name, value in fields_of(module).items():
        try:
            hash(value)
        except TypeError:
            raise UserError(
                f"{kind}'s {name} can't be hashed, as `jit` needs; use a tuple or a FrozenDict."
            ) from None
    return module
