"""LoRA (Hu et al., arXiv 2106.09685): a kernel W stays fixed, and W + scale * down @ up is used.

An adapter lies in its layer's parameters, under `lora`, where `models.layers.Dense` finds it.
"""

import math

import numpy as np

from vit_jax.checkpoints.weights import Params, flatten, nest
from vit_jax.config import lists
from vit_jax.config.settings import LoraSettings
from vit_jax.errors import UserError
from vit_jax.ops.matmul import matmul

_DOWN, _UP, _SCALE = "/lora/down/kernel", "/lora/up/kernel", "/lora/scale"


def with_adapters(params: Params, settings: LoraSettings, seed: int) -> Params:
    """Adds adapters that change nothing yet: `up` is zero, and `down` is as torch's `Linear`."""
    flat, targets, rank = flatten(params), lists.lora_targets(settings), settings.rank
    rng = np.random.default_rng(seed)
    for name in sorted(flat):
        layer, _, leaf = name.rpartition("/")
        if leaf == "kernel" and layer.rpartition("/")[2] in targets:
            outputs = flat[f"{layer}/bias"].size
            inputs = flat[name].size // outputs
            down = rng.uniform(-1, 1, (inputs, rank)) / math.sqrt(inputs)
            flat[layer + _DOWN] = down.astype(np.float32)
            flat[layer + _UP] = np.zeros((rank, outputs), np.float32)
            flat[layer + _SCALE] = np.array((settings.alpha or rank) / rank, np.float32)
    if not _layers(flat):
        raise UserError("LoRA adapts Transformer blocks, and this model has none; use method=full.")
    return nest(flat)


def is_trained(name: str) -> bool:
    """Whether a parameter is one of an adapter's two matrices."""
    return name.endswith((_DOWN, _UP))


def merged(params: Params) -> Params:
    """An ordinary model's parameters, which give the same outputs."""
    flat = flatten(params)
    for layer in _layers(flat):
        down, up, scale = (flat.pop(layer + part) for part in (_DOWN, _UP, _SCALE))
        kernel = flat[f"{layer}/kernel"]
        flat[f"{layer}/kernel"] = kernel + scale * matmul(down, up, "float32").reshape(kernel.shape)
    return nest(flat)


def adapted_layers(params: Params) -> Params:
    """What `merged` loses: the adapters, and the kernels as they were."""
    flat = flatten(params)
    names = (layer + part for layer in _layers(flat) for part in ("/kernel", _DOWN, _UP, _SCALE))
    return nest({name: flat[name] for name in names})


def _layers(flat: Params) -> list[str]:
    return [name.removesuffix(_DOWN) for name in flat if name.endswith(_DOWN)]
