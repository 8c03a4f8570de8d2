"""Parameters, together with everything that gives them their meaning."""

import dataclasses
import functools
import hashlib
import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import traverse_util

from vit_jax import models
from vit_jax.config.preprocessing import GOOGLE_VIT, PVT_AUTHORS, Preprocessing
from vit_jax.errors import UserError
from vit_jax.models.layers import STATISTICS, from_variables

Params = dict[str, Any]
Shape = tuple[int, ...]


@dataclasses.dataclass(frozen=True)
class Weights:
    """A model's architecture and numerics (`module`), parameters, preprocessing and class names.

    BatchNorm's running statistics, if there are any, are the branch `batch_stats` of `params`.
    """

    module: Any  # A `models.Network`.
    params: Params = dataclasses.field(repr=False)
    preprocessing: Preprocessing
    labels: tuple[str, ...] | None = dataclasses.field(default=None, repr=False)

    def __post_init__(self) -> None:
        if self.labels is not None and len(self.labels) != self.module.num_classes:
            raise UserError(
                f"There are {len(self.labels)} label names for {self.module.num_classes} classes."
            )

    @property
    def has_trained_head(self) -> bool:
        """False if the head is absent or zero, as in most ImageNet-21k files."""
        if isinstance(self.module, models.DenseModel):
            return True
        return "head" in self.params and bool(np.any(self.params["head"]["kernel"]))

    def require_classifier(self) -> None:
        """Refuses a dense model."""
        if isinstance(self.module, models.DenseModel):
            raise UserError(
                f"These weights are a {type(self.module).__name__}, and this needs a classifier's."
            )

    def require_trained_head(self) -> None:
        """Refuses weights that can't classify."""
        if not self.has_trained_head:
            fault = "a zeroed head" if "head" in self.params else "no classification head"
            raise UserError(
                f"These weights have {fault}, so they can't classify; fine-tune them first, with "
                "--config=finetune --config.pretrained=SOURCE --config.dataset=DATA."
            )


def fresh_weights(name: str, seed: int, **fields: Any) -> Weights:
    """A named variant, initialised as by its authors, with their preprocessing."""
    module = models.get_model(name, **({"image_size": 224} | fields))
    assert module.image_size is not None
    is_vit = isinstance(getattr(module, "backbone", module), models.VisionTransformer)
    authors = dataclasses.replace(GOOGLE_VIT if is_vit else PVT_AUTHORS, size=module.image_size)
    if isinstance(module, models.DenseModel):
        authors = authors.for_whole_images(module.published_size)
    return Weights(module, fresh_params(module, seed), authors)


def fresh_params(module: models.Network, seed: int) -> Params:
    """A module's parameters, as its authors initialise them."""
    return dict(jax.jit(functools.partial(_init, module))(jax.random.key(seed)))


def parameter_count(shapes: Mapping[str, Shape]) -> int:
    """The number of learned values, which leaves out the running statistics."""
    return sum(math.prod(x) for name, x in shapes.items() if not name.startswith(STATISTICS))


def shapes_of(params: Params) -> dict[str, Shape]:
    """The shape of each parameter, under its `/`-joined name."""
    return {name: np.shape(leaf) for name, leaf in flatten(params).items()}


@functools.lru_cache(maxsize=16)
def param_shapes(module: models.Network) -> Mapping[str, Shape]:
    """The shape of each of a module's parameters, under its `/`-joined name."""
    return shapes_of(jax.eval_shape(functools.partial(_init, module), jax.random.key(0)))


def flatten(params: Params) -> dict[str, Any]:
    """Nested parameters under `/`-joined names."""
    return traverse_util.flatten_dict(params, sep="/")


def nest(flat: Mapping[str, Any]) -> Params:
    """The inverse of `flatten`."""
    return traverse_util.unflatten_dict(dict(flat), sep="/")


def overlaid(params: Params, others: Params) -> Params:
    """The parameters of both, with those of `others` where they share a name."""
    return nest(flatten(params) | flatten(others)) if params else others


def body_digest(params: Params) -> str:
    """A SHA-256 of the names and the values of all the parameters but the head's."""
    digest = hashlib.sha256()
    for name, array in sorted(flatten(params).items()):
        if not name.startswith("head/"):
            digest.update(name.encode())
            digest.update(np.ascontiguousarray(array, np.float32).data)
    return digest.hexdigest()


def _init(module: models.Network, key: jax.Array) -> Params:
    assert module.image_size is not None
    return from_variables(module.init(key, jnp.zeros((1, *module.image_size, 3)), train=False))
