"""Converts a dense model to an ONNX graph of `images` and `sizes`, on one canvas."""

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
from vit_jax.models.dense import LightDetector, LightMasks, MaskRCNN, RetinaNet
from vit_jax.models.inference import infer
from vit_jax.models.params.tree import as_variables
from vit_jax.weights.weights import Weights

_KEEP_ALL = np.array(-1, np.float32)  # A score threshold.

_PREPARE = (
    "Resize an image, keeping its shape, to the largest size that fits the canvas and whose short "
    "and long sides are within preprocessing.size; the filter is preprocessing.filter. "
    "{}Divide by 255, subtract preprocessing.mean and divide by preprocessing.std. Put it at the "
    "top left of a canvas of zeros, and its height and width in `sizes`."
)
_PREPARE_EXACTLY = (
    "Resize an image to the canvas, whatever its shape; the filter is preprocessing.filter. Divide "
    "by 255, subtract preprocessing.mean and divide by preprocessing.std. `sizes` is the canvas's."
)
_INSTRUCTIONS = {
    "objects": {
        "prepare": _PREPARE.format(""),
        "restore": "Drop the rows whose label is -1. Boxes are x1, y1, x2, y2 on the canvas; "
        "multiply them by the original size over `sizes`. Stretch any mask_probabilities over "
        "their box, and keep what reaches 0.5. Stretch any mask_logits over the whole canvas, and "
        "keep what is above 0.",
    },
    "pixels": {
        "prepare": _PREPARE.format(f"Resize it again, up to multiples of {canvas.STRIDE}. "),
        "restore": "label_map has each pixel's class on the canvas, and -1 on the padding. For the "
        f"original size, cut logits to `sizes` over {restore.LOGIT_STRIDE}, resize them "
        "bilinearly to `sizes` and then to that size, and take the largest.",
    },
}


def convert(weights: Weights) -> tuple[Any, dict[str, Any], list[str]]:
    """Returns a `ModelProto` that was checked against the model, its metadata, and warnings."""
    pp = weights.preprocessing
    height, width = pp.size if pp.exact_size else map(canvas.round_up, pp.size)
    target = predicts(weights.module)
    metadata = {"predicts": target, "canvas": (height, width), **_INSTRUCTIONS[target]}
    warning = (
        f"The graph has one canvas, {height}x{width}, where `predict` chooses one for each image's "
        "shape, so for other shapes their results differ; --image_size=HEIGHTxWIDTH sets it."
    )
    if pp.exact_size:
        metadata["prepare"] = _PREPARE_EXACTLY
    has_others = height != width and not pp.exact_size
    return _checked_graph(weights, (height, width)), metadata, [warning] if has_others else []


def _checked_graph(weights: Weights, shape: canvas.Size) -> Any:
    module, threshold = weights.module, _KEEP_ALL
    # A box suppresses only worse ones, so the score threshold may come last, as an input. The check
    # turns it off to have objects to compare, and then it becomes a constant.
    if type(module) in (RetinaNet, MaskRCNN, LightDetector, LightMasks):
        threshold = np.array(module.score_threshold, np.float32)
        module = models.with_fields(module, score_threshold=0.0)
    variables, (images, sizes) = as_variables(weights.params), _probe_batch(weights, shape)

    def predict(variables: Any) -> dict[str, np.ndarray]:
        return dict(jax.device_get(infer(module, "predict", variables, images, sizes)))

    expected, detects = predict(variables), predicts(module) == "objects"
    names: list[str] = [x for x in ("boxes", "scores", "labels") if x in expected]
    if not detects:
        names.append("label_map")
    names += sorted(expected.keys() - names)

    def predict_one(image: Array, size: Array, threshold: Array) -> list[Array]:
        outputs = module.apply(variables, image[None], size[None], method="predict")
        outputs = {name: x[0] for name, x in outputs.items()}
        if detects:
            outputs = _apply_threshold(outputs, threshold)
        else:
            outputs["label_map"] = operators.label_map(outputs["logits"], size, shape)
        return [outputs[name] for name in names]

    batches, shared = {"images": images, "sizes": sizes}, {"score_threshold": _KEEP_ALL}
    model = graphs.convert_per_example(
        predict_one, type(module).__name__, batches, names, shared, operators.DETECTION
    )
    found = graphs.runner(model)(**batches, **shared)
    model.graph.input.pop()
    if detects:
        results = found, expected, *(predict(_perturb(variables, seed)) for seed in (0, 1))
        for row in range(len(images)):
            agreement.require_same_objects(*({k: v[row] for k, v in x.items()} for x in results))
        model.graph.initializer.append(onnx.numpy_helper.from_array(threshold, "score_threshold"))
    else:
        agreement.require_close(found["logits"], expected["logits"])
        for labels, logits, size in zip(found["label_map"], found["logits"], sizes, strict=True):
            wanted = restore.label_map(logits, size, tuple(size))
            agreement.require_same_labels(labels, canvas.pad(wanted, shape, -1))
    return model


def _apply_threshold(outputs: dict[str, Array], threshold: Array) -> dict[str, Array]:
    """Turns the rows with low scores into padding. A score that is not finite stays visible."""
    low, kept = outputs["scores"] <= threshold, {}
    for name, x in outputs.items():
        spare = low if name == "scores" else low | (outputs["labels"] < 0)
        fill = np.array(-1 if name == "labels" else 0, x.dtype)
        kept[name] = jnp.where(spare.reshape(-1, *[1] * (x.ndim - 1)), fill, x)
    return kept


def _probe_batch(weights: Weights, shape: canvas.Size) -> tuple[np.ndarray, np.ndarray]:
    """Returns an image that fills the canvas and a padded one, and their sizes."""
    images = fidelity.probe_images(weights, shape)
    # Fine noise keeps neighbouring boxes' scores from tying.
    images = images + 0.3 * np.random.default_rng(0).standard_normal(images.shape, np.float32)
    is_padded = not weights.preprocessing.exact_size
    height, width = (shape[0] * 7 // 8, shape[1] * 3 // 4) if is_padded else shape
    images = np.stack([images[0], canvas.pad(images[1, :height, :width], shape)])
    return images, np.array([shape, (height, width)], np.int32)


def _perturb(variables: Any, seed: int) -> Any:
    rng = np.random.default_rng(seed)
    return jax.tree.map(
        lambda x: x * (1 + 1e-5 * rng.standard_normal(np.shape(x), np.float32)), variables
    )
