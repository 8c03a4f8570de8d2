"""Draws the figures of the ViT and PVT papers, for any `Model` or a dense model's backbone.

Example:
  >>> figures.position_similarity(vit_jax.load("runs/demo")).savefig("positions.png")
"""

import math
from collections.abc import Iterable

import jax
import numpy as np
from jaxtyping import Float
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from vit_jax import models
from vit_jax.errors import UserError
from vit_jax.model import Model
from vit_jax.models import inspection
from vit_jax.models.backbone import backbone_of
from vit_jax.models.cost import cost_by_area

_FILTER_GRID = (4, 7)
_MAX_TILES = 14
_BASELINES = ("ViT-S_16", "ViT-S_32", "pvt_small", "resnet50")
_LONGEST_SIDE = 1280


class NoSuchFigureError(UserError):
    """The model lacks what a figure would show."""


def filters(model: Model) -> Figure:
    """Draws the principal components of the first layer's filters (ViT's Figure 7)."""
    kernel = inspection.first_filters(model.module, model.variables["params"])
    if kernel is None:
        raise NoSuchFigureError("No single convolution of this model reads the pixels.")
    rows = kernel.reshape(-1, kernel.shape[-1]).T
    components = np.linalg.svd(rows - rows.mean(axis=0), full_matrices=False)[2]
    components = components[: math.prod(_FILTER_GRID)].reshape(-1, *kernel.shape[:3])

    figure = Figure(figsize=(7, 4.4), layout="constrained")
    figure.suptitle(f"Embedding filters: the first {len(components)} principal components")
    for index, component in enumerate(components, 1):
        axes = figure.add_subplot(*_FILTER_GRID, index, xticks=[], yticks=[])
        shades = 0.5 + 0.5 * component / np.abs(component).max()
        axes.imshow(shades if shades.shape[2] == 3 else shades.mean(axis=2), "gray", vmin=0, vmax=1)
    return figure


def position_similarity(model: Model) -> Figure:
    """Draws the cosine between patches' position embeddings and all others (ViT's Figure 7)."""
    tables = inspection.position_tables(model.module, model.variables["params"])
    if not tables:
        raise NoSuchFigureError("This model has no position embedding to draw.")

    side = math.ceil(math.sqrt(len(tables)))
    figure = Figure(figsize=(3.5 * side + 3, 3.5 * side + 2.2), layout="constrained")
    figure.suptitle("Position embedding similarity")
    for index, ((rows, columns), table) in enumerate(tables.items(), 1):
        vectors = np.asarray(table)[0, -rows * columns :].reshape(rows, columns, -1)
        vectors = vectors / np.linalg.norm(vectors, axis=-1, keepdims=True).clip(1e-12)
        step = math.ceil(max(rows, columns) / (_MAX_TILES / side))
        chosen = vectors[step // 2 :: step, step // 2 :: step]
        tiles = np.einsum("ijd,yxd->iyjx", chosen, vectors, optimize=True)
        tiles = np.pad(tiles, ((0, 0), (0, 1), (0, 0), (0, 1)), constant_values=np.nan)
        high, wide = chosen.shape[0] * step, chosen.shape[1] * step
        axes = figure.add_subplot(side, side, index, xlabel="patch column", ylabel="patch row")
        axes.set_title(f"stage {index}" if len(tables) > 1 else "")
        mosaic = tiles.reshape(len(chosen) * (rows + 1), -1)
        drawn = axes.imshow(mosaic, vmin=-1, vmax=1, extent=(-0.5, wide - 0.5, high - 0.5, -0.5))
    figure.colorbar(drawn, ax=figure.axes, label="cosine similarity", shrink=0.7)
    return figure


def attention_distance(
    model: Model, images: Iterable[Float[np.ndarray, "height width channels"]]
) -> Figure:
    """Draws how far each head looks, averaged over some normalised images (ViT's Figure 7)."""
    try:
        inspection.transformer_of(model.module)
    except UserError as error:
        raise NoSuchFigureError(str(error)) from error
    measure = jax.jit(inspection.attention_distances, static_argnums=0)
    by_image = [jax.device_get(measure(model.module, model.variables, x[None])) for x in images]
    if not by_image:
        raise NoSuchFigureError("Attention distance is measured on images, and none are named.")

    figure = Figure(figsize=(6, 4), layout="constrained")
    title = f"Attention distance of each head, over {len(by_image)} image(s)"
    axes = figure.add_subplot(title=title, xlabel="block", ylabel="mean distance, pixels")
    for block, distances in enumerate(zip(*by_image, strict=True)):
        heads = np.concatenate(distances).mean(axis=0)
        axes.scatter([block] * len(heads), heads, color="C0", alpha=0.6)
    axes.set_ylim(bottom=0)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.grid(alpha=0.3)
    return figure


def compute(model: Model | None = None) -> Figure:
    """Draws multiply-accumulates against input size, beside baselines (PVT's Figure 5)."""
    modules = {name: models.get_model(name, image_size=224) for name in _BASELINES}
    if model is not None:
        modules["this model"] = backbone_of(model.module)
    figure = Figure(figsize=(6, 4), layout="constrained")
    axes = figure.add_subplot(title="Compute against input size", xlabel="image side, pixels")
    sides = np.linspace(_LONGEST_SIDE / 8, _LONGEST_SIDE, 36)
    for name, module in modules.items():
        style = "-" if name in _BASELINES else "k--"
        axes.plot(sides, cost_by_area(module)(sides**2) / 1e9, style, label=name)
    axes.set(ylabel="multiply-accumulates, billions", ylim=(0, None))
    axes.grid(alpha=0.3)
    axes.legend(frameon=False)
    return figure
