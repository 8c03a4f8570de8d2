"""`Weights`: a model's parameters, together with everything that is needed to use them."""

import dataclasses
import hashlib
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import jax
import numpy as np

from vit_jax import models
from vit_jax.config.preprocessing import Preprocessing
from vit_jax.errors import UserError
from vit_jax.models import backbone
from vit_jax.models.fields import is_plain, size_fields
from vit_jax.models.head import split_head
from vit_jax.models.params.tree import Params, flatten, init_params
from vit_jax.weights.seen import SeenImages

PROBLEMS = ("single_label", "multi_label", "regression")


class TextEncoder(Protocol):
    """The text tower of an image-text model. A logit is `scale` times a cosine, plus `bias`."""

    scale: float
    bias: float
    has_sigmoid: bool

    def embed(self, texts: str | Sequence[str]) -> np.ndarray:
        """Returns a vector of length 1 for each text."""


class Text(NamedTuple):
    """A text encoder, and the prompts from which it has computed the weights' head, if it has."""

    encoder: TextEncoder
    prompts: tuple[str, ...] = ()


@dataclasses.dataclass(frozen=True)
class Weights:
    """A model as plain data. Readers return one, and training and the exports take one.

    Attributes:
      module: the linen module, whose fields hold the architecture and its numerics.
      params: its nested parameters. BatchNorm's running statistics are the branch `batch_stats`.
      preprocessing: how to resize and normalise images. It is fitted to the module's channels.
      labels: the name of each output, if they are known.
      problem: what a classifier's outputs are: the logits of a softmax (`single_label`), of a
        sigmoid for each class (`multi_label`), or values in their targets' units (`regression`).
      seen: the images that the model was trained on, if this project trained it.
      text: the text side of a published CLIP or SigLIP. No workdir or export keeps it.

    Example:
      module = vit_jax.models.get_model("ViT-S_16", num_classes=2)
      params = module.init(jax.random.key(0), np.zeros((1, 224, 224, 3)), train=False)["params"]
      model = vit_jax.Model(Weights(module, params, Preprocessing(), labels=("cat", "dog")))
    """

    module: Any
    params: Params = dataclasses.field(repr=False)
    preprocessing: Preprocessing
    labels: tuple[str, ...] | None = dataclasses.field(default=None, repr=False)
    problem: str = "single_label"
    seen: SeenImages | None = dataclasses.field(default=None, repr=False, compare=False)
    text: Text | None = dataclasses.field(default=None, repr=False, compare=False)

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
        """Whether the head is present and not all zeros. In most ImageNet-21k files it is not."""
        if backbone.is_dense(self.module):
            return True
        if not self._head:  # A user's module may have no array that is shaped by its classes.
            return bool(self.module.num_classes) and not backbone.has_built_in_class(self.module)
        return any(np.any(x) for name, x in self._head.items() if not name.endswith("bias"))

    @property
    def _head(self) -> dict[str, Any]:
        return flatten(split_head(self.module, self.params, self.preprocessing.size)[1])

    def require_classifier(self) -> None:
        """Raises `UserError` if these are the weights of a segmenter or a detector."""
        if backbone.is_dense(self.module):
            raise UserError(
                f"These weights are a {type(self.module).__name__}, and this needs a classifier's. "
                "To train them, use a recipe for segmentation or detection."
            )

    def require_trained_head(self) -> None:
        """Raises `UserError` unless `has_trained_head` is true."""
        if self.text and not self.has_trained_head:
            raise UserError(
                "These weights classify by text, so name the classes, as in --classes=cat,dog or "
                "vit_jax.load(SOURCE, classes=['cat', 'dog'])."
            )
        if not self.has_trained_head:
            fault = "a zeroed head" if self._head else "no classification head"
            raise UserError(
                f"These weights have {fault}, so they can't classify; fine-tune them first, with "
                "`vit-jax finetune DATA --model=SOURCE --workdir=DIR`."
            )


def fresh_weights(name: str, seed: int, **fields: Any) -> Weights:
    """Returns random weights for a named variant, on the default device."""
    weights = initialise_weights(
        models.get_model(name, head=fields.pop("head", None)), seed, fields
    )
    return dataclasses.replace(weights, params=jax.device_put(weights.params))


def initialise_weights(module: Any, seed: int, changes: Mapping[str, Any]) -> Weights:
    """Returns random weights on the host. `changes` set the module's fields and `image_size`."""
    fields = dict(changes)
    size = fields.pop("image_size", None) or backbone.size_of(module)
    module = models.with_fields(module, **fields | size_fields(module, size))
    size = (size, size) if isinstance(size, int) else size
    preprocessing = dataclasses.replace(backbone.default_preprocessing(module), size=size)
    params = init_params(module, seed, preprocessing.size)
    if backbone.is_dense(module):
        preprocessing = preprocessing.for_whole_images(module.published_size)
    return Weights(module, params, preprocessing)


def digest_of(weights: Weights) -> str:
    """Returns a SHA-256 of what decides a model's outputs. Fields at their defaults don't count."""
    chosen = [
        (field.name, getattr(part, field.name))
        for part in (weights.module, weights.preprocessing)
        for field in dataclasses.fields(part)
        if field.name not in ("precision", "parent", "name")
        and is_plain(getattr(part, field.name))
        and getattr(part, field.name) != field.default
    ]
    facts = backbone_digest(weights.params, with_head=True), sorted(chosen), weights.labels
    return hashlib.sha256(repr(facts).encode()).hexdigest()


def backbone_digest(params: Params, *, with_head: bool = False) -> str:
    """Returns a SHA-256 of the parameters' names and values, by default without the head's."""
    digest = hashlib.sha256()
    for name, array in sorted(flatten(params).items()):
        if with_head or not name.startswith("head/"):
            digest.update(name.encode())
            digest.update(np.ascontiguousarray(array, np.float32).data)
    return digest.hexdigest()
