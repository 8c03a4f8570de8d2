"""LoRA (Hu et al., arXiv 2106.09685): a kernel W stays fixed, and W + scale * down @ up is used.

An adapter lies in its layer's parameters, under `lora`, where `models.layers.Dense` finds it.
"""

import math
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import numpy as np

from vit_jax.config import lists
from vit_jax.config.settings import LoraSettings
from vit_jax.errors import UserError
from vit_jax.models.backbone import Size, channels_of, size_of
from vit_jax.models.fields import is_stock, plainly_run
from vit_jax.models.layers import Dense
from vit_jax.models.params.tree import Params, as_variables, flatten, nest
from vit_jax.ops.matmul import matmul

_DOWN, _UP, _SCALE = "/lora/down/kernel", "/lora/up/kernel", "/lora/scale"
# The layers that each name in `lora.targets` stands for.
_LAYERS: dict[str, tuple[str, ...]] = {x: (x,) for x in lists.LORA_TARGETS}
_LAYERS["mlp"] = ("Dense_0", "Dense_gate", "Dense_1")


def lora_targets(lora: LoraSettings) -> set[str]:
    """The names of the dense layers that get adapters."""
    return {layer for target in lists.lora_parts(lora) for layer in _LAYERS[target]}


def with_adapters(
    params: Params, settings: LoraSettings, seed: int, module: Any = None, size: Size | None = None
) -> Params:
    """Adds adapters that change nothing yet: `up` is zero, and `down` is as torch's `Linear`.

    With the `module`, only those of its layers that would read an adapter get one.
    """
    flat, targets, rank = flatten(params), lora_targets(settings), settings.rank
    rng = np.random.default_rng(seed)
    readers = None if module is None else _readers(module, params, size)
    for name in sorted(flat):
        layer, _, leaf = name.rpartition("/")
        is_read = readers is None or layer in readers
        if leaf == "kernel" and layer.rpartition("/")[2] in targets and is_read:
            outputs = _outputs(flat, layer)
            inputs = flat[name].size // outputs
            down = rng.uniform(-1, 1, (inputs, rank)) / math.sqrt(inputs)
            flat[layer + _DOWN] = down.astype(np.float32)
            flat[layer + _UP] = np.zeros((rank, outputs), np.float32)
            flat[layer + _SCALE] = np.array((settings.alpha or rank) / rank, np.float32)
    if not _layers(flat):
        raise UserError("LoRA adapts Transformer blocks, and this model has none; use method=full.")
    adapted = {layer.rpartition("/")[2] for layer in _layers(flat)}
    for target in lists.lora_parts(settings) if module is not None else ():
        if adapted.isdisjoint(_LAYERS[target]):
            raise UserError(
                f"Nothing would read lora.targets={target}: the model has no such layer."
            )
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


def _outputs(flat: Params, layer: str) -> int:
    """With no bias to tell, all of a kernel's axes but the first are outputs, except in `out`."""
    if f"{layer}/bias" in flat:
        return int(flat[f"{layer}/bias"].size)
    return math.prod(flat[f"{layer}/kernel"].shape[-1 if layer.endswith("/out") else 1 :])


def _layers(flat: Params) -> list[str]:
    return [name.removesuffix(_DOWN) for name in flat if name.endswith(_DOWN)]


def _readers(module: Any, params: Params, size: Size | None) -> set[str] | None:
    """The layers that are our `Dense`, or None if all are."""
    if is_stock(module):
        return None
    found = set()

    def note(call: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
        if isinstance(context.module, Dense):
            found.add("/".join(context.module.path))
        return call(*args, **kwargs)

    images = jax.ShapeDtypeStruct((1, *size_of(module, size), channels_of(module)), np.float32)
    with nn.intercept_methods(note):
        run = plainly_run(module).apply
        jax.eval_shape(lambda *given: run(*given, train=False), as_variables(params), images)
    return found
