"""Finds a classifier's head, reads its input, and applies or rescales it alone.

In a user's module, the head is whichever layers change shape when `num_classes` changes.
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
from vit_jax.models.backbone import Size, channels_of, has_built_in_class, is_dense, size_of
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
    """The map `outputs * scale + offset`. Each tuple has one number, or one for each output."""

    scale: tuple[float, ...]
    offset: tuple[float, ...]

    @classmethod
    def of(cls, scale: Any, offset: Any) -> Self:
        """Builds a scaling from numbers or arrays."""
        return cls(*(tuple(np.ravel(x).astype(float).tolist()) for x in (scale, offset)))

    def applied(self, outputs: Any) -> Any:
        """Returns the scaled outputs, for a NumPy or a JAX array."""
        return outputs * np.array(self.scale, np.float32) + np.array(self.offset, np.float32)

    def then(self, other: "Scaling") -> Self:
        """Returns the scaling that applies this one and then `other`."""
        scale = np.array(other.scale)
        return self.of(scale * self.scale, scale * self.offset + other.offset)


def head_layers(module: Any, size: Size | None = None) -> tuple[str, ...]:
    """Returns the `/`-joined names of the head's layers. A top-level parameter counts as one."""
    if has_built_in_class(module) or is_dense(module):
        return ("head",)
    count = module.num_classes or 1
    before = param_shapes(with_fields(module, num_classes=count), size)
    after = param_shapes(with_fields(module, num_classes=count + 1), size)
    changed = (name for name in before if before[name] != after.get(name))
    return tuple(dict.fromkeys(name.rpartition("/")[0] or name for name in changed))


def is_within(name: str, layers: tuple[str, ...]) -> bool:
    """Returns whether the parameter `name` belongs to one of `layers`."""
    return f"{name}/".startswith(tuple(f"{layer}/" for layer in layers))


def split_head(module: nn.Module, params: Params, size: Size) -> tuple[Params, Params]:
    """Splits the parameters into those below the head, and those of the head."""
    flat, layers = flatten(params), head_layers(module, size)
    head = {name: flat.pop(name) for name in [*flat] if is_within(name, layers)}
    return nest(flat), nest(head)


def embed(module: Any, params: Params, images: Images) -> Float[Array, "batch width"]:
    """Returns the vectors that the head reads. `params` need not include the head's own."""
    return _run_up_to_head(module, params, images)[0]


def apply_head(
    module: nn.Module, params: Params, size: Size, x: Float[Array, "batch width"]
) -> Float[Array, "batch classes"]:
    """Turns the vectors from `embed` into logits. The head must be a single dense layer."""
    (layer,) = head_layers(module, size)
    head = functools.reduce(dict.__getitem__, layer.split("/"), params)
    return affine(
        x, head["kernel"], head.get("bias", jnp.zeros(head["kernel"].shape[1])), "float32"
    )


def can_scale_head(module: nn.Module, size: Size) -> bool:
    """Returns whether the model's outputs are those of a single dense layer with a bias."""
    try:
        require_linear_head(module, size)
    except UserError:
        return False
    return has_built_in_class(module) or f"{head_layers(module, size)[0]}/bias" in param_shapes(
        module, size
    )


def scaled_head(module: nn.Module, params: Params, size: Size, scaling: Scaling) -> Params:
    """Returns the head's parameters with a scaling folded in. Check `can_scale_head` first."""
    (layer,), flat = head_layers(module, size), flatten(params)
    kernel, bias = (np.asarray(flat[f"{layer}/{name}"]) for name in ("kernel", "bias"))
    kernel = kernel * np.array(scaling.scale, np.float32)
    return nest({f"{layer}/kernel": kernel, f"{layer}/bias": scaling.applied(bias)})


def require_linear_head(module: nn.Module, size: Size) -> None:
    """Raises an error unless the model's logits are the output of a single dense layer."""

    def check(params: Params, images: Images) -> None:
        _, is_linear = _run_up_to_head(module, params, images)
        if not is_linear:
            raise UserError(
                f"method=linear trains one dense layer that gives the logits, and "
                f"{type(module).__name__} ends in more than that; use method=full."
            )

    if not has_built_in_class(module):
        jax.eval_shape(check, abstract_params(module, size), _one_image(module, size))


def require_logits(module: Any, size: Size) -> None:
    """Raises an error unless the model returns one row of logits for each image."""
    if has_built_in_class(module):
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


def _run_up_to_head(module: Any, params: Params, images: Images) -> tuple[Array, bool]:
    """Returns the head's input, and whether the head is a dense layer that ends the model."""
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
    if len(calls) != 1 or not (calls[0][0].ndim == 2 or has_built_in_class(module)):
        raise UserError(
            f"Features are the vector that a head reads, and {type(module).__name__} has no single "
            "layer that takes one to num_classes outputs."
        )
    ((x, logits, is_linear),) = calls
    return x.astype(jnp.float32), is_linear and output is logits
