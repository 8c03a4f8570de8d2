"""Fitting weights to another image size or other classes. Each change is logged."""

import dataclasses
import logging

import jax
import numpy as np

from vit_jax import models
from vit_jax.checkpoints import dense_start
from vit_jax.checkpoints.weights import Weights, flatten, nest
from vit_jax.errors import UserError
from vit_jax.ops.positions import resize_table

_LOG = logging.getLogger(__name__)


def with_image_size(weights: Weights, image_size: int | tuple[int, int]) -> Weights:
    """Resizes the position tables, by the rule that the weights came with."""
    old = weights.module
    if isinstance(old, models.DenseModel):  # It resizes its tables to each canvas.
        if np.min(image_size) < 1:
            raise UserError(f"image_size must be positive, not {image_size}.")
        if isinstance(image_size, int):
            return dense_start.with_limits(weights, image_size)
        return dense_start.with_limits(weights, min(image_size), max(image_size) / min(image_size))
    new = models.with_fields(old, image_size=image_size)
    assert old.image_size is not None and new.image_size is not None
    preprocessing = dataclasses.replace(weights.preprocessing, size=new.image_size)
    params, stored = flatten(weights.params), old.position_grids(old.image_size)
    for name, grid in new.position_grids(new.image_size).items():
        if grid != stored[name]:
            rule = old.position_resize
            resize = jax.jit(resize_table, static_argnums=(1, 2, 3))
            params[name] = np.asarray(resize(params[name], stored[name], grid, rule))
            _LOG.info("Resized %s from %dx%d to %dx%d (%s).", name, *stored[name], *grid, rule)
    return Weights(new, nest(params), preprocessing, weights.labels)


def with_new_head(weights: Weights, num_classes: int, *, keep_pre_logits: bool = False) -> Weights:
    """Gives the model a zero head. As in the ViT paper, `pre_logits` goes with the old one."""
    if num_classes < 0:
        raise UserError(f"num_classes can't be negative, and is {num_classes}.")
    module, params = weights.module, dict(weights.params)
    if isinstance(module, models.DenseModel):
        head = next(name for name, kind in models.HEADS.items() if isinstance(module, kind))
        fields = {"num_classes": num_classes}
        return dense_start.with_dense_head(weights, head, fields, seed=0, keep_classes=False)
    if params.pop("head", None):
        _LOG.info("Dropped the head, which had %d classes.", module.num_classes)
    if not keep_pre_logits and params.pop("pre_logits", None):
        _LOG.info("Dropped pre_logits.")
        module = models.with_fields(module, representation_size=None)
    module = models.with_fields(module, num_classes=num_classes)
    if num_classes:
        bias = module.head_bias_init if isinstance(module, models.VisionTransformer) else 0.0
        params["head"] = {
            "kernel": np.zeros((module.head_inputs, num_classes), np.float32),
            "bias": np.full(num_classes, bias, np.float32),
        }
        _LOG.info("Made a new head for %d classes.", num_classes)
    return Weights(module, params, weights.preprocessing)
