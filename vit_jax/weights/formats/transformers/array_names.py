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
_RENAMINGS = {
    "vit": {r"^vit\.": "", **_VIT},
    "vit_mae": {r"^vit\.": "", r"decoder_encoder\.layer": "decoder_layers", **_VIT},
    "deit": {r"^deit\.": "", **_VIT},
    "dinov2": {r"^dinov2\.": "", **_DINOV2},
    "dinov2_with_registers": {r"^dinov2_with_registers\.": "", **_DINOV2},
    **dict.fromkeys(("clip", "clip_vision_model", "siglip", "siglip_vision_model"), _TOWER),
    "pvt": {r"^pvt\.": ""},
    "pvt_v2": {r"^pvt_v2\.": ""},
    "detr": _DETR,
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
        else:
            result[name] = array
    return result
