"""OpenMMLab's own port of the PVT backbone, rewritten in the layout of the authors' files."""

import math
import re

import numpy as np

from vit_jax.weights.strict import Arrays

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
    """Whether a backbone's arrays have the port's names."""
    return "layers.0.0.projection.weight" in arrays


def as_authors(arrays: Arrays) -> dict[str, np.ndarray]:
    """An array that has no counterpart keeps its name, and is then reported as extra."""
    tables = any(key.endswith("pos_embed") for key in arrays)  # They take each stage's first slot.
    result = {}
    for key, x in arrays.items():
        match = re.fullmatch(r"layers\.(\d)\.([012])\.(.*)", key)
        stage, part, rest = (int(match[1]) + 1, match[2], match[3]) if match else (0, "", "")
        if part == "0":
            result[f"patch_embed{stage}.{rest.replace('projection', 'proj')}"] = x
        elif part == "2":
            result[f"norm{stage}.{rest}"] = x
        elif rest == "0.pos_embed" and x.ndim == 3:  # The authors keep an unused class slot.
            result[f"pos_embed{stage}"] = np.pad(x, ((0, 0), (int(stage == 4), 0), (0, 0)))
        elif inner := re.fullmatch(r"(\d+)\.(.*)\.(weight|bias)", rest):
            block = f"block{stage}.{int(inner[1]) - tables}"
            result |= {f"{block}.{x}.{inner[3]}": y for x, y in _layers(inner[2], x).items()}
        else:
            result[key] = x
    return result


def _layers(name: str, x: np.ndarray) -> dict[str, np.ndarray]:
    if name == "attn.attn.in_proj":
        return {"attn.q": x[: len(x) // 3], "attn.kv": x[len(x) // 3 :]}
    is_pointwise = name.startswith("ffn") and x.ndim == 4 and math.prod(x.shape[2:]) == 1
    return {_IN_BLOCK.get(name, name): x[..., 0, 0] if is_pointwise else x}
