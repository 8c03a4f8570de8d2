"""Making a dense model from other weights, and logging what was kept."""

import dataclasses
import logging
from collections.abc import Mapping
from typing import Any

import numpy as np

from vit_jax import models
from vit_jax.errors import UserError, abridged
from vit_jax.models.params import tree as trees
from vit_jax.models.params.tree import STATISTICS, as_variables, from_variables
from vit_jax.weights.weights import Weights

_LOG = logging.getLogger(__name__)


def with_dense_head(
    weights: Weights, head: str, fields: Mapping[str, Any], *, seed: int, keep_classes: bool
) -> Weights:
    """Keeps a classifier's body, or another kind of dense model's backbone.

    From a model with the same head it keeps everything, except perhaps the layers for the classes.
    """
    old, preprocessing = weights.module, weights.preprocessing
    if type(old) is models.HEADS.get(head):
        module, source = models.with_fields(old, **fields), trees.flatten(weights.params)
        if not keep_classes:
            source = {x: y for x, y in source.items() if not x.startswith(module.class_layers)}
    else:
        is_dense, variables = isinstance(old, models.DenseModel), as_variables(weights.params)
        module = models.with_head(old.backbone if is_dense else old, head)
        module = models.with_fields(module, **fields)
        bodies = {
            x: tree.get("backbone", {}) if is_dense else tree for x, tree in variables.items()
        }
        source = trees.flatten(from_variables({x: {"backbone": y} for x, y in bodies.items()}))
        preprocessing = preprocessing.for_whole_images(module.published_size)

    shapes = trees.param_shapes(module)
    kept = {name: source[name] for name in shapes if name in source}
    if wrong := [name for name in kept if np.shape(kept[name]) != shapes[name]]:
        raise UserError(f"With {dict(fields)}, the weights' {abridged(wrong, 3)} do not fit.")
    new = {name: shape for name, shape in shapes.items() if name not in kept}
    loaded = trees.parameter_count({name: shapes[name] for name in kept})
    _LOG.info("Loaded %s parameters, in %s.", f"{loaded:,}", _layers(kept, 1))
    if unused := source.keys() - kept.keys():
        _LOG.info("Left out %s.", _layers(sorted(unused), 2))
    if new:
        _LOG.info("Made %s new ones, in %s.", f"{trees.parameter_count(new):,}", _layers(new, 2))
        kept = trees.flatten(trees.drawn_params(module, seed)) | kept
    labels = weights.labels if keep_classes and type(old) is type(module) else None
    return Weights(module, trees.nest(kept), preprocessing, labels)


def with_limits(weights: Weights, short: int | None, aspect: float | None = None) -> Weights:
    """Sets the short side of the images, and the longest side as a multiple of it."""
    old_short, old_long = weights.preprocessing.size
    short = short or old_short
    limits = (short, round(short * (aspect or old_long / old_short)))
    return dataclasses.replace(
        weights,
        preprocessing=dataclasses.replace(weights.preprocessing, size=(min(limits), max(limits))),
    )


def _layers(names: Any, depth: int) -> str:
    parts = (name.removeprefix(f"{STATISTICS}/").split("/")[:depth] for name in names)
    return abridged([*dict.fromkeys("/".join(part) for part in parts)], 4)
