"""LoRA (Hu et al., arXiv 2106.09685): a kernel W is frozen, and W + scale * down @ up is used.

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
from vit_jax.models.backbone import Size, channels_of, is_dense, size_of
from vit_jax.models.fields import is_built_in, without_scan_or_remat
from vit_jax.models.layers import Dense
from vit_jax.models.params.tree import Params, as_variables, flatten, nest
from vit_jax.ops.matmul import matmul

_DOWN, _UP, _SCALE = "/lora/down/kernel", "/lora/up/kernel", "/lora/scale"
# The layers that each name in `lora.targets` stands for.
_LAYERS: dict[str, tuple[str, ...]] = {target: (target,) for target in lists.LORA_TARGETS}
_LAYERS["mlp"] = ("Dense_0", "Dense_gate", "Dense_1")


def with_adapters(
    params: Params, settings: LoraSettings, seed: int, module: Any = None, size: Size | None = None
) -> Params:
    """Adds adapters that change nothing yet: `up` is zero, and `down` starts as torch's `Linear`.

    If `module` is given, only layers that would read an adapter get one, and each target must
    match a layer. `size` is its images' height and width.
    """
    flat, targets, rank = flatten(params), lists.lora_parts(settings), settings.rank
    wanted = {layer for target in targets for layer in _LAYERS[target]}
    kernels = [name for name in sorted(flat) if name.endswith("/kernel")]
    layers = [name.removesuffix("/kernel") for name in kernels if name.split("/")[-2] in wanted]
    if is_dense(module):  # Its head is trained whole.
        layers = [layer for layer in layers if layer.startswith("backbone/")]
    if module is not None and not is_built_in(module):
        adaptable = _adaptable_layers(module, params, size)
        layers = [layer for layer in layers if layer in adaptable]
    if not layers:
        raise UserError("LoRA adapts Transformer blocks, and this model has none; use method=full.")
    found = {layer.split("/")[-1] for layer in layers}
    for target in targets:
        if module is not None and found.isdisjoint(_LAYERS[target]):
            raise UserError(
                f"lora.targets={target} has no effect, because the model has no such layer."
            )
    rng = np.random.default_rng(seed)
    for layer in layers:
        outputs = _output_size(flat, layer)
        inputs = flat[f"{layer}/kernel"].size // outputs
        down = rng.uniform(-1, 1, (inputs, rank)) / math.sqrt(inputs)
        flat[layer + _DOWN] = down.astype(np.float32)
        flat[layer + _UP] = np.zeros((rank, outputs), np.float32)
        flat[layer + _SCALE] = np.array((settings.alpha or rank) / rank, np.float32)
    return nest(flat)


def is_trained(name: str) -> bool:
    """Returns whether a parameter is one of an adapter's two matrices."""
    return name.endswith((_DOWN, _UP))


def merge_adapters(params: Params) -> Params:
    """Adds each adapter into its kernel, which gives an ordinary model with the same outputs."""
    flat = flatten(params)
    for layer in _layers_with_adapters(flat):
        down, up, scale = (flat.pop(layer + part) for part in (_DOWN, _UP, _SCALE))
        kernel = flat[f"{layer}/kernel"]
        flat[f"{layer}/kernel"] = kernel + scale * matmul(down, up, "float32").reshape(kernel.shape)
    return nest(flat)


def adapted_layers(params: Params) -> Params:
    """Returns what merging would lose: the adapters, and their layers' original kernels."""
    flat = flatten(params)
    names = (
        layer + part
        for layer in _layers_with_adapters(flat)
        for part in ("/kernel", _DOWN, _UP, _SCALE)
    )
    return nest({name: flat[name] for name in names})


def _output_size(flat: Params, layer: str) -> int:
    """Returns a dense layer's number of outputs. Attention's kernels have an axis for the heads."""
    if f"{layer}/bias" in flat:
        return int(flat[f"{layer}/bias"].size)
    return math.prod(flat[f"{layer}/kernel"].shape[-1 if layer.endswith("/out") else 1 :])


def _layers_with_adapters(flat: Params) -> list[str]:
    return [name.removesuffix(_DOWN) for name in flat if name.endswith(_DOWN)]


def _adaptable_layers(module: Any, params: Params, size: Size | None) -> set[str]:
    """Traces a user's module, and returns its layers that are `Dense`, and so read adapters."""
    found = set()

    def record(call: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
        if isinstance(context.module, Dense):
            found.add("/".join(context.module.path))
        return call(*args, **kwargs)

    images = jax.ShapeDtypeStruct((1, *size_of(module, size), channels_of(module)), np.float32)
    with nn.intercept_methods(record):
        run = without_scan_or_remat(module).apply
        jax.eval_shape(lambda *given: run(*given, train=False), as_variables(params), images)
    return found
