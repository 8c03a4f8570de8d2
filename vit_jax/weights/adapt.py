"""Adapts weights to another image size, other classes or other fields, and logs each change."""

import dataclasses
import logging
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from vit_jax import models
from vit_jax.errors import UserError, abridged
from vit_jax.models.backbone import (
    backbone_of,
    channels_of,
    has_built_in_class,
    is_dense,
    is_resizable,
    size_of,
)
from vit_jax.models.fields import is_built_in, size_fields
from vit_jax.models.head import Scaling, scaled_head, split_head
from vit_jax.models.params import tree
from vit_jax.models.params.tree import flatten, nest
from vit_jax.ops.positions import resize_patches, resize_table
from vit_jax.weights import dense_start
from vit_jax.weights.description import describe_type
from vit_jax.weights.weights import Weights

_LOG = logging.getLogger(__name__)


def with_image_size(weights: Weights, image_size: int | tuple[int, int]) -> Weights:
    """Returns the weights for images of another size, with their position tables resized."""
    old = weights.module
    if is_dense(old):  # A dense model resizes its tables as it runs.
        if np.min(image_size) < 1:
            raise UserError(f"image_size must be positive, not {image_size}.")
        if isinstance(image_size, int):
            return dense_start.with_limits(weights, image_size)
        return dense_start.with_limits(weights, min(image_size), max(image_size) / min(image_size))
    if not is_resizable(old):
        size = (image_size, image_size) if isinstance(image_size, int) else image_size
        preprocessing = dataclasses.replace(weights.preprocessing, size=size)
        module = models.with_fields(old, **size_fields(old, size))
        weights = dataclasses.replace(weights, module=module, preprocessing=preprocessing)
        return _check_shapes(weights, {"image_size": size})
    new = models.with_fields(old, image_size=image_size)
    if getattr(old, "merge_tokens", 0) and new.image_size != old.image_size:
        _LOG.warning("merge_tokens=%d was chosen for another image size.", old.merge_tokens)
    preprocessing = dataclasses.replace(weights.preprocessing, size=new.image_size)
    params = _resize_tables(flatten(weights.params), old, new)
    meaning = preprocessing, weights.labels, weights.problem
    weights = Weights(new, nest(params), *meaning, text=weights.text)
    return weights if is_built_in(new) else _check_shapes(weights, {"image_size": new.image_size})


def for_fine_tuning_at(weights: Weights, side: int) -> Weights:
    """Returns a classifier for square images of this side, by way of its own size if it shrinks.

    DINOv2 stores its positions for 518 px, but was trained mostly on their resampling for 224 px.
    Other resamplings meet noisy rows: at 126 px, a probe on CIFAR-100 loses six points by them.
    """
    used = weights.preprocessing.size
    if side < min(used) and min(used) < min(size_of(weights.module, used)):
        weights = with_image_size(weights, used)
    return with_image_size(weights, side)


def with_overrides(weights: Weights, fields: Mapping[str, Any]) -> Weights:
    """Sets the module's fields. Only `in_channels` and `patch_size` change the parameters."""
    weights = _with_channels(weights, fields.get("in_channels"))
    weights = _with_patch_size(weights, fields.get("patch_size"))
    module = models.with_fields(weights.module, **fields)
    return _check_shapes(dataclasses.replace(weights, module=module), fields) if fields else weights


def load_into_variant(
    weights: Weights, name: str, overrides: Mapping[str, Any], seed: int
) -> Weights:
    """Moves weights into the registered model `name`, whose extra layers start from `seed`.

    A field that the registered model leaves at its default keeps the weights' value.
    """
    variant = models.get_model(name)
    defaults = {field.name: field.default for field in dataclasses.fields(variant)}
    chosen = {
        field: value
        for field, value in models.fields_of(variant).items()
        if field not in ("num_classes", "image_size") and value != defaults[field]
    } | dict(overrides)
    weights = _with_channels(weights, chosen.get("in_channels"))
    weights = _with_patch_size(weights, overrides.get("patch_size"))
    old = weights.module
    if not (is_built_in(old) and isinstance(variant, type(old))):
        if describe_type(backbone_of(old)) != describe_type(variant):
            raise UserError(
                f"The weights are a {describe_type(backbone_of(old))}, and {name} is a "
                f"{describe_type(variant)}; name one of the two."
            )
        backbone = models.with_fields(backbone_of(old), **chosen)
        module = models.with_fields(old, backbone=backbone) if is_dense(old) else backbone
        return _check_shapes(dataclasses.replace(weights, module=module), chosen)
    module = models.with_fields(variant, **models.fields_of(old) | chosen)
    stored, shapes = flatten(weights.params), tree.param_shapes(module, weights.preprocessing.size)
    if wrong := [x for x in stored if x in shapes and np.shape(stored[x]) != shapes[x]]:
        raise UserError(f"The weights' {abridged(wrong, 3)} do not fit {name}.")
    if unused := [x for x in stored if x not in shapes]:
        _LOG.warning("%s has no place for the weights' %s.", name, abridged(unused, 3))
    if new := [x for x in shapes if x not in stored]:
        _LOG.info("Made %s's %s, which the weights lack.", name, abridged(new, 3))
        stored = flatten(tree.init_params(module, seed, weights.preprocessing.size)) | stored
    return dataclasses.replace(weights, module=module, params=nest({x: stored[x] for x in shapes}))


def with_new_head(weights: Weights, num_classes: int, *, keep_pre_logits: bool = False) -> Weights:
    """Replaces the head with zeros and, as the ViT paper does, drops `pre_logits`.

    A dense model or a user's module gets its own initial head instead of zeros.
    """
    if num_classes < 0:
        raise UserError(f"num_classes can't be negative, and is {num_classes}.")
    module, size = weights.module, weights.preprocessing.size
    if is_dense(module):
        head = models.head_name(module) or ""
        fields = {"num_classes": num_classes}
        return dense_start.with_dense_head(weights, head, fields, seed=0, keep_classes=False)
    params, old_head = split_head(module, weights.params, size)
    if old_head:
        _LOG.info("Dropped the head, which had %d classes.", module.num_classes)
    is_vit = isinstance(module, models.VisionTransformer)
    if is_vit and not keep_pre_logits and params.pop("pre_logits", None):
        _LOG.info("Dropped pre_logits.")
        module = models.with_fields(module, representation_size=None)
    module = models.with_fields(module, num_classes=num_classes)
    if not has_built_in_class(module):
        params = tree.merge_params(tree.init_params(module, 0, size), params)
    elif num_classes:
        params["head"] = {
            "kernel": np.zeros((module.head_inputs, num_classes), np.float32),
            "bias": np.full(num_classes, module.head_bias_init if is_vit else 0.0, np.float32),
        }
    if num_classes:
        _LOG.info("Made a new head for %d classes.", num_classes)
    weights = Weights(module, params, weights.preprocessing)
    return (
        weights
        if has_built_in_class(module)
        else _check_shapes(weights, {"num_classes": num_classes})
    )


def with_merging(weights: Weights, count: int | None) -> Weights:
    """Makes a ViT merge `count` tokens in each block. None leaves the weights as they are."""
    module = weights.module
    if isinstance(module, models.VisionTransformer) and count is not None:
        blocks = module.merge_blocks if count else ()
        if blocks:
            _LOG.info("Only the blocks %s merge tokens; merge_blocks says which.", blocks)
        module = models.with_fields(module, merge_tokens=count, merge_blocks=blocks)
        return dataclasses.replace(weights, module=module)
    if count:
        raise UserError(f"merge_tokens is for a ViT, and this is a {type(module).__name__}.")
    return weights


def with_scaled_head(weights: Weights, scaling: Scaling) -> Weights:
    """Folds a scaling of the outputs, such as a calibration's temperature, into the head."""
    head = scaled_head(weights.module, weights.params, weights.preprocessing.size, scaling)
    return dataclasses.replace(weights, params=tree.merge_params(weights.params, head))


def _resize_tables(params: dict[str, Any], old: Any, new: Any) -> dict[str, Any]:
    """Resizes the position tables in flat `params` from module `old`'s grids to `new`'s."""
    stored = old.position_grids(old.image_size)
    rule = getattr(old, "position_resize", None)  # A module with no tables may lack the field.
    for name, grid in new.position_grids(new.image_size).items():
        if grid != stored[name]:
            resize = jax.jit(resize_table, static_argnums=(1, 2, 3))
            params[name] = np.asarray(resize(params[name], stored[name], grid, rule))
            _LOG.info("Resized %s from %dx%d to %dx%d (%s).", name, *stored[name], *grid, rule)
    return params


def _with_channels(weights: Weights, channels: int | None) -> Weights:
    """Converts the first kernel of RGB weights to another number of channels, as timm does."""
    old, params = weights.module, flatten(weights.params)
    if channels is None or channels == 3 or channels_of(old) != 3:
        return weights
    module = models.with_fields(old, in_channels=channels)
    for name in tree.input_kernels(old, None if is_dense(old) else weights.preprocessing.size):
        if np.ndim(params[name]) == 4 and channels == 1:
            params[name] = np.sum(params[name], axis=2, keepdims=True)
            _LOG.info("Summed %s over red, green and blue, for grey images.", name)
        elif np.ndim(params[name]) == 4:
            params[name] = np.take(params[name], np.arange(channels) % 3, axis=2) * (3 / channels)
            _LOG.info("Repeated %s's red, green and blue over %d channels.", name, channels)
    return dataclasses.replace(weights, module=module, params=nest(params))


def _with_patch_size(weights: Weights, size: Any) -> Weights:
    """Resizes a ViT's patch kernel, as FlexiViT and timm do. The image size stays the same."""
    old, params = weights.module, flatten(weights.params)
    if size is None or not (isinstance(old, models.VisionTransformer) and is_built_in(old)):
        return weights
    new = models.with_fields(old, patch_size=size)
    if new.patch_size == old.patch_size:
        return weights
    # A kernel takes the position table's filter, but never with aligned corners or a crop.
    rule = old.position_resize.replace("corners", "aliased").replace("crop", "bicubic_aliased")
    params["embedding/kernel"] = resize_patches(params["embedding/kernel"], new.patch_size, rule)
    _LOG.info("Resized the patches from %dx%d to %dx%d.", *old.patch_size, *new.patch_size)
    sized = (models.with_fields(x, image_size=size_of(x)) for x in (old, new))
    return dataclasses.replace(weights, module=new, params=nest(_resize_tables(params, *sized)))


def _check_shapes(weights: Weights, changes: Mapping[str, Any]) -> Weights:
    """Returns the weights, or raises if their shapes don't fit the module after `changes`."""
    wanted = tree.param_shapes(weights.module, weights.preprocessing.size)
    given = tree.shapes_of(weights.params)
    if wrong := [name for name in {**wanted, **given} if wanted.get(name) != given.get(name)]:
        raise UserError(
            f"The weights' arrays do not fit a model with {changes}: {abridged(wrong, 3)}."
        )
    return weights
