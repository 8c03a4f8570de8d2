"""A dense model as an ONNX graph on one canvas, from `images` and `sizes` to its results."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import onnx
from jaxtyping import Array

from vit_jax import models
from vit_jax.data.dense import canvas, restore
from vit_jax.export import fidelity
from vit_jax.export.onnx import agreement, graphs, operators
from vit_jax.models.backbone import predicts
from vit_jax.models.dense import MaskRCNN, RetinaNet
from vit_jax.models.inference import infer
from vit_jax.models.params.tree import as_variables
from vit_jax.weights.weights import Weights

_THRESHOLD = "score_threshold"
_KEEPS_ALL = np.array(-1, np.float32)
_SHAKE = 1e-5
_FIRST_OUTPUTS = ("boxes", "scores", "labels", "label_map")

_PREPARE = (
    "Resize an image, keeping its shape, to the largest size that fits the canvas and whose short "
    "and long sides are within preprocessing.size; the filter is preprocessing.filter. "
    "{}Divide by 255, subtract preprocessing.mean and divide by preprocessing.std. Put it at the "
    "top left of a canvas of zeros, and its height and width in `sizes`."
)
_INSTRUCTIONS = {
    "objects": {
        "prepare": _PREPARE.format(""),
        "restore": "Drop the rows whose label is -1. Boxes are x1, y1, x2, y2 on the canvas; "
        "multiply them by the original size over `sizes`. Stretch any mask_probabilities over "
        "their box, and keep what reaches 0.5.",
    },
    "pixels": {
        "prepare": _PREPARE.format(f"Resize it again, up to multiples of {canvas.STEP}. "),
        "restore": "label_map has each pixel's class on the canvas, and -1 on the padding. For the "
        f"original size, cut logits to `sizes` over {operators.LOGIT_STRIDE}, resize them "
        "bilinearly to `sizes` and then to that size, and take the largest.",
    },
}


def canvas_of(weights: Weights) -> tuple[int, int]:
    """The height and width that hold every wide image at the model's own scale."""
    height, width = map(canvas.rounded_up, weights.preprocessing.size)
    return height, width


def metadata(weights: Weights) -> dict[str, Any]:
    """How to use the graph."""
    target = predicts(weights.module)
    return {"predicts": target, "canvas": canvas_of(weights), **_INSTRUCTIONS[target]}


def differences(weights: Weights) -> list[str]:
    """Padding reaches the results, through attention and a convolution's edge."""
    height, width = canvas_of(weights)
    told = (
        f"The graph has one canvas, {height}x{width}, where `predict` chooses one for each image's "
        "shape, so for other shapes their results differ; --image_size=HEIGHTxWIDTH sets it."
    )
    return [told] * (height != width)


def graph(weights: Weights) -> Any:
    """A `ModelProto` that has been checked against the model."""
    module, threshold = weights.module, _KEEPS_ALL
    # A box suppresses only worse ones, so the threshold may come last. The check then has objects
    # to compare, though a trained model sees none in noise.
    if type(module) in (RetinaNet, MaskRCNN):
        threshold = np.array(module.score_threshold, np.float32)
        module = models.with_fields(module, score_threshold=0.0)
    variables, (images, sizes) = as_variables(weights.params), _probe(weights)

    def predict(variables: Any) -> dict[str, np.ndarray]:
        return dict(jax.device_get(infer(module, "predict", variables, images, sizes)))

    expected, detects = predict(variables), predicts(module) == "objects"
    names = [x for x in _FIRST_OUTPUTS if x in expected or (x == "label_map" and not detects)]
    names += sorted(expected.keys() - names)

    def of_image(image: Array, size: Array, threshold: Array) -> list[Array]:
        outputs = module.apply(variables, image[None], size[None], method="predict")
        outputs = {name: x[0] for name, x in outputs.items()}
        if detects:
            outputs = _above(outputs, threshold)
        else:
            outputs["label_map"] = operators.label_map(outputs["logits"], size, images.shape[1:3])
        return [outputs[name] for name in names]

    batches, shared = {"images": images, "sizes": sizes}, {_THRESHOLD: _KEEPS_ALL}
    model = graphs.for_each(
        of_image, type(module).__name__, batches, names, shared, operators.STAND_INS
    )
    found = graphs.run(model, **batches, **shared)
    if detects:
        _check_objects(found, expected, *(predict(_shaken(variables, seed)) for seed in (0, 1)))
    else:
        _check_pixels(found, expected, sizes)
    model.graph.input.pop()
    if detects:
        model.graph.initializer.append(onnx.numpy_helper.from_array(threshold, _THRESHOLD))
    return model


def _above(outputs: dict[str, Array], threshold: Array) -> dict[str, Array]:
    """Makes spare rows of the others. A score that is not finite stays."""
    low, kept = outputs["scores"] <= threshold, {}
    for name, x in outputs.items():
        spare = low if name == "scores" else low | (outputs["labels"] < 0)
        fill = np.array(-1 if name == "labels" else 0, x.dtype)
        kept[name] = jnp.where(spare.reshape(-1, *[1] * (x.ndim - 1)), fill, x)
    return kept


def _probe(weights: Weights) -> tuple[np.ndarray, np.ndarray]:
    """An image that fills the canvas, and a padded one. Grain keeps neighbours from tying."""
    shape = canvas_of(weights)
    preprocessing = dataclasses.replace(weights.preprocessing, size=shape)
    images = fidelity.probe_images(dataclasses.replace(weights, preprocessing=preprocessing), 2)
    images = images + 0.3 * np.random.default_rng(0).standard_normal(images.shape, np.float32)
    height, width = shape[0] * 7 // 8, shape[1] * 3 // 4
    images = np.stack([images[0], canvas.padded(images[1, :height, :width], shape)])
    return images, np.array([shape, (height, width)], np.int32)


def _shaken(variables: Any, seed: int) -> Any:
    rng = np.random.default_rng(seed)
    return jax.tree.map(
        lambda x: x * (1 + _SHAKE * rng.standard_normal(np.shape(x), np.float32)), variables
    )


def _check_objects(*results: dict[str, np.ndarray]) -> None:
    for row in range(len(results[0]["labels"])):
        agreement.require_same_objects(*({x: y[row] for x, y in z.items()} for z in results))


def _check_pixels(found: dict[str, Any], expected: dict[str, Any], sizes: np.ndarray) -> None:
    agreement.require_close(found["logits"], expected["logits"])
    for labels, logits, size in zip(found["label_map"], found["logits"], sizes, strict=True):
        wanted = restore.label_map(logits, size, tuple(size))
        agreement.require_same_labels(labels, canvas.padded(wanted, labels.shape, -1))
