"""A model that is ready to use: `load` published weights, or `create` fresh ones."""

import dataclasses
import functools
import itertools
import math
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from vit_jax import models
from vit_jax.checkpoints import adapt
from vit_jax.checkpoints.weights import (
    Params,
    Weights,
    fresh_weights,
    param_shapes,
    parameter_count,
    shapes_of,
)
from vit_jax.config.preprocessing import Preprocessing
from vit_jax.data import crops, listing
from vit_jax.data.decode import Pixels, UnreadableImageError, read_image
from vit_jax.data.device import to_model_input
from vit_jax.errors import UserError
from vit_jax.models.layers import as_variables
from vit_jax.ops import attention, hardware

PathLike = str | os.PathLike[str]
Images = Float[Array | np.ndarray, "batch height width 3"]

_LARGEST_BATCH = 32


class Model:
    """An image classifier, with its preprocessing and class names.

    Attributes:
      module: the linen module.
      variables: its variables, as in `module.apply(variables, images, train=False)`.
      preprocessing: how its images are resized and normalised.
      labels: each output's name, or None if the weights have none.
    """

    def __init__(self, weights: Weights) -> None:
        self.module: models.Classifier = weights.module
        self.variables: dict[str, Params] = as_variables(jax.device_put(weights.params))
        self.preprocessing: Preprocessing = weights.preprocessing
        self.labels: tuple[str, ...] | None = weights.labels

    def __repr__(self) -> str:
        return f"<Model: {_architecture(self.module, self.variables['params'])}>"

    def __call__(self, images: Images) -> Float[Array, "batch classes"]:
        """Logits for normalised images of any size. With no head, what a head would read."""
        return _apply(self.module, "__call__", self.variables, images)

    def features(self, images: Images) -> list[Float[Array, "batch rows columns width"]]:
        """Feature maps, from fine to coarse. `module.strides` has their strides."""
        return _apply(self.module, "features", self.variables, images)

    def predict(self, files: PathLike | Iterable[PathLike], top_k: int = 5) -> list[dict[str, Any]]:
        """Classifies image files, and the images under folders.

        Returns:
          For each image, `file` and `predictions`: the likeliest classes, best first, each with
          its `index`, `label` and `probability`.
        """
        paths = listing.expand([files] if isinstance(files, str | os.PathLike) else files)
        return list(self.predict_each(paths, top_k))

    def predict_each(
        self,
        paths: Sequence[Path],
        top_k: int = 5,
        on_unreadable: Callable[[UnreadableImageError], None] | None = None,
    ) -> Iterator[dict[str, Any]]:
        """As `predict`, but as results come. With `on_unreadable`, bad images are passed over."""
        weights = Weights(self.module, self.variables["params"], self.preprocessing)
        weights.require_trained_head()
        if top_k < 1:
            raise UserError(f"top_k must be at least 1, not {top_k}.")
        # Batches of one size need one compilation, and of even sizes little padding.
        size = math.ceil(len(paths) / math.ceil(len(paths) / _LARGEST_BATCH)) if paths else 1
        readable = self._read(paths, on_unreadable)
        while group := list(itertools.islice(readable, size)):
            images = np.zeros((size, *self.preprocessing.size, 3), np.uint8)
            images[: len(group)] = [pixels for _, pixels in group]
            logits = self(to_model_input(jnp.asarray(images), None, self.preprocessing))
            for (path, _), row in zip(group, np.asarray(jax.nn.softmax(logits)), strict=False):
                yield {"file": str(path), "predictions": self._likeliest(row, top_k)}

    def _read(
        self, paths: Sequence[Path], on_unreadable: Callable[[UnreadableImageError], None] | None
    ) -> Iterator[tuple[Path, Pixels]]:
        def read(path: Path) -> Pixels:
            view = crops.evaluation_view(read_image(path), self.preprocessing)
            return crops.render(view, self.preprocessing)

        with ThreadPoolExecutor(os.cpu_count()) as pool:
            for first in range(0, len(paths), _LARGEST_BATCH):
                group = paths[first : first + _LARGEST_BATCH]
                for path, future in [(path, pool.submit(read, path)) for path in group]:
                    try:
                        yield path, future.result()
                    except UnreadableImageError as error:
                        if on_unreadable is None:
                            raise
                        on_unreadable(error)

    def _likeliest(self, probabilities: np.ndarray, top_k: int) -> list[dict[str, Any]]:
        return [
            {
                "index": index,
                "label": self.labels[index] if self.labels else str(index),
                "probability": float(probabilities[index]),
            }
            for index in np.argsort(-probabilities, kind="stable")[:top_k].tolist()
        ]


def load(
    source: PathLike,
    num_classes: int | None = None,
    image_size: int | tuple[int, int] | None = None,
    precision: str = "float32",
    **overrides: Any,
) -> Model:
    """Loads published or trained weights.

    Args:
      source: a name from `vit-jax models`, `hf://OWNER/NAME`, a `gs://` or `https://` address, a
        local file or folder, or a workdir.
      num_classes: if it differs from the weights', the head is replaced by a zero one.
      image_size: the size to preprocess to; position tables are resized for it.
      precision: `float32`, `bfloat16`, or `auto` for bfloat16 where the hardware has it.
      **overrides: what the file can't say: fields of the linen module (such as `num_heads`),
        `labels` or `preprocessing`.
    """
    # The readers bring in Orbax and the hub's client, which `create` does without.
    from vit_jax.checkpoints.sources import read_weights

    precision = hardware.resolve_precision(precision)
    labels, preprocessing = overrides.pop("labels", None), overrides.pop("preprocessing", None)
    weights = read_weights(os.fspath(source), overrides)
    if preprocessing is not None:
        weights = dataclasses.replace(weights, preprocessing=preprocessing)
    if image_size is not None:
        weights = adapt.with_image_size(weights, image_size)
    if num_classes not in (None, weights.module.num_classes):
        weights = adapt.with_new_head(weights, num_classes or 0)
    if labels is not None:
        weights = dataclasses.replace(weights, labels=tuple(labels))
    return Model(in_precision(weights, precision))


def create(
    name: str, num_classes: int = 1000, seed: int = 0, precision: str = "float32", **fields: Any
) -> Model:
    """Builds a named architecture with fresh weights. `fields` change its linen module's."""
    precision = hardware.resolve_precision(precision)
    weights = fresh_weights(name, seed, num_classes=num_classes, **fields)
    return Model(in_precision(weights, precision))


def in_precision(weights: Weights, precision: str) -> Weights:
    """The same weights, on a module that computes in `precision`."""
    module = models.with_fields(weights.module, precision=hardware.resolve_precision(precision))
    return dataclasses.replace(weights, module=module)


def summary(module: models.Network, *, train: bool, params: Params | None = None) -> str:
    """A line for the log: the model, and how and where it runs. `params` spare a trace."""
    body = module.backbone if isinstance(module, models.DenseModel) else module
    drops = train and getattr(body, "attention_dropout_rate", 0) > 0
    kernels = {
        attention.kernel_name(size, module.precision, drops_weights=drops)
        for size in body.head_sizes
    }
    devices, hosts = jax.devices(), jax.process_count()
    return (
        f"Model: {_architecture(module, params)}. Precision: {module.precision}. "
        f"Attention kernel: {' and '.join(sorted(kernels)) or 'none'}. "
        f"Devices: {len(devices)} x {devices[0].device_kind}{f', on {hosts} hosts' * (hosts > 1)}."
    )


def _architecture(module: models.Network, params: Params | None) -> str:
    count = parameter_count(shapes_of(params) if params else param_shapes(module))
    name, sizes = type(module).__name__, f"{count:,} parameters, {module.num_classes} classes"
    if isinstance(module, models.DenseModel):
        return f"{name} on {type(module.backbone).__name__}, {sizes}"
    return f"{name}, {sizes}, {'x'.join(map(str, module.image_size or ()))} px"


def _apply(module: models.Classifier, method: str, variables: Params, images: Images) -> Any:
    # JAX refuses compiler options inside a caller's own `jit`, where every result is a tracer.
    leaves = jax.tree.leaves((variables, images, jax.device_put(0)))
    nested = any(isinstance(leaf, jax.core.Tracer) for leaf in leaves)
    options = {} if nested else hardware.compiler_options(module.precision)
    return _jitted(**options)(module, method, variables, images)


@functools.cache
def _jitted(**compiler_options: str | int) -> Callable[..., Any]:
    def apply(module: models.Classifier, method: str, variables: Params, images: Array) -> Any:
        return module.apply(variables, images, train=False, method=method)

    return jax.jit(apply, static_argnums=(0, 1), compiler_options=compiler_options or None)
