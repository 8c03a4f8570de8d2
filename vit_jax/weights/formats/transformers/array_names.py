"""Gives a transformers model's arrays the same names, whichever class or version saved them.

Version 5 renames layers as it loads them, so a `state_dict()` or an adapter has other names than
`save_pretrained` writes. A model with a head also keeps the rest under its family's name.
"""

import re

import numpy as np

from vit_jax.weights.reader import Arrays

_ATTENTION = {
    r"attention\.q_proj": "attention.attention.query",
    r"attention\.k_proj": "attention.attention.key",
    r"attention\.v_proj": "attention.attention.value",
    r"attention\.o_proj": "attention.output.dense",
}
_VIT = {
    r"^layers\.": "encoder.layer.",
    **_ATTENTION,
    r"mlp\.fc1": "intermediate.dense",
    r"mlp\.fc2": "output.dense",
}
_DINOV2 = {**_ATTENTION, r"mlp\.weights_out": "mlp.down_proj"}
_TOWER = {r"^(vision_model\.)+": ""}
_DETR = {
    r"^model\.": "",
    r"^backbone\.(conv_encoder\.)?model\.": "backbone.",
    r"\.o_proj\.": ".out_proj.",
    r"\.mlp\.fc": ".fc",
    # The library's own ResNet, in the names of timm's.
    r"embedder\.embedder\.convolution": "conv1",
    r"embedder\.embedder\.normalization": "bn1",
    **{rf"encoder\.stages\.{n}\.layers": f"layer{n + 1}" for n in range(4)},
    **{rf"layer\.{n}\.convolution": f"conv{n + 1}" for n in range(3)},
    **{rf"layer\.{n}\.normalization": f"bn{n + 1}" for n in range(3)},
    r"shortcut\.convolution": "downsample.0",
    r"shortcut\.normalization": "downsample.1",
}
_SEGFORMER = {
    r"^segformer\.": "",
    r"^stages\.(\d)\.patch_embeddings": r"encoder.patch_embeddings.\1",
    r"^stages\.(\d)\.blocks": r"encoder.block.\1",
    r"^stages\.(\d)\.layer_norm": r"encoder.layer_norm.\1",
    **{rf"attention\.{x[0]}_proj": f"attention.self.{x}" for x in ("query", "key", "value")},
    r"attention\.o_proj": "attention.output.dense",
    r"sequence_reduction\.sequence_reduction": "self.sr",
    r"sequence_reduction\.layer_norm": "self.layer_norm",
    r"mlp\.fc": "mlp.dense",
    "layernorm_before": "layer_norm_1",
    "layernorm_after": "layer_norm_2",
    "linear_projections": "linear_c",
}
# From the names that `save_pretrained` writes, which are the authors', to those of the classes.
_RF_DETR = {
    r"^(model\.)*(transformer\.|segmentation_head\.)?": "",
    r"^backbone\.(0\.encoder\.encoder|backbone)\.": "backbone.",
    r"^backbone\.(0\.)?projector": "projector",
    r"^projector\.stages\.0\.1": "projector.layer_norm",
    r"^projector\.stages\.0\.0": "projector.projector_layer",
    r"projector_layer\.m\.": "projector_layer.bottlenecks.",
    r"\.cv(\d)\.conv": r".conv\1.conv",
    r"\.cv(\d)\.bn": r".conv\1.norm",
    **{
        rf"^(decoder\.layers\.\d+)\.norm{index}": rf"\1.{name}"
        for index, name in enumerate(("self_attn_layer_norm", "cross_attn_layer_norm"), 1)
    },
    r"\.norm3": ".layer_norm",
    r"\.linear(\d)": r".mlp.fc\1",
    r"^decoder\.norm": "decoder.layernorm",
    r"^refpoint_embed": "reference_point_embed",
    r"self_attn\.out_proj": "self_attn.o_proj",
    r"^query_features_block\.layers\.0": "query_features_block.mlp.fc1",
    r"^query_features_block\.layers\.2": "query_features_block.mlp.fc2",
    r"norm_in\.": "norm.",
    r"^(blocks\.\d+)\.norm": r"\1.layernorm",
    "dwconv": "depthwise_conv",
    "pwconv1": "pointwise_conv",
    "^bias$": "segmentation_bias",
    **_DINOV2,
}
_RENAMINGS = {
    "vit": {r"^vit\.": "", **_VIT},
    "ijepa": {r"^ijepa\.": "", **_VIT},
    "vit_mae": {r"^vit\.": "", r"decoder_encoder\.layer": "decoder_layers", **_VIT},
    "deit": {r"^deit\.": "", **_VIT},
    "dinov2": {r"^dinov2\.": "", **_DINOV2},
    "dinov2_with_registers": {r"^dinov2_with_registers\.": "", **_DINOV2},
    **dict.fromkeys(("clip", "clip_vision_model", "siglip", "siglip_vision_model"), _TOWER),
    "pvt": {r"^pvt\.": ""},
    "pvt_v2": {r"^pvt_v2\.": ""},
    "detr": _DETR,
    "rf_detr": _RF_DETR,
    "segformer": _SEGFORMER,
}


def canonical_names(arrays: Arrays, family: str) -> dict[str, np.ndarray]:
    """Returns the arrays under the names that our readers expect for a `model_type`, `family`."""
    result = {}
    for key, array in arrays.items():
        name = key
        for pattern, replacement in _RENAMINGS.get(family, {}).items():
            name = re.sub(pattern, replacement, name)
        if ".mlp.weights_in." in name and array.ndim:  # SwiGLU's two layers, fused.
            for layer, half in zip(("gate_proj", "up_proj"), np.array_split(array, 2), strict=True):
                result[name.replace("weights_in", layer)] = half
        elif family == "rf_detr" and ".in_proj_" in name and array.ndim:  # Attention's three.
            for layer, third in zip("qkv", np.array_split(array, 3), strict=True):
                result[name.replace("in_proj_", f"{layer}_proj.")] = third
        else:
            result[name] = array
    return result
