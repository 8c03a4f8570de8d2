"""Makes a segmenter or a detector from other weights, and logs which layers were kept."""

import dataclasses
import logging
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from vit_jax import models
from vit_jax.errors import UserError, abridged
from vit_jax.models.params import tree
from vit_jax.weights.weights import Weights, backbone_digest

_LOG = logging.getLogger(__name__)


def with_dense_head(
    weights: Weights, head: str, fields: Mapping[str, Any], *, seed: int, keep_classes: bool
) -> Weights:
    """Puts the dense head called `head`, with its `fields`, on the weights' backbone.

    New layers start from `seed`. Weights that have this head already keep it, though the layers
    that depend on the classes start afresh unless `keep_classes` is true.
    """
    old, preprocessing = weights.module, weights.preprocessing
    if type(old) is models.HEADS.get(head):
        module, source = models.with_fields(old, **fields), tree.flatten(weights.params)
        if not keep_classes:
            if "background_rows" in models.fields_of(module):
                module = models.with_fields(module, background_rows=1)
            source = {x: y for x, y in source.items() if not x.startswith(module.class_layers)}
    else:
        is_dense, variables = isinstance(old, models.DenseModel), tree.as_variables(weights.params)
        module = models.with_head(old.backbone if is_dense else old, head)
        module = models.with_fields(module, **fields)
        backbone = {
            collection: {"backbone": arrays.get("backbone", {}) if is_dense else arrays}
            for collection, arrays in variables.items()
        }
        source = tree.flatten(tree.from_variables(backbone))
        preprocessing = preprocessing.for_whole_images(module.published_size)

    shapes = tree.param_shapes(module)
    kept = {name: source[name] for name in shapes if name in source}
    if wrong := [name for name in kept if np.shape(kept[name]) != shapes[name]]:
        raise UserError(f"With {dict(fields)}, the weights' {abridged(wrong, 3)} do not fit.")
    new = {name: shape for name, shape in shapes.items() if name not in kept}
    loaded = tree.parameter_count({name: shapes[name] for name in kept})
    _LOG.info("Loaded %s parameters, in %s.", f"{loaded:,}", _layers(kept, 1))
    if unused := source.keys() - kept.keys():
        _LOG.info("Left out %s.", _layers(sorted(unused), 2))
    if new:
        _LOG.info("Made %s new ones, in %s.", f"{tree.parameter_count(new):,}", _layers(new, 2))
        kept = tree.flatten(tree.init_params(module, seed)) | kept
    labels = weights.labels if keep_classes and type(old) is type(module) else None
    return Weights(module, tree.nest(kept), preprocessing, labels)


def with_limits(weights: Weights, short: int | None, aspect: float | None = None) -> Weights:
    """Sets a dense model's image size: the short side, and the longest as `aspect` times that."""
    old_short, old_long = weights.preprocessing.size
    short = short or old_short
    limits = (short, round(short * (aspect or old_long / old_short)))
    size = limits if weights.preprocessing.exact_size else (min(limits), max(limits))
    preprocessing = dataclasses.replace(weights.preprocessing, size=size)
    return dataclasses.replace(weights, preprocessing=preprocessing)


def dense_backbone_digest(params: tree.Params) -> str:
    """Returns a digest of a dense model's backbone, with its running statistics."""
    variables = tree.as_variables(params)
    return backbone_digest({name: x.get("backbone", {}) for name, x in variables.items()})


def _layers(names: Iterable[str], depth: int) -> str:
    """Lists the layers that some parameters are in, by the first `depth` parts of their names."""
    parts = (name.removeprefix(f"{tree.STATISTICS}/").split("/")[:depth] for name in names)
    return abridged([*dict.fromkeys("/".join(part) for part in parts)], 4)
