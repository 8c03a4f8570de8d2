"""Counting a model's arithmetic, as papers do."""

import math
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from vit_jax.models.dense import DenseModel
from vit_jax.models.layers import Dense, Upsample, as_variables
from vit_jax.models.transformer import Attention
from vit_jax.models.variants import Network, with_fields


def multiply_accumulates(
    module: Network, params: dict[str, Any], size: tuple[int, int] | None = None
) -> int:
    """For one image: dense layers, convolutions and attention's two products, on every token.

    Mask R-CNN's two heads, whose work depends on what the image holds, are left out.
    """
    is_dense = isinstance(module, DenseModel)
    readout = () if is_dense else ("pre_logits", "head")
    counts = [params[name]["kernel"].size for name in readout if name in params]

    def count(call: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
        output, layer = call(*args, **kwargs), context.module
        if context.method_name != "__call__":
            return output
        if isinstance(layer, Attention):
            counts.append(2 * output.size * args[1].shape[1])
        elif (kernel := layer.get_variable("params", "kernel")) is not None:
            upsamples = isinstance(layer, Upsample)
            width = math.prod(layer.features) if isinstance(layer, Dense) else kernel.shape[-1]
            counts.append(output.size // width * kernel.size // (4 if upsamples else 1))
        return output

    def run(params: dict[str, Any]) -> Any:
        images = jnp.zeros((1, *(size or module.image_size or ()), 3))
        plain = with_fields(module, remat=False, scan_layers=False)
        method = "__call__" if is_dense else "features"
        return plain.apply(as_variables(params), images, train=False, method=method)

    with nn.intercept_methods(count):
        jax.eval_shape(run, params)
    return sum(counts)
