"""A model that is ready to use: `load` published weights, or `create` fresh ones."""

import dataclasses
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float
from numpy.typing import ArrayLike

from vit_jax.config.preprocessing import Preprocessing
from vit_jax.data import image_files
from vit_jax.data.augment.on_device import on_canvas, to_model_input
from vit_jax.data.decode import Pixels
from vit_jax.data.dense import canvas, restore
from vit_jax.data.image_files import AnyImage, AnyImages, OnUnreadable, PathLike
from vit_jax.data.predictions import predictions
from vit_jax.errors import NotFiniteOutputError, UserError
from vit_jax.io.storage import locate
from vit_jax.models import backbone, inspection
from vit_jax.models.fields import with_execution
from vit_jax.models.inference import embeddings, infer
from vit_jax.models.params.tree import Params, as_variables, from_variables
from vit_jax.models.summary import architecture
from vit_jax.ops import hardware
from vit_jax.ops.matmul import wide_sums
from vit_jax.weights import adapt
from vit_jax.weights.weights import Weights, fresh_weights

Images = Float[Array | np.ndarray, "batch height width channels"]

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
      source: what it was loaded from, if it was.
    """

    def __init__(self, weights: Weights) -> None:
        self.module: Any = weights.module
        self.variables: dict[str, Params] = as_variables(jax.device_put(weights.params))
        self.preprocessing: Preprocessing = weights.preprocessing
        self.labels: tuple[str, ...] | None = weights.labels
        self.problem: str = weights.problem
        self.source: str | None = None
        self._seen = weights.seen

    def __repr__(self) -> str:
        params = from_variables(self.variables)
        return f"<Model: {architecture(self.module, params, self.preprocessing.size)}>"

    def to_weights(self) -> Weights:
        """The model as it is now, on the host."""
        params = jax.device_get(from_variables(self.variables))
        return Weights(
            self.module, params, self.preprocessing, self.labels, self.problem, self._seen
        )

    def __call__(self, images: Images) -> Any:
        """Logits for normalised images of any size, or a segmenter's for each of their pixels.

        With no head, it returns what a head would read. A detector returns its raw outputs.
        """
        return infer(self.module, "__call__", self.variables, images)

    def features(self, images: Images) -> list[Float[Array, "batch rows columns width"]]:
        """Feature maps, from fine to coarse. `module.strides` has their strides."""
        backbone.require_maps(self.module)
        return infer(self.module, "features", self.variables, images)

    def preprocess(self, files: AnyImages) -> np.ndarray:
        """What `predict` takes, as a classifier reads it: resized, cropped and normalised.

        For a dense model, whose `predict` keeps an image's shape, they are at its backbone's size.
        """
        pp = self.preprocessing
        if backbone.is_dense(self.module):
            pp = dataclasses.replace(pp, size=backbone.size_of(self.module))
        batches = image_files.batches(pp, image_files.listed(files, at_least_one=True), None)
        pixels = np.concatenate([batch[: len(names)] for names, batch in batches])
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
        """Writes the model for other programs, or refuses if they would get other outputs.

        Args:
          path: a file, or a folder for `timm`. It may be a `gs://` address.
          format: `npz`, `timm` or `onnx`.
          overwrite: whether to replace a file that is not an earlier export of this model.

        Returns:
          What the other program has to be told, such as to apply a sigmoid. It is logged too.
        """
        from vit_jax.export import export

        weights = self.to_weights()
        return export(weights, format, locate(path), overwrite=overwrite, source=self.source)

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
        self, files: AnyImages, top_k: int = 5, min_score: float = MIN_SCORE
    ) -> list[dict[str, Any]]:
        """Runs on files, the images under folders, Pillow images, arrays of pixels and bytes.

        Returns:
          For each image, its `file` or None and, from a classifier, `predictions`: the `top_k`
          likeliest classes, best first, each with its `index`, `label` and `probability`. In a
          regression they are all the targets, each with its `value`. A detector gives the
          `detections` that reach `min_score`, and a segmenter a `label_map` and its `classes`;
          docs/dense.md describes them.
        """
        return list(self.predict_each(image_files.listed(files), top_k, min_score=min_score))

    def predict_each(
        self,
        paths: Sequence[AnyImage],
        top_k: int = 5,
        on_unreadable: OnUnreadable | None = None,
        min_score: float = MIN_SCORE,
    ) -> Iterator[dict[str, Any]]:
        """As `predict`, but as results come. With `on_unreadable`, bad images are passed over."""
        if backbone.is_dense(self.module):
            for file, pixels in image_files.whole(self.preprocessing, paths, on_unreadable):
                yield {"file": file, **self._dense_result(pixels, min_score)}
            return
        weights = Weights(self.module, self.variables["params"], self.preprocessing)
        weights.require_trained_head()
        if top_k < 1:
            raise UserError(f"top_k must be at least 1, not {top_k}.")
        names = self._names
        for file, outputs in self._rows(self, paths, on_unreadable):
            yield {"file": file, "predictions": predictions(outputs, self.problem, names, top_k)}

    def embed(self, images: Images | AnyImages) -> Float[Array | np.ndarray, "batch width"]:
        """The vector that the head reads, or would read.

        A batch of floats is normalised, as for `model(images)`. All else is as for `predict`.
        """
        self._require_embedding()
        if image_files.is_float(images) and np.ndim(images) == 4:  # type: ignore[arg-type]
            return embeddings(self.module, self.variables, images)
        given = image_files.listed(images, at_least_one=True)
        if any(map(image_files.is_float, given)):
            raise UserError(
                "Floats may be normalised or not, so embed takes them only normalised and in one "
                "array of (batch, height, width, channels); model.preprocess(images) makes that."
            )
        return np.stack([vector for _, vector in self.embed_each(given)])

    def embed_each(
        self, paths: Sequence[AnyImage], on_unreadable: OnUnreadable | None = None
    ) -> Iterator[tuple[str | None, Float[np.ndarray, " width"]]]:
        """Each image's file and vector, as they come. `on_unreadable` is as for `predict_each`."""
        self._require_embedding()
        return self._rows(self.embed, paths, on_unreadable)

    @property
    def _names(self) -> Sequence[str]:
        return self.labels or [*map(str, range(self.module.num_classes))]

    def _require_embedding(self) -> None:
        if backbone.is_dense(self.module):
            raise UserError(
                f"A {type(self.module).__name__} has no one vector for an image; embed with a "
                "classifier's weights, or pool the maps of model.features(images)."
            )

    def _rows(
        self,
        run: Callable[[Images], Any],
        images: Sequence[AnyImage],
        on_unreadable: OnUnreadable | None,
    ) -> Iterator[tuple[str | None, np.ndarray]]:
        for files, pixels in image_files.batches(self.preprocessing, images, on_unreadable):
            rows = run(to_model_input(jnp.asarray(pixels), None, self.preprocessing))
            if not np.isfinite(rows := np.asarray(rows, np.float32)[: len(files)]).all():
                raise NotFiniteOutputError
            yield from zip(files, rows, strict=True)

    def _dense_result(self, pixels: Pixels, min_score: float) -> dict[str, Any]:
        from vit_jax.data.dense import results  # It needs pycocotools, and `create` does not.

        detects, original = backbone.predicts(self.module) == "objects", pixels.shape[:2]
        pp = self.preprocessing
        view = canvas.for_evaluation(pixels, pp.size, stretch=not detects, like=pp)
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
        `labels`, `preprocessing` or `problem`. `head`, such as `retinanet`, puts a fresh dense
        head on the weights' backbone. `merge_tokens` trades a ViT's accuracy for speed.
    """
    # The readers bring in Orbax and the hub's client, which `create` does without.
    from vit_jax.weights.loading import read_as_asked

    hardware.resolve_precision(precision)
    weights = read_as_asked(os.fspath(source), num_classes, image_size, overrides)
    model = Model(in_precision(weights, precision))
    model.source = os.fspath(Path(source).resolve() if Path(source).exists() else source)
    return model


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
