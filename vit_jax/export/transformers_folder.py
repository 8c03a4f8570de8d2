"""Writes a folder that transformers' `from_pretrained` loads, with its image processor."""

from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
from PIL import Image

from vit_jax.config.preprocessing import Preprocessing
from vit_jax.export import fidelity
from vit_jax.export.transformers_models import convert
from vit_jax.io.files import write_json
from vit_jax.models.backbone import is_dense, is_resizable
from vit_jax.weights import adapt, seen_files
from vit_jax.weights.formats.transformers.config_json import PROBLEMS
from vit_jax.weights.weights import Weights

_CONFIG, _ARRAYS, _PROCESSOR = "config.json", "model.safetensors", "preprocessor_config.json"
FILES = (_CONFIG, _ARRAYS, _PROCESSOR)


def write(weights: Weights, path: Path) -> list[str]:
    """Writes the folder, and returns warnings."""
    fidelity.require_builtin_model(weights, "transformers")
    module, pp = weights.module, weights.preprocessing
    if is_resizable(module) and not is_dense(module) and module.image_size != pp.size:
        weights = adapt.with_image_size(weights, pp.size)  # transformers has one size.
    stored, warnings = fidelity.with_position_table(weights)
    config, arrays, class_prefix = convert(stored)
    fidelity.require_pillow_filter(weights, "transformers")

    kind = "ForSemanticSegmentation" if is_dense(module) else "ForImageClassification"
    config["architectures"] = [class_prefix + (kind if module.num_classes else "Model")]
    if module.num_classes:
        labels = weights.labels or [f"LABEL_{index}" for index in range(module.num_classes)]
        config["num_labels"] = len(labels)  # PVT's config does not count them by itself.
        config["id2label"] = {str(index): name for index, name in enumerate(labels)}
        config["label2id"] = {name: index for index, name in enumerate(labels)}
        config["problem_type"] = next(x for x in PROBLEMS if PROBLEMS[x] == weights.problem)
        heads, prefix = ("classifier.", "decode_head."), config["model_type"]
        arrays = {x if x.startswith(heads) else f"{prefix}.{x}": y for x, y in arrays.items()}

    path.mkdir(exist_ok=True)
    write_json(path / _CONFIG, config)
    metadata = {"format": "pt", **(seen_files.safetensors_metadata(weights.seen) or {})}
    contiguous = {name: np.require(array, requirements="C") for name, array in arrays.items()}
    (path / _ARRAYS).write_bytes(safetensors.numpy.save(contiguous, metadata))
    write_json(path / _PROCESSOR, _processor(pp, module))
    return warnings + _resizing_warnings(pp, is_dense(module)) + fidelity.usage_warnings(weights)


def _processor(pp: Preprocessing, module: Any) -> dict[str, Any]:
    """Returns the settings of the image processor that comes nearest to a preprocessing."""
    settings = {
        **dict.fromkeys(("do_resize", "do_rescale", "do_normalize"), True),
        **{"image_mean": pp.mean, "image_std": pp.std, "rescale_factor": 1 / 255},
        "resample": Image.Resampling[pp.filter.upper()].value,
        "do_convert_rgb": pp.channels == 3,
    }
    size = {"height": pp.size[0], "width": pp.size[1]}
    if is_dense(module):
        limits = {"shortest_edge": pp.size[0], "longest_edge": pp.size[1]}
        return settings | {
            "image_processor_type": "SegformerImageProcessor",
            "size": size if pp.exact_size else limits,
            "do_reduce_labels": module.ignore_label == 0,
        }
    rows, columns = (pp.side_before_crop(side) for side in pp.size)
    resized = (
        {"height": rows, "width": columns} if pp.squash else {"shortest_edge": max(rows, columns)}
    )
    # ViT's and PVT's own processors can't resize by the short side and then crop.
    return settings | {
        **{"image_processor_type": "BitImageProcessor", "size": resized},
        **{"do_center_crop": True, "crop_size": size},
    }


def _resizing_warnings(pp: Preprocessing, is_segmenter: bool) -> list[str]:
    """Returns a warning for each way in which the processor's pixels will differ from ours."""
    warnings = []
    if is_segmenter and not pp.exact_size:
        warnings.append(
            "transformers will not stretch an image's sides to multiples of 32, nor pad it, so its "
            "label maps will differ slightly."
        )
    margins = [pp.side_before_crop(side) - side for side in pp.size]
    # We round half of the margin to an even number, which is upwards for margins of 3, 7, 11...
    may_shift = not pp.squash or any(margin % 4 == 3 for margin in margins)
    if not is_segmenter and may_shift and not pp.round_down:
        warnings.append(
            "transformers rounds a centre crop's place down, so it may lie a pixel off."
        )
    if not (is_segmenter or pp.squash) and pp.size[0] != pp.size[1]:
        warnings.append("transformers resizes by the short side, so it may crop more than we do.")
    return warnings
