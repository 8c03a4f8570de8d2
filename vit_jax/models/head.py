"""A classifier's head: which layers it is, what it reads, and applying it alone.

In a module of unknown insides, it is the layers whose shapes follow `num_classes`.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from vit_jax.errors import UserError
from vit_jax.models.backbone import Size, channels_of, is_dense, is_ours, size_of
from vit_jax.models.fields import with_fields
from vit_jax.models.layers import Dense
from vit_jax.models.params.tree import (
    Params,
    abstract_params,
    as_variables,
    flatten,
    nest,
    param_shapes,
)
from vit_jax.models.shapes import Images
from vit_jax.ops.matmul import affine


class Scaling(NamedTuple):
    """Outputs are multiplied and then shifted. A tuple has one number, or one for each output."""

    scale: tuple[float, ...]
    offset: tuple[float, ...]

    @classmethod
    def of(cls, scale: Any, offset: Any) -> Self:
        """From numbers or arrays."""
        return cls(*(tuple(np.ravel(x).astype(float).tolist()) for x in (scale, offset)))

    def applied(self, outputs: Any) -> Any:
        """On the devices or on the host."""
        return outputs * np.array(self.scale, np.float32) + np.array(self.offset, np.float32)

    def then(self, other: "Scaling") -> Self:
        """Both, in turn."""
        scale = np.array(other.scale)
        return self.of(scale * self.scale, scale * self.offset + other.offset)


def head_layers(module: Any, size: Size | None = None) -> tuple[str, ...]:
    """Their `/`-joined names. A parameter outside any layer is one itself."""
    if is_ours(module) or is_dense(module):
        return ("head",)
    count = module.num_classes or 1
    ours, more = (
        param_shapes(with_fields(module, num_classes=n), size) for n in (count, count + 1)
    )
    changed = (name for name in ours if ours[name] != more.get(name))
    return tuple(dict.fromkeys(name.rpartition("/")[0] or name for name in changed))


def is_within(name: str, layers: tuple[str, ...]) -> bool:
    """Whether a parameter belongs to one of some layers."""
    return f"{name}/".startswith(tuple(f"{layer}/" for layer in layers))


def split_head(module: nn.Module, params: Params, size: Size) -> tuple[Params, Params]:
    """The parameters below the head, and the head's."""
    flat, layers = flatten(params), head_layers(module, size)
    head = {name: flat.pop(name) for name in [*flat] if is_within(name, layers)}
    return nest(flat), nest(head)


def embed(module: Any, params: Params, images: Images) -> Float[Array, "batch width"]:
    """What the head reads. The head's own parameters may be left out."""
    return _up_to_head(module, params, images)[0]


def apply_head(
    module: nn.Module, params: Params, size: Size, x: Float[Array, "batch width"]
) -> Float[Array, "batch classes"]:
    """The logits of what `embed` gave, for a module that `require_linear_head` accepts."""
    (layer,) = head_layers(module, size)
    head = functools.reduce(dict.__getitem__, layer.split("/"), params)
    return affine(
        x, head["kernel"], head.get("bias", jnp.zeros(head["kernel"].shape[1])), "float32"
    )


def can_scale_head(module: nn.Module, size: Size) -> bool:
    """Whether the outputs are those of one dense layer with a bias."""
    try:
        require_linear_head(module, size)
    except UserError:
        return False
    return is_ours(module) or f"{head_layers(module, size)[0]}/bias" in param_shapes(module, size)


def scaled_head(module: nn.Module, params: Params, size: Size, scaling: Scaling) -> Params:
    """The parameters of a head that gives the scaled outputs, if `can_scale_head`."""
    (layer,), flat = head_layers(module, size), flatten(params)
    kernel, bias = (np.asarray(flat[f"{layer}/{name}"]) for name in ("kernel", "bias"))
    kernel = kernel * np.array(scaling.scale, np.float32)
    return nest({f"{layer}/kernel": kernel, f"{layer}/bias": scaling.applied(bias)})


def require_linear_head(module: nn.Module, size: Size) -> None:
    """Refuses a module whose logits are anything but one dense layer's output."""

    def check(params: Params, images: Images) -> None:
        if not _up_to_head(module, params, images)[1]:
            raise UserError(
                f"method=linear trains one dense layer that gives the logits, and "
                f"{type(module).__name__} ends in more than that; use method=full."
            )

    if not is_ours(module):
        jax.eval_shape(check, abstract_params(module, size), _one_image(module, size))


def require_logits(module: Any, size: Size) -> None:
    """Refuses a module that does not return one row of logits for each image."""
    if is_ours(module):
        if "unpooled" in getattr(module, "classifier", ""):
            raise UserError("An unpooled model can't classify; set --config.model.classifier.")
        return
    output = jax.eval_shape(
        lambda params, images: module.apply(as_variables(params), images, train=False),
        abstract_params(module, size),
        _one_image(module, size),
    )
    if getattr(output, "shape", None) != (1, module.num_classes):
        raise UserError(
            f"For one image, {type(module).__name__} must return logits of shape "
            f"(1, {module.num_classes}), and returns {jax.tree.map(lambda x: x.shape, output)}."
        )


def _one_image(module: nn.Module, size: Size) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct((1, *size, channels_of(module)), jnp.float32)


def _up_to_head(module: Any, params: Params, images: Images) -> tuple[Array, bool]:
    """The head's input, and whether the head is a dense layer whose output is the model's."""
    run = functools.partial(module.apply, as_variables(params), images, train=False)
    if not module.num_classes:
        return run(), False
    layers, calls = head_layers(module, size_of(module, (images.shape[1], images.shape[2]))), []

    def skip_head(call: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
        layer = context.module
        if context.method_name != "__call__" or "/".join(layer.path) not in layers:
            return call(*args, **kwargs)
        logits = jnp.zeros((*args[0].shape[:-1], module.num_classes))
        calls.append((args[0], logits, type(layer) in (Dense, nn.Dense)))
        return logits

    with nn.intercept_methods(skip_head):
        output = run()
    if len(calls) != 1 or not (calls[0][0].ndim == 2 or is_ours(module)):
        raise UserError(
            f"Features are the vector that a head reads, and {type(module).__name__} has no single "
            "layer that takes one to num_classes outputs."
        )
    ((x, logits, is_linear),) = calls
    return x.astype(jnp.float32), is_linear and output is logits
