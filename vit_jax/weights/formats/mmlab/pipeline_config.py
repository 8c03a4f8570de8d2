"""Reads the image size, normalisation and channel order from an OpenMMLab config."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from vit_jax.config.preprocessing import PVT_AUTHORS, Preprocessing
from vit_jax.weights.formats.mmlab.config_text import lookup, settings_in
from vit_jax.weights.reader import Config

Step = Mapping[str, Any]

# Where the test pipeline may be. The variable at the top is stale if a data set has its own.
_DATASETS = ("test_dataloader.dataset", "data.test", "val_dataloader.dataset", "data.val")
_RESIZES = ("Resize", "AlignResize", "MultiScaleFlipAug")  # The second is the PVT authors'.
# Steps that leave a test image's pixels alone, or only round its size up as our canvas does.
_HARMLESS_STEPS = (
    *("LoadImageFromFile", "LoadAnnotations", "RandomFlip", "Pad", "ResizeToMultiple"),
    *("ImageToTensor", "DefaultFormatBundle", "Collect", "PackDetInputs", "PackSegInputs"),
)
_PREPROCESSORS = ("SegDataPreProcessor", *(f"{x}DataPreprocessor" for x in ("Det", "Cls", "Img")))
# The values that we reproduce, in any step. None stands for the library's default.
_FIXED: dict[str, list[Any]] = {
    "color_type": ["color", "color_ignore_orientation"],
    "interpolation": ["bilinear"],
    "backend": ["cv2"],
    "flip": [False],
    "img_ratios": [1, [1]],
    "scale_factor": [],
    "ratio_range": [],
    "pad_val": [0],
    "pad_value": [0],
}


class Pipeline(NamedTuple):
    """What a config does to a test image.

    Attributes:
      preprocessing: its mean and deviation are in RGB order, even if the model reads BGR.
      is_bgr: whether the model reads blue first.
      unsupported: the settings that `preprocessing` does not reproduce.
    """

    preprocessing: Preprocessing
    is_bgr: bool
    unsupported: dict[str, Any]


def read_pipeline(config: Config, published_size: tuple[int, int]) -> Pipeline:
    """Returns the test pipeline. Whatever the config doesn't describe is as published."""
    steps, unsupported = _test_steps(config), {}
    preprocessor = lookup(config, "model.data_preprocessor") or config.get("data_preprocessor")
    if isinstance(preprocessor, Mapping):
        steps.append({"type": "ImgDataPreprocessor", **preprocessor})
    for step in steps:
        if (kind := _type(step)) not in (*_HARMLESS_STEPS, *_RESIZES, *_PREPROCESSORS, "Normalize"):
            unsupported[f"test_pipeline.{kind}"] = "..."
        for key, allowed in _FIXED.items():
            value = step[key].get("img") if isinstance(step.get(key), Mapping) else step.get(key)
            if value is not None and value not in allowed:
                unsupported[f"{kind}.{key}"] = value
    size = _size(steps, unsupported) or published_size
    preprocessing = PVT_AUTHORS.for_whole_images(size)
    if not (normalise := _normalising_step(config, steps, unsupported)):
        return Pipeline(preprocessing, False, unsupported)

    swaps = sum(step.get("channel_order") == "rgb" for step in steps)  # OpenCV decodes to BGR.
    if _type(normalise) == "Normalize":
        swaps += bool(normalise.get("to_rgb", True))
    else:
        swaps += any(map(normalise.get, ("bgr_to_rgb", "rgb_to_bgr", "to_rgb")))
    is_bgr = swaps % 2 == 0
    mean, std = (  # The rounding makes 123.675 exactly 0.485.
        tuple(float(f"{x / 255:.15g}") for x in np.ravel(normalise.get(key) or neutral).tolist())
        for key, neutral in (("mean", 0), ("std", 1))
    )
    mean, std = (mean[::-1], std[::-1]) if is_bgr else (mean, std)
    return Pipeline(dataclasses.replace(preprocessing, mean=mean, std=std), is_bgr, unsupported)


def _test_steps(config: Config) -> list[Step]:
    """Returns the steps in order, with those that `MultiScaleFlipAug` wraps after it."""
    pipelines = (_pipeline_of(lookup(config, path)) for path in _DATASETS)
    steps = next(filter(None, pipelines), config.get("test_pipeline") or [])
    return [x for step in steps for x in (step, *step.get("transforms", ()))]


def _pipeline_of(dataset: Any) -> Any:
    """Finds a data set's pipeline, inside any wrappers that repeat or concatenate it."""
    if isinstance(dataset, list) and dataset:
        return _pipeline_of(dataset[0])
    if not isinstance(dataset, Mapping):
        return None
    return dataset.get("pipeline") or _pipeline_of(dataset.get("dataset", dataset.get("datasets")))


def _size(steps: list[Step], unsupported: dict[str, Any]) -> tuple[int, int] | None:
    """Returns the limits of the two sides, and adds to `unsupported` what prevents that."""
    resizes = [step for step in steps if _type(step) in _RESIZES]
    # mmcv 2 renamed `img_scale` to `scale`, and stopped keeping the aspect ratio by default.
    if not all(step.get("keep_ratio", "scale" not in step) for step in resizes):
        unsupported["Resize.keep_ratio"] = False
    scale = next(filter(None, (x.get("img_scale") or x.get("scale") for x in resizes)), None)
    match scale:
        case int(side):
            return side, side
        case [int(first), int(second)] | [[int(first), int(second)]]:
            return first, second
    if any(_type(step) not in _PREPROCESSORS for step in steps):
        unsupported["Resize.scale"] = scale
    return None


def _normalising_step(
    config: Config, steps: list[Step], unsupported: dict[str, Any]
) -> Step | None:
    """Returns the one step that normalises, and adds to `unsupported` whatever contradicts it."""
    found = [step for step in steps if _type(step) in ("Normalize", *_PREPROCESSORS)]
    if not found:
        if any("transforms" in step for step in steps):
            unsupported["test_pipeline.Normalize"] = None
        stated = config.get("img_norm_cfg")
        return {"type": "Normalize", **stated} if stated else None
    if len(found) > 1:
        unsupported["test_pipeline.Normalize"] = "a second normalisation"
    if "Pad" in map(_type, steps[: steps.index(found[0])]):  # Our padding is the mean colour.
        unsupported["test_pipeline.Pad"] = "padding before the normalisation"
    for path, value in settings_in(lookup(config, "data.train"), "data.train"):
        key = path.rpartition(".pipeline.")[2]
        if key in ("mean", "std", "to_rgb") and value != found[0].get(key, value):
            unsupported[path] = f"{value}, unlike the test pipeline"
    return found[0]


def _type(step: Step) -> str:
    return str(step.get("type")).rpartition(".")[2]
