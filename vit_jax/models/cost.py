"""Counts a model's multiply-accumulates, which papers often report as FLOPs."""

import itertools
import math
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from vit_jax.models.backbone import channels_of, has_built_in_class, is_dense, is_resizable, size_of
from vit_jax.models.fields import without_scan_or_remat
from vit_jax.models.layers import Upsample
from vit_jax.models.params.tree import abstract_params, as_variables
from vit_jax.models.transformer import Attention


def multiply_accumulates(
    module: nn.Module, params: dict[str, Any], size: tuple[int, int] | None = None
) -> int:
    """Counts one image's work in dense layers, convolutions and attention's two products.

    Mask R-CNN's two heads, whose work depends on what the image holds, are left out.
    """
    method, counts = "__call__", []
    merges = getattr(module, "merge_tokens", 0)
    if has_built_in_class(module) and not (is_dense(module) or "pooling" in params or merges):
        # `__call__` may skip most of the last block, which papers count. So trace `features`, and
        # add the layers that follow it.
        method, readout = "features", ("projection", "pre_logits", "head")
        counts = [params[name]["kernel"].size for name in readout if name in params]

    def count(call: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
        output, layer = call(*args, **kwargs), context.module
        if context.method_name != "__call__":
            return output
        if isinstance(layer, Attention):
            counts.append(2 * output.size * args[1].shape[1])
        elif (kernel := layer.get_variable("params", "kernel")) is not None:
            features = getattr(layer, "features", None)
            width = math.prod(features) if isinstance(features, tuple) else kernel.shape[-1]
            uses = output.size // width  # How many times the whole kernel is applied.
            counts.append(uses * kernel.size // (4 if isinstance(layer, Upsample) else 1))
        return output

    def run(params: dict[str, Any]) -> Any:
        images = jnp.zeros((1, *(size or size_of(module)), channels_of(module)))
        return without_scan_or_remat(module).apply(
            as_variables(params), images, train=False, method=method
        )

    with nn.intercept_methods(count):
        jax.eval_shape(run, params)
    return sum(counts)


def cost_by_area(module: Any) -> np.polynomial.Polynomial:
    """Returns the multiply-accumulates as a quadratic in the pixel count, fitted at three sizes."""
    unit = 32  # A side that every stride and window of the model divides.
    if is_resizable(module):
        ratios = getattr(module, "sr_ratios", itertools.repeat(1))
        windows = (stride * ratio for stride, ratio in zip(module.strides, ratios, strict=False))
        unit = math.lcm(unit, *getattr(module, "patch_size", ()), *windows)
    sizes = [(unit * n, unit * n) for n in (4, 8, 16)]
    counts = [multiply_accumulates(module, abstract_params(module, size), size) for size in sizes]
    return np.polynomial.Polynomial.fit(np.prod(sizes, axis=1), counts, 2)
