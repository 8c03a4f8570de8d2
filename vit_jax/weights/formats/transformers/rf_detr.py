"""Reads transformers' `RfDetrForObjectDetection` and `RfDetrForInstanceSegmentation`."""

import functools
from typing import Any

import numpy as np

from vit_jax import models
from vit_jax.errors import UserError
from vit_jax.models.params.tree import Params, param_shapes
from vit_jax.weights import strict
from vit_jax.weights.formats import torch_layout
from vit_jax.weights.formats.transformers import vit
from vit_jax.weights.formats.transformers.config_json import require_values
from vit_jax.weights.reader import Arrays, Config, Fields

# Each of our fields, with the config's key and its default.
_FIELDS: dict[str, tuple[str, Any]] = {
    "width": ("d_model", 256),
    "projector_blocks": ("c2f_num_blocks", 3),
    "ffn_width": ("decoder_ffn_dim", 2048),
    "attention_heads": ("decoder_self_attention_heads", 8),
    "sampling_heads": ("decoder_cross_attention_heads", 16),
    "sampled_points": ("decoder_n_points", 4),
    "decoder_layers": ("decoder_layers", 3),
    "num_queries": ("num_queries", 300),
    "max_detections": ("num_queries", 300),
    "query_groups": ("group_detr", 13),
    "dropout": ("dropout", 0.1),
}
_MASK_FIELDS = {
    "mask_stride": ("mask_downsample_ratio", 4),
    "mask_ffn_width": ("intermediate_size", 1024),
}
_WEIGHTS = {
    "match_weights": {"class_cost": 2, "bbox_cost": 5, "giou_cost": 2},
    "loss_weights": {
        f"{x}_loss_coefficient": y for x, y in (("class", 1), ("bbox", 5), ("giou", 2))
    },
    "mask_weights": {"mask_class_loss_coefficient": 5, "mask_dice_loss_coefficient": 5},
}
# The only values that give this RF-DETR, which are also the defaults.
_FIXED = {
    **{"activation_function": "silu", "decoder_activation_function": "relu"},
    **{"segmentation_head_activation_function": "gelu", "attention_bias": True},
    **{"hidden_expansion": 0.5, "layer_norm_eps": 1e-5, "num_feature_levels": 1},
}
_FIXED_IN_BACKBONE = {
    "model_type": "rf_detr_dinov2",
    "apply_layernorm": True,
    "reshape_hidden_states": True,
}

_LAYER, _C2F = r"decoder.layers.\1", "projector.projector_layer"
_DEFORMABLE = {"offsets": "sampling_offsets", "weights": "attention_weights"}
_DEFORMABLE |= {"values": "value_proj", "output": "output_proj"}
_NORMS = ("self_attn_layer_norm", "cross_attn_layer_norm", "layer_norm")
# From a pattern of our name for a layer to the file's. The first that matches counts.
_NAMES = {
    r"projector/first_(\w+)": rf"{_C2F}.conv1.\1",
    r"projector/last_(\w+)": rf"{_C2F}.conv2.\1",
    r"projector/chain(\d+)_(\d)_(\w+)": rf"{_C2F}.bottlenecks.\1.conv\2.\3",
    "projector/norm": "projector.layer_norm",
    r"position_dense(\d)": r"decoder.ref_point_head.layers.\1",
    r"decoder(\d+)/attention/(\w)\w+": rf"{_LAYER}.self_attn.\2_proj",
    **{rf"decoder(\d+)/deformable/{x}": f"{_LAYER}.cross_attn.{y}" for x, y in _DEFORMABLE.items()},
    **{rf"decoder(\d+)/norm{n}": f"{_LAYER}.{name}" for n, name in enumerate(_NORMS)},
    **{rf"decoder(\d+)/dense{n}": f"{_LAYER}.mlp.fc{n + 1}" for n in (0, 1)},
    "decoder_norm": "decoder.layernorm",
    "classes": "class_embed",
    r"box_dense(\d)": r"bbox_embed.layers.\1",
    r"mask(\d+)_depthwise": r"blocks.\1.depthwise_conv",
    r"mask(\d+)_norm": r"blocks.\1.layernorm",
    r"mask(\d+)_dense": r"blocks.\1.pointwise_conv",
    "mask_pixels": "spatial_features_proj",
    "mask_query_norm": "query_features_block.norm",
    r"mask_query_dense(\d)": r"query_features_block.mlp.fc\1",
    "mask_queries": "query_features_proj",
    "mask_offset": "segmentation_bias",
}
# The layers that the file has once for each group of queries, and that we stack.
_OF_GROUPS = {
    "proposals/embedding/": "enc_output.{}",
    "proposals/classes/": "enc_out_class_embed.{}",
    **{f"proposals/box_dense{n}/": f"enc_out_bbox_embed.{{}}.layers.{n}" for n in range(3)},
}


def require_supported(config: Config) -> None:
    """Refuses the options that this RF-DETR lacks."""
    require_values(config, _FIXED)
    require_values(config["backbone_config"], _FIXED_IN_BACKBONE)
    vit.require_supported({**config["backbone_config"], "model_type": "dinov2"})
    if (config.get("architectures") or [""])[0] == "RfDetrModel":
        raise UserError("it holds an RfDetrModel, which has no layers for the classes and boxes.")


def read_model(arrays: Arrays, config: Config, overrides: Fields) -> tuple[Any, Params]:
    """Returns the module and its parameters, from arrays with canonical names."""
    backbone_config = {**config["backbone_config"], "model_type": "dinov2"}
    inner = {key.removeprefix("backbone."): x for key, x in arrays.items() if "backbone." in key}
    backbone, backbone_params = vit.read_model(
        inner, backbone_config, {"position_resize": "bicubic"}
    )

    has_masks = "segmentation_bias" in arrays
    keys = _FIELDS | (_MASK_FIELDS if has_masks else {})
    fields = {field: config.get(*key_and_default) for field, key_and_default in keys.items()}
    for field in ("match_weights", "loss_weights", *["mask_weights"] * has_masks):
        fields[field] = tuple(float(config.get(*x)) for x in _WEIGHTS[field].items())
    fields["num_classes"] = strict.shape_of(arrays, "class_embed.weight", 2)[0]
    fields |= _window_fields(backbone_config, backbone.num_layers)
    module = models.with_head(backbone, "rf_detr_masks" if has_masks else "rf_detr")
    module = models.with_fields(module, **{**fields, **overrides})

    shapes = {x: y for x, y in param_shapes(module).items() if not x.startswith("backbone/")}
    state = {key: array for key, array in arrays.items() if "backbone." not in key}
    locate = functools.partial(torch_layout.locate_dense, backbone={}, head=_NAMES)
    params = strict.take_params(_stack_groups(state, module), shapes, locate)
    return module, {**params, "backbone": backbone_params}


def _window_fields(config: Config, depth: int) -> dict[str, Any]:
    """Returns the blocks that are read, and those that attend across the windows."""
    # transformers numbers the blocks' outputs from 1, and the blocks themselves from 0.
    names = config.get("out_features") or config.get("_out_features")
    stages = config.get("out_indices") or config.get("_out_indices") or [depth]
    if names:
        stages = [0 if name == "stem" else int(name.removeprefix("stage")) for name in names]
    if min(stages) < 1:
        raise UserError(f"its backbone's out_indices, {stages}, are not all outputs of blocks.")
    windowed = config.get("window_block_indexes", set(range(max(stages) + 1)) - set(stages))
    return {
        "windows": config.get("num_windows", 4),
        "feature_blocks": tuple(stage - 1 for stage in stages),
        "global_blocks": tuple(index for index in range(depth) if index not in windowed),
    }


def _stack_groups(state: dict[str, np.ndarray], module: Any) -> dict[str, np.ndarray]:
    """Puts the arrays of the groups of queries under our own names, with a first axis of groups."""
    shapes = param_shapes(module)

    def stack(ours: str, theirs: str) -> None:
        keys = [theirs.format(group) for group in range(module.query_groups)]
        for key in keys:
            strict.require_shape(state, key, shapes[ours][:0:-1])
        state[ours] = np.stack([state.pop(key).T for key in keys])

    for ours, theirs in _OF_GROUPS.items():
        stack(f"{ours}kernels", f"{theirs}.weight")
        stack(f"{ours}biases", f"{theirs}.bias")
    stack("proposals/norm_scales", "enc_output_norm.{}.weight")
    stack("proposals/norm_biases", "enc_output_norm.{}.bias")
    for ours, theirs in (("queries", "query_feat"), ("box_shifts", "reference_point_embed")):
        groups, count, width = shapes[ours]
        strict.require_shape(state, f"{theirs}.weight", (groups * count, width))
        state[ours] = state.pop(f"{theirs}.weight").reshape(shapes[ours])
    if (key := "spatial_features_proj.weight") in state:  # It is a 1x1 convolution.
        state[key] = state[key].reshape(len(state[key]), -1)
    return state
