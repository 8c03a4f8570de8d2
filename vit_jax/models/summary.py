"""Describes a model in one line of text."""

from typing import Any

import jax

from vit_jax.models import backbone
from vit_jax.models.params.tree import Params, param_shapes, parameter_count, shapes_of
from vit_jax.ops import hardware
from vit_jax.ops.attention import kernel_name


def summary(
    module: Any, *, train: bool, params: Params | None = None, size: backbone.Size | None = None
) -> str:
    """Returns the log's line on a model and how it runs. Passing `params` saves tracing it.

    `size` is that of its preprocessing, which is what it really runs at.
    """
    kernels = " and ".join(_attention_kernels(module, train)) or "none"
    devices = f"{jax.device_count()} x {hardware.device_kind()}"
    if jax.process_count() > 1:
        devices += f", on {jax.process_count()} hosts"
    return (
        f"Model: {architecture(module, params, size)}. Precision: {backbone.precision_of(module)}. "
        f"Attention kernel: {kernels}. Devices: {devices}."
    )


def architecture(module: Any, params: Params | None, size: backbone.Size | None = None) -> str:
    """Returns a model's class, its numbers of parameters and classes, and any image size."""
    count = parameter_count(shapes_of(params) if params else param_shapes(module))
    name, counts = type(module).__name__, f"{count:,} parameters, {module.num_classes} classes"
    if backbone.is_dense(module):
        within = f", images within {size[0]}x{size[1]} px" if size else ""
        return f"{name} on {type(backbone.backbone_of(module)).__name__}, {counts}{within}"
    size = size or (backbone.size_of(module) if backbone.is_resizable(module) else None)
    return f"{name}, {counts}, {size[0]}x{size[1]} px" if size else f"{name}, {counts}"


def _attention_kernels(module: Any, train: bool) -> list[str]:
    """Returns the names of the kernels that the model's attention is known to run on."""
    body, precision = backbone.backbone_of(module), backbone.precision_of(module)
    has_dropout = train and getattr(body, "attention_dropout_rate", 0) > 0
    head_sizes = getattr(body, "head_sizes", ())
    kernels = {kernel_name(size, precision, drops_weights=has_dropout) for size in head_sizes}
    return sorted(kernels.union(getattr(module, "head_kernels", ())))
