"""Renames the arrays of OpenMMLab's own port of the PVT backbone as the authors name them."""

import re

import numpy as np

from vit_jax.weights.reader import Arrays

# Every LayerNorm of the port has one epsilon.
FIELDS = {"patch_norm_eps": 1e-6, "reduction_norm_eps": 1e-6}

_IN_BLOCK = {
    "attn.attn.out_proj": "attn.proj",
    "ffn.layers.0": "mlp.fc1",
    "ffn.layers.1": "mlp.dwconv.dwconv",
    "ffn.layers.3": "mlp.fc2",
    "ffn.layers.4": "mlp.fc2",
}


def is_port(arrays: Arrays) -> bool:
    """Returns whether a backbone's arrays have the port's names."""
    return "layers.0.0.projection.weight" in arrays


def to_authors_names(arrays: Arrays) -> dict[str, np.ndarray]:
    """Returns the arrays in the authors' layout. One that has no counterpart keeps its name."""
    # Version 1 keeps each stage's position table before its blocks, which shifts their numbers.
    first_block = int(any(key.endswith("pos_embed") for key in arrays))
    result = {}
    for key, array in arrays.items():
        match = re.fullmatch(r"layers\.(\d)\.([012])\.(.*)", key)
        stage, part, rest = (int(match[1]) + 1, match[2], match[3]) if match else (0, "", "")
        if part == "0":
            result[f"patch_embed{stage}.{rest.replace('projection', 'proj')}"] = array
        elif part == "2":
            result[f"norm{stage}.{rest}"] = array
        elif rest == "0.pos_embed" and array.ndim == 3:  # The authors keep an unused class slot.
            result[f"pos_embed{stage}"] = np.pad(array, ((0, 0), (int(stage == 4), 0), (0, 0)))
        elif inner := re.fullmatch(r"(\d+)\.(.*)\.(weight|bias)", rest):
            for layer, converted in _convert_layer(inner[2], array).items():
                result[f"block{stage}.{int(inner[1]) - first_block}.{layer}.{inner[3]}"] = converted
        else:
            result[key] = array
    return result


def _convert_layer(name: str, array: np.ndarray) -> dict[str, np.ndarray]:
    """Splits the fused attention layer, and turns the MLP's 1x1 convolutions into dense layers."""
    if name == "attn.attn.in_proj":
        return {"attn.q": array[: len(array) // 3], "attn.kv": array[len(array) // 3 :]}
    is_pointwise = name.startswith("ffn") and array.shape[2:] == (1, 1)
    return {_IN_BLOCK.get(name, name): array[..., 0, 0] if is_pointwise else array}
