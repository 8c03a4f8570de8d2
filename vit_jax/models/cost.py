"""Counting a model's arithmetic, as papers do."""

import itertools
import math
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from vit_jax.models.backbone import channels_of, is_dense, is_ours, is_resizable, size_of
from vit_jax.models.fields import plainly_run
from vit_jax.models.layers import Upsample
from vit_jax.models.params.tree import abstract_params, as_variables
from vit_jax.models.transformer import Attention


def multiply_accumulates(
    module: nn.Module, params: dict[str, Any], size: tuple[int, int] | None = None
) -> int:
    """For one image: dense layers, convolutions and attention's two products, on every token.

    Mask R-CNN's two heads, whose work depends on what the image holds, are left out.
    """
    # Our classifiers' own call skips most of the last block, which papers count.
    skips = is_ours(module) and not is_dense(module) and "pooling" not in params
    skips = skips and not getattr(module, "merge_tokens", 0)
    method = "features" if skips else "__call__"
    readout = ("projection", "pre_logits", "head") if method == "features" else ()
    counts = [params[name]["kernel"].size for name in readout if name in params]

    def count(call: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
        output, layer = call(*args, **kwargs), context.module
        if context.method_name != "__call__":
            return output
        if isinstance(layer, Attention):
            counts.append(2 * output.size * args[1].shape[1])
        elif (kernel := layer.get_variable("params", "kernel")) is not None:
            upsamples = isinstance(layer, Upsample)
            axes = getattr(layer, "features", None)
            width = math.prod(axes) if isinstance(axes, tuple) else kernel.shape[-1]
            counts.append(output.size // width * kernel.size // (4 if upsamples else 1))
        return output

    def run(params: dict[str, Any]) -> Any:
        images = jnp.zeros((1, *(size or size_of(module)), channels_of(module)))
        return plainly_run(module).apply(as_variables(params), images, train=False, method=method)

    with nn.intercept_methods(count):
        jax.eval_shape(run, params)
    return sum(counts)


def cost_by_area(module: Any) -> np.polynomial.Polynomial:
    """Multiply-accumulates are quadratic in the pixels, so three counts give the whole curve."""
    unit = 32
    if is_resizable(module):
        ratios = getattr(module, "sr_ratios", itertools.repeat(1))
        windows = (a * b for a, b in zip(module.strides, ratios, strict=False))
        unit = math.lcm(unit, *getattr(module, "patch_size", ()), *windows)
    sizes = [(unit * n, unit * n) for n in (4, 8, 16)]
    counts = [multiply_accumulates(module, abstract_params(module, x), x) for x in sizes]
    return np.polynomial.Polynomial.fit(np.prod(sizes, axis=1), counts, 2)
