"""Parameters, together with everything that gives them their meaning."""

import dataclasses
import hashlib
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from vit_jax import models
from vit_jax.config.preprocessing import Preprocessing
from vit_jax.errors import UserError
from vit_jax.models import backbone
from vit_jax.models.fields import is_plain, size_fields
from vit_jax.models.head import split_head
from vit_jax.models.params.tree import (
    Params,
    drawn_params,
    flatten,
)
from vit_jax.weights.seen import SeenImages

PROBLEMS = ("single_label", "multi_label", "regression")


@dataclasses.dataclass(frozen=True)
class Weights:
    """A model's architecture and numerics (`module`), parameters, preprocessing and class names.

    BatchNorm's running statistics, if there are any, are the branch `batch_stats` of `params`.
    The preprocessing is fitted to the module's input channels.
    `problem` says what a classifier's outputs are: the logits of a softmax (`single_label`), of a
    sigmoid for each class (`multi_label`), or values in their targets' units (`regression`).
    `seen` records the images that they were trained on, if this project trained them.
    """

    module: Any  # A linen module, as `models.backbone` describes it.
    params: Params = dataclasses.field(repr=False)
    preprocessing: Preprocessing
    labels: tuple[str, ...] | None = dataclasses.field(default=None, repr=False)
    problem: str = "single_label"
    seen: SeenImages | None = dataclasses.field(default=None, repr=False, compare=False)

    def __post_init__(self) -> None:
        if self.problem not in PROBLEMS:
            raise UserError(f"The problem is {' or '.join(PROBLEMS)}, not {self.problem!r}.")
        fitted = self.preprocessing.with_channels(backbone.channels_of(self.module))
        object.__setattr__(self, "preprocessing", fitted)
        if self.labels is not None and len(self.labels) != self.module.num_classes:
            raise UserError(
                f"There are {len(self.labels)} label names for {self.module.num_classes} classes."
            )

    @property
    def has_trained_head(self) -> bool:
        """False if the head is absent or zero, as in most ImageNet-21k files."""
        if backbone.is_dense(self.module):
            return True
        if not self._head:  # Another's module may have no array that is shaped by its classes.
            return bool(self.module.num_classes) and not backbone.is_ours(self.module)
        return any(np.any(x) for name, x in self._head.items() if not name.endswith("bias"))

    @property
    def _head(self) -> dict[str, Any]:
        return flatten(split_head(self.module, self.params, self.preprocessing.size)[1])

    def require_classifier(self) -> None:
        """Refuses a dense model."""
        if backbone.is_dense(self.module):
            raise UserError(
                f"These weights are a {type(self.module).__name__}, and this needs a classifier's."
            )

    def require_trained_head(self) -> None:
        """Refuses weights that can't classify."""
        if not self.has_trained_head:
            fault = "a zeroed head" if self._head else "no classification head"
            raise UserError(
                f"These weights have {fault}, so they can't classify; fine-tune them first, with "
                "--config=finetune --config.pretrained=SOURCE --config.dataset=DATA."
            )


def fresh_weights(name: str, seed: int, **fields: Any) -> Weights:
    """A named variant, initialised as by its authors, with their preprocessing."""
    weights = initialised(models.get_model(name, head=fields.pop("head", None)), seed, fields)
    return dataclasses.replace(weights, params=jax.device_put(weights.params))


def initialised(module: Any, seed: int, changes: Mapping[str, Any]) -> Weights:
    """Fresh weights on the host, with some fields changed. Any module takes `image_size`."""
    fields = dict(changes)
    size = fields.pop("image_size", None) or backbone.size_of(module)
    module = models.with_fields(module, **fields | size_fields(module, size))
    size = (size, size) if isinstance(size, int) else size
    authors = dataclasses.replace(backbone.default_preprocessing(module), size=size)
    params = drawn_params(module, seed, authors.size)
    if backbone.is_dense(module):
        authors = authors.for_whole_images(module.published_size)
    return Weights(module, params, authors)


def digest_of(weights: Weights) -> str:
    """A SHA-256 of what decides a model's outputs. A field that is at its default adds nothing."""
    chosen = [
        (field.name, getattr(part, field.name))
        for part in (weights.module, weights.preprocessing)
        for field in dataclasses.fields(part)
        if field.name not in ("precision", "parent", "name")
        and is_plain(getattr(part, field.name))
        and getattr(part, field.name) != field.default
    ]
    facts = body_digest(weights.params, with_head=True), sorted(chosen), weights.labels
    return hashlib.sha256(repr(facts).encode()).hexdigest()


def body_digest(params: Params, *, with_head: bool = False) -> str:
    """A SHA-256 of the parameters' names and values. By default, a layer `head` is left out."""
    digest = hashlib.sha256()
    for name, array in sorted(flatten(params).items()):
        if with_head or not name.startswith("head/"):
            digest.update(name.encode())
            digest.update(np.ascontiguousarray(array, np.float32).data)
    return digest.hexdigest()
