"""A model in one line."""

from typing import Any

import jax

from vit_jax.models import backbone
from vit_jax.models.params.tree import Params, param_shapes, parameter_count, shapes_of


def summary(module: Any, *, train: bool, params: Params | None = None) -> str:
    """A line for the log: the model, and how and where it runs. `params` spare a trace."""
    kernels = backbone.attention_kernels(module, train=train)
    devices, hosts = jax.devices(), jax.process_count()
    return (
        f"Model: {architecture(module, params)}. Precision: {backbone.precision_of(module)}. "
        f"Attention kernel: {' and '.join(kernels) or 'none'}. "
        f"Devices: {len(devices)} x {devices[0].device_kind}{f', on {hosts} hosts' * (hosts > 1)}."
    )


def architecture(module: Any, params: Params | None, size: backbone.Size | None = None) -> str:
    """Its class and its sizes."""
    count = parameter_count(shapes_of(params) if params else param_shapes(module))
    name, sizes = type(module).__name__, f"{count:,} parameters, {module.num_classes} classes"
    if backbone.is_dense(module):
        return f"{name} on {type(backbone.body_of(module)).__name__}, {sizes}"
    size = backbone.size_of(module) if backbone.is_resizable(module) else size
    return f"{name}, {sizes}" + (f", {size[0]}x{size[1]} px" if size else "")
