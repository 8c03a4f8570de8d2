"""Does the work of `vit_jax.load`: reads weights, and then adapts them as the arguments ask."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from vit_jax import models
from vit_jax.errors import UserError
from vit_jax.weights import adapt, dense_start, zero_shot
from vit_jax.weights.sources import read_weights
from vit_jax.weights.weights import Weights


def read_as_asked(
    source: str,
    num_classes: int | None,
    image_size: int | tuple[int, int] | None,
    changes: Mapping[str, Any],
) -> Weights:
    """Returns the weights with the given classes and size. `changes` are `load`'s keywords."""
    overrides = dict(changes)
    labels, preprocessing = overrides.pop("labels", None), overrides.pop("preprocessing", None)
    problem = overrides.pop("problem", None)
    merge_tokens = overrides.pop("merge_tokens", None)
    classes, prompt = overrides.pop("classes", None), overrides.pop("prompt", None)
    if prompt is not None and classes is None:
        raise UserError("A prompt needs the classes whose names go into it.")
    if classes is not None and (num_classes is not None or overrides.get("head")):
        raise UserError("classes makes the head, so it can't go with num_classes or head.")
    if head := overrides.pop("head", None):
        fields = {x: overrides.pop(x) for x in models.head_fields(head) if x in overrides}
    weights = read_weights(source, overrides, preprocessing)
    seen = weights.seen  # A new head or size makes new weights, which have seen the same images.
    if head:
        keep = num_classes in (None, weights.module.num_classes)
        if num_classes is not None:
            fields["num_classes"] = num_classes
        weights = dense_start.with_dense_head(weights, head, fields, seed=0, keep_classes=keep)
    if preprocessing is not None:
        weights = dataclasses.replace(weights, preprocessing=preprocessing)
    if image_size is not None:
        weights = adapt.with_image_size(weights, image_size)
    if num_classes not in (None, weights.module.num_classes):
        weights = adapt.with_new_head(weights, num_classes or 0)
    if classes is not None:
        weights = zero_shot.with_text_head(weights, classes, prompt)
    if labels is not None:
        weights = dataclasses.replace(weights, labels=tuple(labels))
    if problem is not None:
        weights.require_classifier()
        weights = dataclasses.replace(weights, problem=problem)
    return dataclasses.replace(adapt.with_merging(weights, merge_tokens), seen=seen)
