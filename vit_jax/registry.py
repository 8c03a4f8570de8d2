"""`register`: giving a name to a model, a task, an optimizer, some data or a reader of weights."""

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
    """Makes something of your own known by a name, to Python and to the command line.

    A name of your own may be registered again, as when a notebook's cell is run twice.

    Args:
      name: letters, digits and any of `_+.-`.
      thing: one of these, each for the key after it.
        A linen module with the field `num_classes`, called as `module(images, train=...)`:
          `model.model_name`, and `create`. `vit_jax.models.backbone` lists what it may add.
        An `Objective` or another `Task`: `task`.
        A function from a learning rate to an optax optimizer, such as `optax.lion`: `optimizer`.
        An `Augmentation`: `aug.custom`.
        A `Metric`: `metrics`.
        What `train` takes as `data`: `dataset`.
        A subclass of `DenseModel`: `head.name`.
        A `Reader` of weights, which is then asked about every source.
    """
    if not (isinstance(name, str) and re.fullmatch(r"[\w+.-]+", name)):
        raise UserError(f"A name to register has letters, digits and any of _+.-, unlike {name!r}.")
    taken: Collection[str]
    if isinstance(thing, nn.Module):
        table, taken, thing = models.VARIANTS, BUILT_IN, _checked_module(thing)
    else:
        table, taken = _table_for(thing)
    if name in taken:
        raise UserError(f"{name} is one of vit_jax's own names; choose another.")
    table[name] = thing


def is_data(thing: Any) -> bool:
    """Whether it is sequences under the names of splits, or a data set."""
    return isinstance(thing, Mapping) or all(
        hasattr(thing, x) for x in ("split", "evaluation_split")
    )


def _table_for(thing: Any) -> tuple[dict[str, Any], Collection[str]]:
    """Where it belongs, and the names that are taken there."""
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
            "That optimizer has its rate already, so base_lr and the schedule would have no "
            "effect; register a function of the rate, such as optax.lion or "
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
    """`optax.scale_by_adam` would take the rate for a decay, and climb the gradient."""
    try:
        first = next(iter(inspect.signature(function).bind(1.0).arguments))
    except (TypeError, ValueError):
        return False
    if getattr(function, "__module__", "").startswith("optax") and first != "learning_rate":
        return False
    return isinstance(function(1.0), optax.GradientTransformation)


def _checked_module(module: nn.Module) -> nn.Module:
    kind = type(module).__name__
    if is_dense(module):
        raise UserError(f"Register a {kind}'s backbone, and name its head with head.name.")
    if "num_classes" not in (fields := fields_of(module)):
        raise UserError(f"{kind} needs a field num_classes, which a run sets from its data.")
    try:
        inspect.signature(module).bind("images", train=True)
    except TypeError as error:
        raise UserError(f"{kind} must be called as module(images, train=...): {error}.") from error
    module = with_fields(module, **fields)  # Lists become tuples.
    for name, value in fields_of(module).items():
        try:
            hash(value)
        except TypeError:
            raise UserError(
                f"{kind}'s {name} can't be hashed, as `jit` needs; use a tuple or a FrozenDict."
            ) from None
    return module
