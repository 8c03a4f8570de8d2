"""Turns the settings of a transformers image processor into a `Preprocessing`."""

import dataclasses
import logging
import re
from typing import Any

from vit_jax.config.preprocessing import PVT_AUTHORS, Preprocessing
from vit_jax.errors import UserError
from vit_jax.weights.reader import Config, OpenedSource

_LOG = logging.getLogger(__name__)

Size = tuple[int, int]

_SHARED = {
    **{"do_resize": True, "size": [224, 224], "default_to_square": True, "resample": 3},
    **{"do_rescale": True, "rescale_factor": 1 / 255},
    **{"do_normalize": True, "image_mean": 0.5, "image_std": 0.5},
}
_IMAGENET = {"image_mean": PVT_AUTHORS.mean, "image_std": PVT_AUTHORS.std}
_CLIP = {
    **{"size": 224, "default_to_square": False, "do_center_crop": True, "crop_size": 224},
    "image_mean": (0.48145466, 0.4578275, 0.40821073),
    "image_std": (0.26862954, 0.26130258, 0.27577711),
    "do_convert_rgb": True,
}
# Each class's defaults, where they differ from the shared ones.
_CLASSES: dict[str, dict[str, Any]] = {
    "ViT": {"resample": 2},
    "DeiT": {"size": [256, 256], "do_center_crop": True, "crop_size": 224},
    "Beit": {"crop_size": 224},
    "Bit": _CLIP,
    "CLIP": _CLIP,
    "Siglip": {"default_to_square": False, "do_convert_rgb": True},
    "Pvt": _IMAGENET,
    "ConvNext": {"size": 384, "default_to_square": False, "crop_pct": 0.875},
    "Detr": {"size": {"shortest_edge": 800, "longest_edge": 1333}, "resample": 2, **_IMAGENET},
    "Segformer": {"size": [512, 512], "resample": 2, **_IMAGENET},
}
_CLASSES["RfDetr"] = _CLASSES["Detr"]
# Each type of model's class, and how its published processor differs from that class's defaults.
_DINOV2 = ("Bit", {"size": 256, **_IMAGENET})
_FAMILIES: dict[str, tuple[str, dict[str, Any]]] = {
    **dict.fromkeys(("vit", "ijepa"), ("ViT", {})),
    "vit_mae": ("ViT", _IMAGENET),
    "deit": ("DeiT", _IMAGENET),
    **dict.fromkeys(("dinov2", "dinov2_with_registers"), _DINOV2),
    **dict.fromkeys(("clip", "clip_vision_model"), ("CLIP", {})),
    **dict.fromkeys(("siglip", "siglip_vision_model"), ("Siglip", {})),
    **dict.fromkeys(("pvt", "pvt_v2"), ("Pvt", {})),
    "detr": ("Detr", {}),
    "rf_detr": ("RfDetr", {}),
    "segformer": ("Segformer", {}),
}
_PILLOW_FILTERS = {2: "bilinear", 3: "bicubic"}
_LARGEST_CROPPED = 383  # Above it, ConvNeXt's processor squashes.


class _IrreproducibleError(UserError):
    """The processor's settings are valid, but no `Preprocessing` reproduces them."""


@dataclasses.dataclass(frozen=True)
class _ForArraysOnly(Preprocessing):
    """Stands in for an irreproducible processor: it has its normalisation, and refuses images."""

    reason: dataclasses.InitVar[str] = ""

    def __post_init__(self, reason: str) -> None:
        super().__post_init__()
        object.__setattr__(self, "reason", reason)  # `dataclasses.replace` hands it on.

    def require_rgb_or_grey(self) -> None:
        """Raises with the reason. Everything that reads images calls this first."""
        if reason := vars(self)["reason"]:
            raise UserError(f"This model can't read images: {reason}")
        super().require_rgb_or_grey()


def find_processor(opened: OpenedSource) -> Config | None:
    """Returns the image processor's settings, from the file that transformers would read."""
    nested = (opened.json("processor_config.json") or {}).get("image_processor")
    return nested if isinstance(nested, dict) else opened.json("preprocessor_config.json")


def to_preprocessing(processor: Config | None, family: str, size: Size | None) -> Preprocessing:
    """Returns what a processor does, for a model whose `model_type` is `family`.

    `size` is a classifier's own image size. It is used if there is no processor, or if the
    processor can't be reproduced, in which case the model runs only on arrays.
    """
    try:
        return _reproduce(processor, family, size)
    except _IrreproducibleError as error:
        if size is None or processor is None:
            raise
        numbers = {x: y for x, y in processor.items() if re.search("rescale|normalize|mean|std", x)}
        pp = _reproduce(numbers, family, size)
        _LOG.warning("The model runs on arrays and refuses images and exports: %s", error)
        return _ForArraysOnly(size, True, 1.0, pp.filter, pp.mean, pp.std, reason=str(error))


def _reproduce(processor: Config | None, family: str, size: Size | None) -> Preprocessing:
    usual, published = _FAMILIES[family]
    kind = _class_name(processor or {}, usual)
    settings = _SHARED | _CLASSES[kind] | dict(published if processor is None else processor)
    if not settings["do_resize"]:
        raise _refusal("do_resize=false")
    if settings.get("do_pad", kind.endswith("Detr")) and settings.get("pad_size"):
        raise _refusal(f"pad_size={settings['pad_size']}")
    filters = {2: "bilinear_aliased"} if kind == "RfDetr" else _PILLOW_FILTERS
    if settings["resample"] not in [*filters]:
        raise _refusal(f"resample={settings['resample']}")
    try:
        has_limits = kind.endswith("Detr") or (size is None and "longest" in str(settings["size"]))
        geometry = _limits(settings, kind) if has_limits else _crop(settings, kind)
        is_dense, squashes = size is None, geometry[1:] == (True, 1.0)
        if is_dense and not (squashes or has_limits):
            raise _refusal("a crop, for a segmenter")
        result = Preprocessing(
            *geometry,
            filter=filters[settings["resample"]],
            exact_size=is_dense and squashes,
            mean=_in_our_units(settings, "image_mean", 0.0),
            std=_in_our_units(settings, "image_std", 1.0),
            background=255 if settings.get("do_convert_rgb") else None,
            round_down=True,
        )
    except (TypeError, ZeroDivisionError, IndexError) as error:
        raise UserError(f"its image processor has a malformed size or number ({error}).") from error
    if processor is not None:
        return result
    result = dataclasses.replace(result, size=size or result.size)
    _LOG.warning("There is no preprocessor_config.json, so %s's defaults are assumed.", family)
    return result


def _class_name(processor: Config, usual: str) -> str:
    """Returns the key in `_CLASSES` of the processor's class, which is `usual` if it names none."""
    name = processor.get("image_processor_type") or processor.get("feature_extractor_type")
    kind = re.sub(r"(ImageProcessor|FeatureExtractor)(Fast|Pil)?$", "", str(name or usual))
    if kind not in _CLASSES or kind.endswith("Detr") != usual.endswith("Detr"):
        raise _refusal(f"the class {name}")
    return kind


def _crop(settings: Config, kind: str) -> tuple[Size, bool, float]:
    """Returns a classifier's `size`, `squash` and `crop_fraction`."""
    square = kind == "CLIP" and settings.get("use_square_size")
    size = 224 if square else settings["size"]
    resized, squash = _sides(size, "size", square=square or settings["default_to_square"])
    cropped = resized if squash else None
    if kind == "ConvNext":
        cropped, squash = resized, resized[0] > _LARGEST_CROPPED
        resized = resized if squash else (int(resized[0] / settings["crop_pct"]),) * 2
    if settings.get("do_center_crop"):
        inner, _ = _sides(settings.get("crop_size"), "crop_size", square=True)
        if kind == "ConvNext" and inner != cropped:
            raise _refusal("crop_size as well as crop_pct")
        cropped = inner
    if cropped is None:
        raise _refusal(f"size={size} with no crop")
    if cropped[0] > resized[0] or cropped[0] * resized[1] != cropped[1] * resized[0]:
        raise _refusal(f"a crop_size of {cropped} from a size of {resized}")
    return cropped, squash, cropped[0] / resized[0]


def _limits(settings: Config, kind: str) -> tuple[Size, bool, float]:
    """Returns the same for a detector, whose `size` limits the short side and the long side."""
    size = settings["size"]
    if isinstance(size, int):
        size = {"shortest_edge": size, "longest_edge": settings.get("max_size", 1333)}
    if kind != "Detr" and isinstance(size, dict) and _keys_set(size) == {"height", "width"}:
        return (size["height"], size["width"]), True, 1.0
    if not isinstance(size, dict) or _keys_set(size) != {"shortest_edge", "longest_edge"}:
        raise _refusal(f"size={size}")
    return (size["shortest_edge"], size["longest_edge"]), False, 1.0


def _sides(size: Any, key: str, *, square: bool) -> tuple[Size, bool]:
    """Returns a size's height and width, and whether images are squashed to meet both."""
    if isinstance(size, int):
        return (size, size), square
    if isinstance(size, list):
        return (size[0], size[1]), True
    if isinstance(size, dict) and _keys_set(size) == {"height", "width"}:
        return (size["height"], size["width"]), True
    if isinstance(size, dict) and _keys_set(size) == {"shortest_edge"}:
        return (size["shortest_edge"], size["shortest_edge"]), False
    raise _refusal(f"{key}={size}")


def _keys_set(size: Config) -> set[str]:
    return {key for key, value in size.items() if value is not None}


def _in_our_units(settings: Config, key: str, neutral: float) -> tuple[float, ...]:
    """Returns the mean or the standard deviation, for pixels from 0 to 1."""
    value = settings[key] if settings["do_normalize"] else neutral
    scale = 255 * (settings["rescale_factor"] if settings["do_rescale"] else 1)
    return tuple(x / scale for x in (value if isinstance(value, list | tuple) else [value]))


def _refusal(what: str) -> UserError:
    return _IrreproducibleError(
        f"its image processor has {what}, which can't be reproduced; change that in its config, or "
        "give vit_jax.load a preprocessing=."
    )
