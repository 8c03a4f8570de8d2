"""A model that is ready to use: `load` published weights, or `create` fresh ones."""

import dataclasses
import functools
import itertools
import math
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float
from numpy.typing import ArrayLike

from vit_jax import models
from vit_jax.checkpoints import adapt, dense_start
from vit_jax.checkpoints.weights import Weights, fresh_weights
from vit_jax.config.preprocessing import Preprocessing
from vit_jax.data import image_files
from vit_jax.data.decode import Pixels, UnreadableImageError, read_image
from vit_jax.data.dense import canvas, restore
from vit_jax.data.device import on_canvas, to_model_input
from vit_jax.data.image_files import PathLike
from vit_jax.errors import UserError
from vit_jax.models import backbone, inspection
from vit_jax.models.fields import with_execution
from vit_jax.models.inference import infer
from vit_jax.models.params import (
    Params,
    as_variables,
    from_variables,
    param_shapes,
    parameter_count,
    shapes_of,
)
from vit_jax.ops import hardware
from vit_jax.ops.matmul import wide_sums

Images = Float[Array | np.ndarray, "batch height width 3"]

_LARGEST_BATCH = 32
MIN_SCORE = 0.3

_attention_weights = jax.jit(inspection.attention_weights, static_argnums=0)
_attention_maps = jax.jit(inspection.attention_maps, static_argnums=(0, 3))


class Model:
    """A classifier, a segmenter or a detector, with its preprocessing and class names.

    Attributes:
      module: the linen module.
      variables: its variables, as in `module.apply(variables, images, train=False)`.
      preprocessing: how its images are resized and normalised.
      labels: each output's name, or None if the weights have none.
      problem: a classifier's: `single_label`, `multi_label` or `regression`.
    """

    def __init__(self, weights: Weights) -> None:
        self.module: Any = weights.module
        self.variables: dict[str, Params] = as_variables(jax.device_put(weights.params))
        self.preprocessing: Preprocessing = weights.preprocessing
        self.labels: tuple[str, ...] | None = weights.labels
        self.problem: str = weights.problem

    def __repr__(self) -> str:
        params = from_variables(self.variables)
        return f"<Model: {_architecture(self.module, params, self.preprocessing.size)}>"

    def to_weights(self) -> Weights:
        """The model as it is now, on the host."""
        params = jax.device_get(from_variables(self.variables))
        return Weights(self.module, params, self.preprocessing, self.labels, self.problem)

    def __call__(self, images: Images) -> Any:
        """Logits for normalised images of any size, or a segmenter's for each of their pixels.

        With no head, it returns what a head would read. A detector returns its raw outputs.
        """
        return infer(self.module, "__call__", self.variables, images)

    def features(self, images: Images) -> list[Float[Array, "batch rows columns width"]]:
        """Feature maps, from fine to coarse. `module.strides` has their strides."""
        backbone.require_maps(self.module)
        return infer(self.module, "features", self.variables, images)

    def preprocess(self, files: PathLike | Iterable[PathLike]) -> np.ndarray:
        """Image files as a classifier takes them: resized, cropped and normalised.

        For a dense model, whose `predict` keeps an image's shape, they are at its backbone's size.
        """
        pp = self.preprocessing
        if backbone.is_dense(self.module):
            pp = dataclasses.replace(pp, size=backbone.size_of(self.module))
        pixels = np.stack([image_files.cropped(pp, path) for path in image_files.paths_of(files)])
        return np.asarray(to_model_input(jnp.asarray(pixels), None, pp))

    def attention(self, images: Images) -> list[Float[np.ndarray, "batch heads queries keys"]]:
        """Each block's attention weights. Patches go row by row, after any class token."""
        # Summed in float32, ViT-B/16's move by over 1e-4 with the order that a CPU adds in.
        with wide_sums(backbone.precision_of(self.module)):
            return list(jax.device_get(_attention_weights(self.module, self.variables, images)))

    def attention_maps(
        self, images: Images, block: int = -1
    ) -> dict[str, Float[np.ndarray, "batch height width"]]:
        """What `predict --attention` draws: `rollout` and `block`'s heads, or PVT's stages."""
        return dict(jax.device_get(_attention_maps(self.module, self.variables, images, block)))

    def export(self, path: PathLike, format: str, *, overwrite: bool = False) -> list[str]:
        """Writes `npz`, `timm` or `onnx`. Returns and logs what the format could not hold."""
        from vit_jax.export import export

        return export(self.to_weights(), format, Path(path).expanduser(), overwrite=overwrite)

    def detect(self, images: Images, sizes: ArrayLike | None = None) -> list[dict[str, np.ndarray]]:
        """Finds objects in normalised images. `sizes` has each one's height and width, if padded.

        Returns:
          For each image, best first: `boxes` (x1, y1, x2, y2), `scores` and `labels`. Mask R-CNN
          adds boolean `masks` of the size of `images`, and the `mask_probabilities` over each box.
        """
        if backbone.predicts(self.module) != "objects":
            raise UserError(f"A {type(self.module).__name__} is not a detector.")
        shape = images.shape[1:3]
        sizes = np.array([shape] * len(images) if sizes is None else sizes)
        fits = sizes.shape == (len(images), 2) and ((sizes > 0) & (sizes <= shape)).all()
        if not fits or (sizes % 1).any():
            raise UserError(
                f"sizes needs a whole height and width within {shape} for each of the "
                f"{len(images)} images, and is {sizes.tolist()}."
            )
        sizes = sizes.astype(np.int32)
        outputs = jax.device_get(infer(self.module, "predict", self.variables, images, sizes))
        rows = ({name: x[row] for name, x in outputs.items()} for row in range(len(images)))
        return [restore.on_canvas(*pair, shape) for pair in zip(rows, sizes, strict=True)]

    def predict(
        self, files: PathLike | Iterable[PathLike], top_k: int = 5, min_score: float = MIN_SCORE
    ) -> list[dict[str, Any]]:
        """Runs on image files, and on the images under folders.

        Returns:
          For each image, `file` and, from a classifier, `predictions`: the `top_k` likeliest
          classes, best first, each with its `index`, `label` and `probability`. A detector gives
          the `detections` that reach `min_score`, and a segmenter a `label_map` and its `classes`;
          docs/dense.md describes them.
        """
        return list(self.predict_each(image_files.paths_of(files), top_k, min_score=min_score))

    def predict_each(
        self,
        paths: Sequence[Path],
        top_k: int = 5,
        on_unreadable: Callable[[UnreadableImageError], None] | None = None,
        min_score: float = MIN_SCORE,
    ) -> Iterator[dict[str, Any]]:
        """As `predict`, but as results come. With `on_unreadable`, bad images are passed over."""
        if backbone.is_dense(self.module):
            for path, pixels in image_files.read_each(
                paths, read_image, on_unreadable, os.cpu_count() or 1
            ):
                yield {"file": str(path), **self._dense_result(pixels, min_score)}
            return
        weights = Weights(self.module, self.variables["params"], self.preprocessing)
        weights.require_trained_head()
        if top_k < 1:
            raise UserError(f"top_k must be at least 1, not {top_k}.")
        # Batches of one size need one compilation, and of even sizes little padding.
        size = math.ceil(len(paths) / math.ceil(len(paths) / _LARGEST_BATCH)) if paths else 1
        readable = image_files.read_each(
            paths,
            functools.partial(image_files.cropped, self.preprocessing),
            on_unreadable,
            _LARGEST_BATCH,
        )
        while group := list(itertools.islice(readable, size)):
            images = np.zeros((size, *self.preprocessing.size, 3), np.uint8)
            images[: len(group)] = [pixels for _, pixels in group]
            logits = self(to_model_input(jnp.asarray(images), None, self.preprocessing))
            for (path, _), row in zip(group, np.asarray(jax.nn.softmax(logits)), strict=False):
                yield {"file": str(path), "predictions": self._likeliest(row, top_k)}

    @property
    def _names(self) -> Sequence[str]:
        return self.labels or [*map(str, range(self.module.num_classes))]

    def _dense_result(self, pixels: Pixels, min_score: float) -> dict[str, Any]:
        from vit_jax.data.dense import results  # It needs pycocotools, and `create` does not.

        detects, original = backbone.predicts(self.module) == "objects", pixels.shape[:2]
        view = canvas.for_evaluation(pixels, self.preprocessing.size, stretch=not detects)
        size, sizes = view["size"].tolist(), jnp.asarray(view["size"][None])
        images = on_canvas(jnp.asarray(view["image"][None]), sizes, self.preprocessing)
        outputs = infer(self.module, "predict", self.variables, images, sizes)
        outputs = {name: np.asarray(x)[0] for name, x in outputs.items()}
        if detects:
            return {
                "detections": results.of_detector(outputs, size, original, self._names, min_score)
            }
        labels = restore.label_map(outputs["logits"], size, original)
        return {"classes": results.of_label_map(labels, self._names), "label_map": labels}

    def _likeliest(self, probabilities: np.ndarray, top_k: int) -> list[dict[str, Any]]:
        return [
            {
                "index": index,
                "label": self._names[index],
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
      num_classes: if it differs from the weights', the head is replaced by a zero one. A dense
        model gets fresh layers for the classes.
      image_size: the size to preprocess to; position tables are resized for it. For a dense model
        it is the short side, or that and the longest side.
      precision: `float32`, `bfloat16`, or `auto` for bfloat16 where the hardware has it.
      **overrides: what the file can't say: fields of the linen module (such as `num_heads`),
        `labels` or `preprocessing`. `head`, such as `retinanet`, puts a fresh dense head on the
        weights' backbone.
    """
    # The readers bring in Orbax and the hub's client, which `create` does without.
    from vit_jax.checkpoints.sources import read_weights

    hardware.resolve_precision(precision)
    labels, preprocessing = overrides.pop("labels", None), overrides.pop("preprocessing", None)
    if head := overrides.pop("head", None):
        fields = {x: overrides.pop(x) for x in models.head_fields(head) if x in overrides}
    weights = read_weights(os.fspath(source), overrides)
    if head:
        keep = num_classes in (None, weights.module.num_classes)
        fields |= {} if num_classes is None else {"num_classes": num_classes}
        weights = dense_start.with_dense_head(weights, head, fields, seed=0, keep_classes=keep)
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
    name: str,
    num_classes: int | None = None,
    seed: int = 0,
    precision: str = "float32",
    **fields: Any,
) -> Model:
    """Builds a named or registered model with fresh weights. `fields` change its linen module's.

    With `head`, such as `retinanet`, it is that dense model's backbone. The classes are by default
    as many as in the published models: 1,000, or 80 for detectors and 150 for segmentation.
    """
    hardware.resolve_precision(precision)
    fields |= {} if num_classes is None else {"num_classes": num_classes}
    short_side = fields.pop("image_size", None) if fields.get("head") else None
    weights = fresh_weights(name, seed, **fields)
    if short_side is not None:
        weights = adapt.with_image_size(weights, short_side)
    return Model(in_precision(weights, precision))


def in_precision(weights: Weights, precision: str) -> Weights:
    """The same weights, on a module that computes in `precision`."""
    return dataclasses.replace(weights, module=with_execution(weights.module, precision))


def summary(module: Any, *, train: bool, params: Params | None = None) -> str:
    """A line for the log: the model, and how and where it runs. `params` spare a trace."""
    kernels = backbone.attention_kernels(module, train=train)
    devices, hosts = jax.devices(), jax.process_count()
    return (
        f"Model: {_architecture(module, params)}. Precision: {backbone.precision_of(module)}. "
        f"Attention kernel: {' and '.join(kernels) or 'none'}. "
        f"Devices: {len(devices)} x {devices[0].device_kind}{f', on {hosts} hosts' * (hosts > 1)}."
    )


def _architecture(module: Any, params: Params | None, size: backbone.Size | None = None) -> str:
    count = parameter_count(shapes_of(params) if params else param_shapes(module))
    name, sizes = type(module).__name__, f"{count:,} parameters, {module.num_classes} classes"
    if backbone.is_dense(module):
        return f"{name} on {type(backbone.body_of(module)).__name__}, {sizes}"
    size = backbone.size_of(module) if backbone.is_resizable(module) else size
    return f"{name}, {sizes}" + (f", {size[0]}x{size[1]} px" if size else "")
