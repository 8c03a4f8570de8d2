"""Carries a head's trained rows over to another list of classes, wherever the names match."""

import dataclasses
import logging
from collections.abc import Sequence
from typing import Any

import numpy as np

from vit_jax import models
from vit_jax.errors import abridged
from vit_jax.models.backbone import is_dense
from vit_jax.models.head import head_layers
from vit_jax.models.params import tree
from vit_jax.weights.labels import known_classes
from vit_jax.weights.weights import Weights

_LOG = logging.getLogger(__name__)


def with_matching_rows(new: Weights, old: Weights, classes: Sequence[str]) -> Weights:
    """Returns `new`, whose head is fresh, with `old`'s rows for the classes that it knows by name.

    A head with a softmax over its classes and a background also keeps the other classes' rows, as
    more `background_rows`. Without them, it would take all their objects for the classes it keeps.
    """
    known = known_classes(classes, old.labels)
    if not known or type(new.module) is not type(old.module) or old.problem != "single_label":
        return new
    module, count = new.module, old.module.num_classes
    others = [row for row in range(count) if row not in known.values()]
    keeps_others = "background_rows" in models.fields_of(module)
    if keeps_others:
        rows = old.module.background_rows + len(others)
        module = models.with_fields(module, background_rows=rows)

    source, params = tree.flatten(old.params), tree.flatten(new.params)
    for name, (axis, groups) in _class_axes(new).items():
        if name not in source or np.ndim(source[name]) != np.ndim(params[name]):
            return new
        trained, fresh = (_by_class(x[name], axis, groups) for x in (source, params))
        if trained.shape[:-1] != fresh.shape[:-1]:  # The head reads other features now.
            return new
        fresh = fresh[..., : len(classes)].copy()
        fresh[..., [*known]] = trained[..., [*known.values()]]
        background = [*range(count, trained.shape[-1])]
        extra = trained[..., others + background if keeps_others and background else background]
        joined = np.concatenate([fresh, extra], axis=-1)
        params[name] = np.moveaxis(joined.reshape(*joined.shape[:-2], -1), -1, axis)
    _LOG.info("Kept the trained rows of %s.", abridged([classes[index] for index in known]))
    return dataclasses.replace(new, module=module, params=tree.nest(params))


def _class_axes(weights: Weights) -> dict[str, tuple[int, int]]:
    """Returns each array's axis of classes, and how many runs of the classes lie along it."""
    module, size = weights.module, None if is_dense(weights.module) else weights.preprocessing.size
    layers = module.class_layers if is_dense(module) else head_layers(module, size)
    shapes = tree.shapes_of(weights.params)
    longer = tree.param_shapes(models.with_fields(module, num_classes=module.num_classes + 1), size)
    growths = {x: np.subtract(longer[x], shapes[x]) for x in shapes if x.startswith(layers)}
    return {name: (int(x.argmax()), int(x.max())) for name, x in growths.items() if x.any()}


def _by_class(array: Any, axis: int, groups: int) -> np.ndarray:
    """Returns an array whose last axis has one run of the classes, such as one anchor's."""
    moved = np.moveaxis(np.asarray(array), axis, -1)
    return moved.reshape(*moved.shape[:-1], groups, -1)
