"""Reads mmdetection's and mmsegmentation's checkpoints of dense models on a PVT backbone."""

import math
import re
from typing import Any

import numpy as np

from vit_jax import models
from vit_jax.errors import UserError
from vit_jax.models.params.tree import Shape, param_shapes
from vit_jax.weights import strict
from vit_jax.weights.formats import pvt_authors, torch_layout
from vit_jax.weights.formats.mmlab import model_config, pvt_port
from vit_jax.weights.formats.mmlab.config_text import lookup, parse_config
from vit_jax.weights.formats.mmlab.pipeline_config import read_pipeline
from vit_jax.weights.reader import Arrays, Config, Fields, OpenedSource
from vit_jax.weights.strict import StoredArray
from vit_jax.weights.weights import Weights

_BACKBONE = "backbone."
_FIRST_KERNEL = "backbone.patch_embed1.proj.weight"
_PIXEL_CLASSIFIER = "decode_head.conv_seg"
_BINARY_THRESHOLD = 0.3  # mmsegmentation's default.
_LAYER = r"bbox_head.transformer.\1.layers.\2"
_ATTENTION = {"query": "in_proj[0/3]", "key": "in_proj[1/3]", "value": "in_proj[2/3]"}
_ATTENTION["out"] = "out_proj"
# From a pattern of our name for a layer to the file's.
_NAMES: dict[str, Any] = {
    r"neck/lateral(\d)": r"neck.lateral_convs.\1.conv",
    r"neck/output(\d)": r"neck.fpn_convs.\1.conv",
    r"head/level(\d)_unit(\d)_(conv|norm)": lambda m: (
        f"decode_head.scale_heads.{m[1]}.{2 * int(m[2])}.{m[3].replace('norm', 'bn')}"
    ),
    r"head/classes": "decode_head.conv_seg",
    r"class_tower/conv(\d)": r"bbox_head.cls_convs.\1.conv",
    r"class_tower/output": "bbox_head.retina_cls",
    r"box_tower/conv(\d)": r"bbox_head.reg_convs.\1.conv",
    r"box_tower/output": "bbox_head.retina_reg",
    r"rpn_head/conv": "rpn_head.rpn_conv",
    r"rpn_head/objectness": "rpn_head.rpn_cls",
    r"rpn_head/boxes": "rpn_head.rpn_reg",
    r"box_head/dense(\d)": r"roi_head.bbox_head.shared_fcs.\1",
    r"box_head/classes": "roi_head.bbox_head.fc_cls",
    r"box_head/boxes": "roi_head.bbox_head.fc_reg",
    r"mask_head/conv(\d)": r"roi_head.mask_head.convs.\1.conv",
    r"mask_head/upsample": "roi_head.mask_head.upsample",
    r"mask_head/classes": "roi_head.mask_head.conv_logits",
    r"projection": "bbox_head.input_proj",
    r"queries": "bbox_head.query_embedding.weight",
    **{
        rf"(encoder|decoder)(\d+)/attention(\d)/{ours}": rf"{_LAYER}.attentions.\3.attn.{theirs}"
        for ours, theirs in _ATTENTION.items()
    },
    r"(encoder|decoder)(\d+)/norm(\d)": rf"{_LAYER}.norms.\3",
    r"(encoder|decoder)(\d+)/dense0": rf"{_LAYER}.ffns.0.layers.0.0",
    r"(encoder|decoder)(\d+)/dense1": rf"{_LAYER}.ffns.0.layers.1",
    r"decoder_norm": "bbox_head.transformer.decoder.post_norm",
    r"classes": "bbox_head.fc_cls",
    r"box_dense0": "bbox_head.reg_ffn.layers.0.0",
    r"box_dense1": "bbox_head.reg_ffn.layers.1",
    r"boxes": "bbox_head.fc_reg",
}


def knows(opened: OpenedSource) -> bool:
    """Returns whether the source is a file that holds a backbone and one of OpenMMLab's heads."""
    parts = {key.partition(".")[0] for key in opened.arrays}
    has_head = not parts.isdisjoint(("neck", "bbox_head", "roi_head", "decode_head"))
    return opened.is_file and "backbone" in parts and has_head


def read(opened: OpenedSource, overrides: Fields) -> Weights:
    """Returns the dense model in a checkpoint."""
    return read_dense(opened.arrays, opened.meta, overrides)


def read_dense(arrays: Arrays, meta: Config, overrides: Fields) -> Weights:
    """Works out the architecture from the arrays, and the rest from the config in `meta`.

    A setting that can't be reproduced is refused, unless the override `ignore` names it.
    """
    overrides = dict(overrides)
    ignored = str(overrides.pop("ignore", "")).split(",")
    config = {} if "config" in ignored else parse_config(meta)
    labels = _class_names(meta)
    arrays = {_canonical_name(key): array for key, array in arrays.items()}
    if np.shape(arrays.get(f"{_PIXEL_CLASSIFIER}.bias", ())) == (1,):
        arrays |= _two_class_layer(arrays, config)
        labels = ("background", *labels) if labels and len(labels) == 1 else labels
    backbone = {x.removeprefix(_BACKBONE): arrays[x] for x in arrays if x.startswith(_BACKBONE)}
    head, fields = _infer_head(arrays)
    if is_port := pvt_port.is_port(backbone):
        backbone = pvt_port.to_authors_names(backbone)
        fields |= pvt_port.FIELDS
        arrays = {key: x for key, x in arrays.items() if not key.startswith(_BACKBONE)}
        arrays |= {_BACKBONE + key: array for key, array in backbone.items()}
    if not pvt_authors.is_authors_layout(backbone):
        raise UserError(f"its backbone, with {next(iter(backbone))}, is not a PVT.")
    if head == "retinanet" and (is_port or _ranks_pairs(meta)):
        fields["candidate_rule"] = "pairs"

    try:
        stated, unsupported = model_config.model_fields(config, head, is_port=is_port)
        pipeline = read_pipeline(config, models.HEADS[head].published_size)
    except (TypeError, AttributeError) as error:
        raise UserError(
            f"the config in its meta has a value of the wrong kind ({error}); to assume the "
            "published settings, end the source with #ignore=config."
        ) from error
    if head == "semantic_fpn":
        stated["ignore_label"], others = model_config.ignored_label(config, fields["num_classes"])
        unsupported |= others
    _refuse(unsupported | pipeline.unsupported, ignored)
    if pipeline.is_bgr:  # Reversing the kernel's inputs gives the same outputs for RGB images.
        strict.shape_of(arrays, _FIRST_KERNEL, 4)
        arrays[_FIRST_KERNEL] = arrays[_FIRST_KERNEL][:, ::-1]

    fields = pvt_authors.infer_fields(backbone) | fields | stated | overrides
    module = models.get_model("pvt_tiny", head=head, **fields)
    params = strict.take_params(arrays, param_shapes(module), _locate)
    block_name = "backbone.block{stage}.{block}"
    strict.refuse_lost_last_block(module.backbone, "depths", overrides, block_name)
    return Weights(module, params, pipeline.preprocessing, labels)


def _refuse(unsupported: Config, ignored: list[str]) -> None:
    """Raises for the unsupported settings whose last key is not among the `ignored`."""
    names = {path: path.rpartition(".")[2] for path in unsupported}
    if left := [path for path, name in names.items() if name not in ignored]:
        settings = "; ".join(f"{path}={unsupported[path]}" for path in left)
        raise UserError(
            f"its config has {settings}, which can't be reproduced, so its outputs would differ "
            "from OpenMMLab's. To use it only as a start for fine-tuning, end the source with "
            f"#ignore={','.join(dict.fromkeys(names.values()))}."
        )


def _class_names(meta: Config) -> tuple[str, ...] | None:
    """Returns the names that mmengine keeps in `dataset_meta`, or mmcv in `CLASSES`."""
    places = ("dataset_meta.classes", "dataset_meta.CLASSES", "CLASSES")
    names = next(filter(None, (lookup(meta, place) for place in places)), None)
    names = [names] if isinstance(names, str) else names
    return tuple(map(str, names)) if isinstance(names, list | tuple) else None


def _ranks_pairs(meta: Config) -> bool:
    """Returns whether mmdetection 2.18 or later wrote the file, which changed the candidates."""
    version = re.findall(r"\d+", str(meta.get("mmdet_version")))
    return "cfg" in meta or [*map(int, version[:2])] >= [2, 18]


def _two_class_layer(arrays: Arrays, config: Config) -> dict[str, np.ndarray]:
    """Rewrites a sigmoid's one output as two, of which the second wins above the threshold."""
    threshold = lookup(config, "model.decode_head.threshold")
    threshold = _BINARY_THRESHOLD if threshold is None else threshold
    if not (isinstance(threshold, float) and 0 < threshold < 1):
        raise UserError(f"its config's threshold, {threshold}, must be between 0 and 1.")
    weight, bias = f"{_PIXEL_CLASSIFIER}.weight", f"{_PIXEL_CLASSIFIER}.bias"
    strict.shape_of(arrays, weight, 4)
    return {
        weight: np.concatenate([np.zeros_like(arrays[weight]), arrays[weight]]),
        bias: np.array([math.log(threshold / (1 - threshold)), arrays[bias].item()]),
    }


def _infer_head(arrays: Arrays) -> tuple[str, dict[str, Any]]:
    """Returns our name for the head, and the fields that its arrays' shapes tell."""

    def outputs(layer: str) -> int:
        return strict.common_size(arrays, rf"{layer}\.(weight|bias)", 0)

    def has(start: str) -> bool:
        return any(key.startswith(start) for key in arrays)

    if has("bbox_head.transformer."):
        layers = r"bbox_head\.transformer\.{}\.layers\.(\d+)"
        return "detr", {
            "num_classes": outputs("bbox_head.fc_cls") - 1,
            "width": outputs("bbox_head.input_proj"),
            "ffn_width": outputs(r"bbox_head.*ffns.0.layers.0.0"),
            "num_queries": outputs("bbox_head.query_embedding"),
            "encoder_layers": strict.highest_index(arrays, layers.format("encoder")) + 1,
            "decoder_layers": strict.highest_index(arrays, layers.format("decoder")) + 1,
        }
    neck = {"fpn_channels": outputs("neck.*")}
    if has("decode_head.scale_heads."):
        return "semantic_fpn", neck | {
            "num_classes": outputs(_PIXEL_CLASSIFIER),
            "head_channels": outputs("decode_head.scale_heads.*"),
        }
    if has("bbox_head.retina_"):
        return "retinanet", neck | {
            "num_classes": outputs("bbox_head.retina_cls") // 9,  # Each place has nine anchors.
            "head_channels": outputs("bbox_head.cls_convs.*"),
        }
    if has("roi_head.mask_head."):
        return "mask_rcnn", neck | {
            "num_classes": outputs("roi_head.mask_head.conv_logits"),
            "rpn_channels": outputs("rpn_head.rpn_conv"),
            "box_head_width": outputs("roi_head.bbox_head.shared_fcs.*"),
            "mask_head_channels": outputs("roi_head.mask_head.convs.*"),
        }
    raise UserError("its head is not a Semantic FPN, a RetinaNet, a Mask R-CNN or a DETR.")


def _canonical_name(key: str) -> str:
    """Updates mmdetection 2.8's array names, and names torch's fused attention as a layer."""
    key = key.replace(".in_proj_", ".in_proj.")
    if key.startswith("bbox_head.transformer."):
        key = re.sub(r"\.self_attn\.(attn\.)?", ".attentions.0.attn.", key)
        key = re.sub(r"\.multihead_attn\.(attn\.)?", ".attentions.1.attn.", key)
        key = key.replace(".ffn.", ".ffns.0.").replace(".decoder.norm.", ".decoder.post_norm.")
    return key


def _locate(name: str, shape: Shape) -> StoredArray:
    stored = torch_layout.locate_dense(name, shape, pvt_authors.NAMES, _NAMES)
    match name:
        case "box_head/dense0/kernel":  # torch flattens a crop with its channels first.
            flat = (shape[-1], int(np.prod(shape[:-1])))
            return StoredArray(stored.key, flat, lambda x: stored.convert(x.reshape(stored.shape)))
        case "mask_head/upsample/kernel":  # A transposed convolution has its inputs first.
            return StoredArray(stored.key, (*shape[2:], 2, 2), lambda x: x.transpose(2, 3, 0, 1))
    return stored
