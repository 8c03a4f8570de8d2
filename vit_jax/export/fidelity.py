"""Checks that another program will get a model's outputs, and says what it must be told."""

import dataclasses

import jax
import numpy as np
from jaxtyping import Float

from vit_jax import models
from vit_jax.config.preprocessing import PILLOW_FILTERS
from vit_jax.data.dense.canvas import Size
from vit_jax.errors import NotFiniteOutputError, UserError
from vit_jax.models import advice
from vit_jax.models.fields import is_built_in
from vit_jax.models.inference import embeddings, infer
from vit_jax.models.params.tree import as_variables, merge_params
from vit_jax.ops.positions import sincos_table
from vit_jax.ops.resize import resize
from vit_jax.weights.description import describe_type
from vit_jax.weights.weights import Weights

# How far another program's numerics may move the outputs, as a share of the largest of them.
# In ViT-B/16, another epsilon moves them by 0.004%, and the other form of GELU by 0.5%.
TOLERANCE = 1e-2

# The fields that other programs can't set, and may have other values for.
NUMERICS = ("gelu", "norm_eps", "patch_norm_eps", "reduction_norm_eps", "resnet_numerics")
# The fields that matter only to initialisation or training, or that every format holds. Each
# format's writer accepts any value of these.
ALWAYS_EXPORTABLE = {
    *("num_classes", "in_channels", "position_resize", "head_bias_init", "precision", "remat"),
    *("scan_layers", "dropout_rate", "attention_dropout_rate", "drop_path_rate", "patch_drop_rate"),
}


def require_builtin_model(weights: Weights, format: str) -> None:
    """Refuses a model with a user's own code, for a format that holds only arrays."""
    if not is_built_in(weights.module):
        raise UserError(
            f"The {format} format can't hold the code of a {describe_type(weights.module)}; "
            "use onnx."
        )


def require_pillow_filter(weights: Weights, reader: str) -> None:
    """Refuses a model whose images the `reader` can't resize as its training did."""
    if (name := weights.preprocessing.filter) not in PILLOW_FILTERS:
        raise UserError(
            f"This model's images are resized with the filter {name}, which {reader} lacks, so "
            "some predictions would change there. To accept that, add --filter=bilinear, or "
            "filter='bilinear' in Python, and score the export with `vit-jax eval --model=FOLDER "
            "--dataset=DATA`. To avoid it, use --format=onnx, or train a classifier with "
            "--config.pp.filter=bilinear."
        )


def with_position_table(weights: Weights) -> tuple[Weights, list[str]]:
    """Returns a ViT with a learned position table, which other programs expect, and warnings."""
    old = weights.module
    if getattr(old, "position_embedding", "learned") in ("learned", "rotary"):
        return weights, []
    module = models.with_fields(old, position_embedding="learned")
    (grid,) = module.position_grids(module.image_size).values()
    table = np.zeros((1, grid[0] * grid[1], module.hidden_size), np.float32)
    warnings = []
    if old.position_embedding == "sincos2d":
        table = np.asarray(sincos_table(grid, module.hidden_size))
        warnings.append(
            "The sincos2d positions are stored as a table, so other programs give the same "
            f"logits only at {module.image_size[0]}x{module.image_size[1]} px."
        )
    slots = sum(module.prefix_tokens.values()) if module.prefix_positions else 0
    table = np.pad(table, ((0, 0), (slots, 0), (0, 0)))
    params = merge_params(
        weights.params, {"Transformer": {"posembed_input": {"pos_embedding": table}}}
    )
    return dataclasses.replace(weights, module=module, params=params), warnings


def require_close_numerics(
    weights: Weights, theirs: models.Classifier, reader: str, remedy: str
) -> None:
    """Refuses the export if the numerics of `theirs`, which the `reader` builds, move the outputs.

    The features that the head reads are compared too. A head that is still zero, or that adds a
    regression's large mean, would otherwise hide the difference.
    """
    ours = models.fields_of(weights.module)
    changed = {x: getattr(theirs, x) for x in NUMERICS if getattr(theirs, x, None) != ours.get(x)}
    unused = advice.unused_fields(weights.module)
    changed = {name: x for name, x in changed.items() if name not in unused}
    if not changed:
        return
    images, variables = probe_images(weights), as_variables(weights.params)

    def run(module: models.Classifier) -> list[np.ndarray]:
        logits = infer(module, "__call__", variables, images)
        return [np.asarray(logits), np.asarray(embeddings(module, variables, images))]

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


def usage_warnings(weights: Weights) -> list[str]:
    """Returns a warning for each way in which the model's inputs or outputs are unusual."""
    pp, warnings = weights.preprocessing, []
    if weights.problem == "multi_label":
        warnings.append("The model is multi-label: apply a sigmoid to each output, and no softmax.")
    if weights.problem == "regression":
        warnings.append(
            "The model is a regression: its outputs are the values, so apply no softmax."
        )
    if pp.background is not None:
        warnings.append(
            f"Lay transparent images on the grey level {pp.background}, of 255; other programs "
            "may drop their transparency."
        )
    if pp.levels is not None:
        warnings.append(
            f"Scale images of over 8 bits so that {pp.levels[0]:g} is black and {pp.levels[1]:g} "
            "white, in 256 levels; other programs clip them, or take the type's whole range."
        )
    if len(pp.mean) == 1:
        warnings.append("The model takes one channel, so convert images to grey and not to RGB.")
    return warnings


def probe_images(weights: Weights, size: Size | None = None) -> Float[np.ndarray, "2 h w channels"]:
    """Returns two images of smooth noise. Like a photograph's, their flat patches test epsilons."""
    shape = (2, 4, 4, len(weights.preprocessing.mean))
    coarse = np.random.default_rng(0).uniform(-1, 1, shape).astype(np.float32)
    return np.asarray(
        resize(jax.device_put(coarse), size or weights.preprocessing.size, "bilinear")
    )
