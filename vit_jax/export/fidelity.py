"""How the model that a format can hold differs from the one that was to be exported."""

import dataclasses
import functools

import jax
import numpy as np
from jaxtyping import Float

from vit_jax import models
from vit_jax.errors import NotFiniteOutputError, UserError
from vit_jax.models import advice
from vit_jax.models.fields import is_stock
from vit_jax.models.inference import embeddings, infer
from vit_jax.models.params.tree import as_variables, overlaid
from vit_jax.ops.positions import sincos_table
from vit_jax.ops.resize import resize
from vit_jax.weights.description import describe_type
from vit_jax.weights.weights import Weights

# How far another program's numerics may move the outputs, as a share of the largest of them.
# In ViT-B/16, another epsilon moves them by 0.004%, and the other form of GELU by 0.5%.
TOLERANCE = 1e-2

NUMERICS = ("gelu", "norm_eps", "patch_norm_eps", "reduction_norm_eps", "resnet_numerics")


def require_stock(weights: Weights, format: str) -> None:
    """A format that holds only arrays would be read as the stock model, with other outputs."""
    if not is_stock(weights.module):
        raise UserError(
            f"The {format} format can't hold the code of a {describe_type(weights.module)}; "
            "use onnx."
        )


def with_stored_table(weights: Weights) -> tuple[Weights, list[str]]:
    """Other programs' ViTs always have a learned table, so a fixed one or none is written out."""
    old = weights.module
    if getattr(old, "position_embedding", "learned") in ("learned", "rotary"):
        return weights, []
    module = models.with_fields(old, position_embedding="learned")
    (grid,) = module.position_grids(module.image_size).values()
    table = np.zeros((1, grid[0] * grid[1], module.hidden_size), np.float32)
    differences = []
    if old.position_embedding == "sincos2d":
        table = np.asarray(sincos_table(grid, module.hidden_size))
        differences.append(
            "The sincos2d positions are stored as a table, so other programs give the same "
            f"logits only at {module.image_size[0]}x{module.image_size[1]} px."
        )
    slots = sum(module.prefix_tokens.values()) if module.prefix_positions else 0
    table = np.pad(table, ((0, 0), (slots, 0), (0, 0)))
    params = overlaid(weights.params, {"Transformer": {"posembed_input": {"pos_embedding": table}}})
    return dataclasses.replace(weights, module=module, params=params), differences


def require_close_numerics(
    weights: Weights, theirs: models.Classifier, reader: str, remedy: str
) -> None:
    """Refuses the export if the numerics of the `reader`'s module move the model's outputs.

    The features that the head reads are compared too. A head that is still zero, or that adds a
    regression's large mean, would otherwise hide the difference.
    """
    ours = models.fields_of(weights.module)
    changed = {x: getattr(theirs, x) for x in NUMERICS if getattr(theirs, x, None) != ours.get(x)}
    idle = advice.unused_fields(weights.module)
    changed = {name: x for name, x in changed.items() if name not in idle}
    if not changed:
        return
    images, variables = probe_images(weights, 2), as_variables(weights.params)

    def run(module: models.Classifier) -> list[np.ndarray]:
        results = (
            infer(module, "__call__", variables, images),
            embeddings(module, variables, images),
        )
        return [np.asarray(x) for x in results]

    expected, found = run(weights.module), run(models.with_fields(weights.module, **changed))
    if not all(np.isfinite(x).all() for x in expected):
        raise NotFiniteOutputError
    pairs = zip(expected, found, strict=True)
    gap = np.max([np.abs(y - x).max() / (np.abs(x).max() or 1) for x, y in pairs])
    fields = ", and ".join(
        f"{name} {x} where the model has {ours[name]}" for name, x in changed.items()
    )
    if not gap <= TOLERANCE:
        raise UserError(
            f"{reader} would use {fields}. That moves the outputs by {gap:.2%} of the largest, and "
            f"an export may differ by {TOLERANCE:.1%}. Export with {remedy} instead."
        )


def left_to_the_reader(weights: Weights) -> list[str]:
    """What the weights mean, where that is not what other programs take for granted."""
    pp, told = weights.preprocessing, []
    if weights.problem == "multi_label":
        told.append("The model is multi-label: apply a sigmoid to each output, and no softmax.")
    if weights.problem == "regression":
        told.append("The model is a regression: its outputs are the values, so apply no softmax.")
    if pp.background is not None:
        told.append(
            f"Lay transparent images on the grey level {pp.background}, of 255; other programs "
            "drop their transparency."
        )
    if pp.levels is not None:
        told.append(
            f"Scale images of over 8 bits so that {pp.levels[0]:g} is black and {pp.levels[1]:g} "
            "white, in 256 levels; other programs clip them, or take the type's whole range."
        )
    if len(pp.mean) == 1:
        told.append("The model takes one channel, so convert images to grey and not to RGB.")
    return told


def probe_images(weights: Weights, count: int) -> Float[np.ndarray, "count height width channels"]:
    """Smooth noise, whose flat patches show an epsilon's effect as a photograph's do."""
    shape = (count, 4, 4, len(weights.preprocessing.mean))
    coarse = np.random.default_rng(0).uniform(-1, 1, shape).astype(np.float32)
    return np.asarray(resize(jax.device_put(coarse), weights.preprocessing.size, "bilinear"))


def outputs(weights: Weights, images: np.ndarray) -> np.ndarray:
    """The logits, or what a head would read."""
    apply = jax.jit(functools.partial(weights.module.apply, train=False))
    return np.asarray(apply(as_variables(weights.params), images))
