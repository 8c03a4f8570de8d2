"""Defines `Model`, and the two ways to get one: `load` trained weights, or `create` fresh ones."""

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
from vit_jax.data.augment.on_device import to_model_input
from vit_jax.data.dense import restore
from vit_jax.data.image_files import AnyImage, AnyImages, OnUnreadable, PathLike
from vit_jax.data.predictions import predictions
from vit_jax.errors import NotFiniteOutputError, UserError
from vit_jax.io.storage import locate
from vit_jax.models import backbone, inspection
from vit_jax.models.feature_maps import feature_maps
from vit_jax.models.fields import with_execution
from vit_jax.models.inference import embeddings, infer
from vit_jax.models.params.tree import Params, as_variables, from_variables
from vit_jax.models.summary import architecture
from vit_jax.ops import hardware
from vit_jax.ops.matmul import wide_sums
from vit_jax.weights import adapt, zero_shot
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
      problem: for a classifier, `single_label`, `multi_label` or `regression`.
      source: the name, address or path that it was loaded from, or None.

    Example:
      >>> model = vit_jax.load("hf://google/vit-base-patch16-224")
      >>> model.predict("cat.jpg")[0]["predictions"][0]["label"]
      >>> images = model.preprocess("photos/")
      >>> logits, vectors, maps = model(images), model.embed(images), model.features(images)
    """

    def __init__(self, weights: Weights) -> None:
        self.module: Any = weights.module
        self.variables: dict[str, Params] = as_variables(jax.device_put(weights.params))
        self.preprocessing: Preprocessing = weights.preprocessing
        self.labels: tuple[str, ...] | None = weights.labels
        self.problem: str = weights.problem
        self.source: str | None = None
        self._seen, self._text = weights.seen, weights.text

    def __repr__(self) -> str:
        params = from_variables(self.variables)
        return f"<Model: {architecture(self.module, params, self.preprocessing.size)}>"

    def to_weights(self) -> Weights:
        """Returns the module, its current variables and their description, copied to the host."""
        params = jax.device_get(from_variables(self.variables))
        meaning = self.preprocessing, self.labels, self.problem
        return Weights(self.module, params, *meaning, self._seen, self._text)

    def __call__(self, images: Images) -> Any:
        """Returns logits for normalised images of any size, such as those from `preprocess`.

        A segmenter returns logits for each pixel, and a detector its raw outputs. A model with no
        head returns what a head would read.
        """
        return infer(self.module, "__call__", self.variables, images)

    def features(
        self,
        images: Images | AnyImages,
        layers: Sequence[int] | None = None,
        *,
        keep_aspect_ratio: bool = False,
    ) -> list[Float[Array, "batch rows columns width"]]:
        """Returns feature maps, by default from fine to coarse at `module.strides`.

        Args:
          images: a batch of floats, which must be normalised, or whatever else `predict` takes.
          layers: a ViT's blocks, or a pyramid's stages, to return a map for. They count from 0, or
            from -1 for the last. A block's output goes through the model's final norm.
          keep_aspect_ratio: as in `preprocess`.

        Example:
          >>> middle, last = model.features("street.jpg", layers=[5, -1], keep_aspect_ratio=True)
        """
        if given := _unless_normalised(images, "features"):
            images = self.preprocess(given, keep_aspect_ratio=keep_aspect_ratio)
        return feature_maps(self.module, self.variables, images, layers)  # type: ignore[arg-type]

    def preprocess(self, files: AnyImages, *, keep_aspect_ratio: bool = False) -> np.ndarray:
        """Returns one batch of images, resized, cropped and normalised for `model(images)`.

        Args:
          files: images, in any form that `predict` takes. For a dense model they are resized to
            the backbone's size, whereas `predict` keeps their shapes.
          keep_aspect_ratio: crop nothing. The short side gets the model's size, and both sides are
            rounded to whole patches. The images must then come to one size.
        """
        pp, given = self.preprocessing, image_files.list_images(files, at_least_one=True)
        if backbone.is_dense(self.module) and not pp.exact_size:
            pp = dataclasses.replace(pp, size=backbone.size_of(self.module))
        if keep_aspect_ratio:
            patch = getattr(self.module, "strides", (1,))[-1]
            pixels = image_files.uncropped_batch(pp, given, patch)
        else:
            batches = image_files.batches(pp, given, None)
            pixels = np.concatenate([batch[: len(names)] for names, batch in batches])
        return np.asarray(to_model_input(jnp.asarray(pixels), None, pp))

    def attention(self, images: Images) -> list[Float[np.ndarray, "batch heads queries keys"]]:
        """Returns each block's attention weights for normalised images.

        The patches are in row-major order, after any class token.
        """
        # Summed in float32, ViT-B/16's move by over 1e-4 with the order that a CPU adds in.
        with wide_sums(backbone.precision_of(self.module)):
            return list(jax.device_get(_attention_weights(self.module, self.variables, images)))

    def attention_maps(
        self, images: Images, block: int = -1
    ) -> dict[str, Float[np.ndarray, "batch height width"]]:
        """Returns maps, the size of the images, of the attention that each pixel receives.

        For a ViT, they show what the head's token attends to: "rollout" through all the blocks, and
        "head 0", "head 1" and so on. A PVT has "stage N" and "stage N, from the centre".

        Args:
          images: normalised images.
          block: the ViT block whose heads get a map each. A PVT has maps for each stage instead.

        Example:
          >>> model.attention_maps(model.preprocess("cat.jpg"))["rollout"]
        """
        return dict(jax.device_get(_attention_maps(self.module, self.variables, images, block)))

    def export(
        self, path: PathLike, format: str, *, overwrite: bool = False, filter: str | None = None
    ) -> list[str]:
        """Writes the model for other programs, or refuses if they would get other outputs.

        Args:
          path: a file, or a folder for `timm` and `transformers`. It may be a `gs://` address.
          format: `npz`, `timm`, `transformers` or `onnx`.
          overwrite: whether to replace a file that is not an earlier export of this model.
          filter: `bilinear` or `bicubic`, for `timm` or `transformers` to resize images with in
            place of a filter that they lack. That changes some predictions.

        Returns:
          What the other program has to be told, such as to apply a sigmoid. It is logged too.

        Example:
          >>> model.export("model.onnx", "onnx")
        """
        from vit_jax.export import export

        weights, out = self.to_weights(), locate(path)
        return export(weights, format, out, overwrite=overwrite, source=self.source, filter=filter)

    def detect(self, images: Images, sizes: ArrayLike | None = None) -> list[dict[str, np.ndarray]]:
        """Finds objects in normalised images. For files, use `predict`.

        Args:
          images: normalised images, padded at the bottom and the right to one size.
          sizes: each image's height and width before padding, if there is any.

        Returns:
          A dict for each image, with `boxes` (x1, y1, x2, y2), `scores` and `labels`, best first.
          Mask R-CNN adds boolean `masks` of the size of `images`, and each box's
          `mask_probabilities`.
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
        self,
        files: AnyImages,
        top_k: int = 5,
        min_score: float = MIN_SCORE,
        tile: int | None = None,
    ) -> list[dict[str, Any]]:
        """Reads and preprocesses images, and returns their classes, objects or label maps.

        Args:
          files: one or several of: files, folders, Pillow images, arrays of pixels and bytes.
          top_k: how many classes a classifier reports for each image.
          min_score: the least score of an object that a detector reports.
          tile: makes a dense model work in overlapping squares with this side, in the image's own
            pixels. Give about the short side of the images that it was trained on.

        Returns:
          A dict for each image, with its `file` or None. A classifier adds `predictions`, best
          first, each with its `index`, `label` and `probability`. A regression has a `value` for
          every target instead. A detector adds `detections` and, if there are none, the `closest`
          that it came to one. A segmenter adds a `label_map` and its `classes`.

        Example:
          >>> for result in model.predict("photos/", top_k=1):
          ...     print(result["file"], result["predictions"][0]["label"])
        """
        images = image_files.list_images(files)
        return list(self.predict_each(images, top_k, min_score=min_score, tile=tile))

    def predict_each(
        self,
        paths: Sequence[AnyImage],
        top_k: int = 5,
        on_unreadable: OnUnreadable | None = None,
        min_score: float = MIN_SCORE,
        tile: int | None = None,
    ) -> Iterator[dict[str, Any]]:
        """Yields the results of `predict` one by one, for a list of images with no folders.

        With `on_unreadable`, an unreadable image is skipped, and that function gets its error.
        """
        if backbone.is_dense(self.module):
            # It needs pycocotools, and `create` does not.
            from vit_jax.dense_prediction import DensePredictor

            run = DensePredictor(self.module, self.variables, self.preprocessing, self._class_names)
            for file, pixels in image_files.read_whole_images(
                self.preprocessing, paths, on_unreadable
            ):
                yield {"file": file, **run(pixels, min_score, tile)}
            return
        if tile is not None:
            raise UserError(
                "tile is for detectors and segmenters; a classifier sees a whole image."
            )
        params = self.variables["params"]
        weights = Weights(self.module, params, self.preprocessing, text=self._text)
        weights.require_trained_head()
        if top_k < 1:
            raise UserError(f"top_k must be at least 1, not {top_k}.")
        names = self._class_names
        for file, outputs in self._run_in_batches(self, paths, on_unreadable):
            yield {"file": file, "predictions": predictions(outputs, self.problem, names, top_k)}

    def embed(self, images: Images | AnyImages) -> Float[Array | np.ndarray, "batch width"]:
        """Returns the vector that the head reads for each image. The model need not have a head.

        Args:
          images: a batch of floats, which must be normalised, or whatever else `predict` takes.
        """
        self._require_embedding()
        if given := _unless_normalised(images, "embed"):
            return np.stack([vector for _, vector in self.embed_each(given)])
        return embeddings(self.module, self.variables, images)

    def embed_text(self, texts: str | Sequence[str]) -> Float[np.ndarray, "texts width"]:
        """Returns a vector of length 1 for each text, in the space of `embed`'s vectors.

        It needs CLIP or SigLIP as transformers saved them, since training keeps only their ViT.

        Example:
          >>> images = model.embed("photos/")
          >>> images = images / np.linalg.norm(images, axis=1, keepdims=True)
          >>> cosines = images @ model.embed_text(["a red car"]).T
        """
        return zero_shot.require_text(self._text).encoder.embed(texts)

    def embed_each(
        self, paths: Sequence[AnyImage], on_unreadable: OnUnreadable | None = None
    ) -> Iterator[tuple[str | None, Float[np.ndarray, " width"]]]:
        """Yields each image's file and vector. The arguments are as for `predict_each`."""
        self._require_embedding()
        return self._run_in_batches(self.embed, paths, on_unreadable)

    @property
    def _class_names(self) -> Sequence[str]:
        return self.labels or [*map(str, range(self.module.num_classes))]

    def _require_embedding(self) -> None:
        if backbone.is_dense(self.module):
            raise UserError(
                f"A {type(self.module).__name__} has no one vector for an image; embed with a "
                "classifier's weights, or pool the maps of model.features(images)."
            )

    def _run_in_batches(
        self,
        run: Callable[[Images], Any],
        images: Sequence[AnyImage],
        on_unreadable: OnUnreadable | None,
    ) -> Iterator[tuple[str | None, np.ndarray]]:
        """Preprocesses images in batches, and yields each one's file and its row from `run`."""
        for files, pixels in image_files.batches(self.preprocessing, images, on_unreadable):
            batch = to_model_input(jnp.asarray(pixels), None, self.preprocessing)
            rows = np.asarray(run(batch), np.float32)[: len(files)]  # The rest is padding.
            if not np.isfinite(rows).all():
                raise NotFiniteOutputError
            yield from zip(files, rows, strict=True)


def _unless_normalised(images: Any, method: str) -> list[AnyImage] | None:
    """Returns a list of images to preprocess, or None for one batch of normalised floats."""
    if image_files.is_float(images) and np.ndim(images) == 4:
        return None
    given = image_files.list_images(images, at_least_one=True)
    if any(map(image_files.is_float, given)):
        raise UserError(
            f"Floats may be normalised or not, so {method} takes them only normalised and in one "
            "array of (batch, height, width, channels); model.preprocess(images) makes that."
        )
    return given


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
      num_classes: if it differs from the weights', the head is replaced by one of zeros. A dense
        model gets fresh layers for the classes.
      image_size: the size to preprocess to; position embeddings are resized for it. For a dense
        model it is the short side, or a pair of that and the limit on the long side.
      precision: `float32`, `bfloat16`, or `auto` for bfloat16 where the hardware has it.
      **overrides: what the file can't say: fields of the linen module (such as `num_heads`),
        `labels`, `preprocessing` or `problem`. `head`, such as `retinanet`, puts a fresh dense
        head on the weights' backbone. `merge_tokens` trades a ViT's accuracy for speed.
        For CLIP or SigLIP, `classes` is a list of names, from which a head is computed. `prompt` is
        a text with `{}` for the name, or a list of such texts to average.

    Example:
      >>> model = vit_jax.load("pvt_v2_b2", num_classes=10, image_size=384)
      >>> model = vit_jax.load("google/siglip-base-patch16-224", classes=["cat", "dog"])
    """
    # The readers bring in Orbax and the hub's client, which `create` does without.
    from vit_jax.weights.loading import read_as_asked

    hardware.resolve_precision(precision)  # A mistake is refused before any download.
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
    """Builds a model with fresh weights.

    Args:
      name: a built-in architecture, such as `ViT-B_16` or `pvt_small`, or a registered one.
      num_classes: by default 1,000 for a classifier, 80 for a detector and 150 for a segmenter.
      seed: the seed of the random weights.
      precision: `float32`, `bfloat16`, or `auto` for bfloat16 where the hardware has it.
      **fields: other values for the linen module's fields. `head`, such as `retinanet`, makes the
        module the backbone of that dense model.

    Example:
      >>> model = vit_jax.create("ViT-S_16", num_classes=10, position_embedding="sincos2d")
    """
    hardware.resolve_precision(precision)
    if num_classes is not None:
        fields["num_classes"] = num_classes
    short_side = fields.pop("image_size", None) if fields.get("head") else None
    weights = fresh_weights(name, seed, **fields)
    if short_side is not None:
        weights = adapt.with_image_size(weights, short_side)
    return Model(in_precision(weights, precision))


def in_precision(weights: Weights, precision: str) -> Weights:
    """Returns the same weights on a module that computes in `precision`."""
    return dataclasses.replace(weights, module=with_execution(weights.module, precision))
