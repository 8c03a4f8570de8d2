"""Shows where a model looks: attention weights, maps and distances, filters and position tables.

Attention weights are recomputed from the queries and keys of an intercepted forward pass. So the
models hold no code for this, and an ordinary call pays nothing.
"""

from collections import OrderedDict  # `jit` would sort a plain one.
from collections.abc import Callable
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from vit_jax.errors import UserError
from vit_jax.models.backbone import backbone_of, channels_of, is_dense, is_resizable, size_of
from vit_jax.models.fields import without_scan_or_remat
from vit_jax.models.params.tree import Params, flatten, input_kernels
from vit_jax.models.pooling import AttentionPooling
from vit_jax.models.pvt import POOLED_GRID, PyramidVisionTransformer
from vit_jax.models.shapes import Images
from vit_jax.models.transformer import Attention
from vit_jax.models.variants import Network
from vit_jax.models.vit import VisionTransformer
from vit_jax.ops.matmul import contract
from vit_jax.ops.positions import Grid, sincos_table

Transformer = VisionTransformer | PyramidVisionTransformer
Variables = dict[str, Any]
# A class token and any others in front of the patches are the first queries and keys.
Probabilities = Float[Array, "batch heads queries keys"]


class TokenGrid(NamedTuple):
    """Tokens that lie on a `grid` from the image's top left, each covering `size` pixels."""

    grid: Grid
    size: tuple[float, float]

    @property
    def tokens(self) -> int:
        """The number of tokens on the grid, which leaves out any class token."""
        return self.grid[0] * self.grid[1]

    def centres(self) -> Float[np.ndarray, "tokens 2"]:
        """Returns each token's centre as (y, x), in pixels."""
        return (np.indices(self.grid).reshape(2, -1).T + 0.5) * self.size

    def spread(
        self, values: Float[Array, "batch tokens"], shape: tuple[int, ...]
    ) -> Float[Array, "batch height width"]:
        """Returns an image in which each pixel has its token's value, or 0 if it has no token."""
        on_grid = values[:, -self.tokens :].reshape(-1, *self.grid)
        rows, columns = (
            np.minimum((np.arange(length) + 0.5) // size, cells).astype(int)
            for length, size, cells in zip(shape, self.size, self.grid, strict=True)
        )
        return jnp.pad(on_grid, ((0, 0), (0, 1), (0, 1)))[:, rows][:, :, columns]


class BlockLayout(NamedTuple):
    """Where one block's queries and keys lie on the image."""

    stage: int
    queries: TokenGrid
    keys: TokenGrid


def transformer_of(module: Network) -> Transformer:
    """Returns the module's ViT or PVT, or raises an error if its attention can't be drawn."""
    body = backbone_of(module)
    if not isinstance(body, Transformer):
        raise UserError(
            f"A {type(body).__name__} has no attention that can be drawn; ViT and PVT have."
        )
    if body.attention_layer is not Attention:
        raise UserError("The weights of another attention_layer can't be recomputed, to be drawn.")
    if getattr(body, "merge_tokens", 0):
        raise UserError("Merged tokens lie on no grid, so attention is shown only without them.")
    if getattr(body, "differential", False):
        raise UserError("Differential attention has negative weights, which can't be drawn.")
    return body


def attention_weights(module: Network, variables: Variables, images: Images) -> list[Probabilities]:
    """Returns softmax(q k^T / sqrt(d)) for each block in turn."""
    return _record_weights(module, variables, images)[0]


def _record_weights(
    module: Network, variables: Variables, images: Images
) -> tuple[list[Probabilities], list[Probabilities]]:
    """Returns the blocks' attention weights, and those of the attention pooling if there is any."""
    body = transformer_of(module)
    blocks: list[Probabilities] = []
    pooling: list[Probabilities] = []

    def record(call: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
        layer, method = context.module, context.method_name
        if not isinstance(layer, Attention):
            return call(*args, **kwargs)
        if method == "__call__" and getattr(layer.parent, "class_token_only", False):
            return call(args[1], args[1], **kwargs)[:, :1]  # The other queries are wanted too.
        output = call(*args, **kwargs)
        if method == "prepare_qk":
            query, key = output
            logits = contract("bqhd,bkhd->bhqk", query * query.shape[-1] ** -0.5, key, "float32")
            found = pooling if isinstance(layer.parent, AttentionPooling) else blocks
            found.append(jax.nn.softmax(logits))
        return output

    with nn.intercept_methods(record):
        plain = without_scan_or_remat(module)
        plain.apply(variables, images, train=False, method=None if body is module else "features")
    return blocks, pooling


def attention_maps(
    module: Network, variables: Variables, images: Images, block: int = -1
) -> dict[str, Float[Array, "batch height width"]]:
    """Returns named maps, the size of the images, of the attention that each pixel receives.

    A ViT gives the rollout through all its blocks, and each head of `block`. A PVT gives two maps
    for each stage's last block: the attention overall, and from the token at the centre.
    """
    body, shape = transformer_of(module), images.shape[1:3]
    weights, pooling = _record_weights(module, variables, images)
    layouts = _block_layouts(body, shape)
    if isinstance(body, VisionTransformer):
        if not -len(weights) <= block < len(weights):
            raise UserError(f"The model's blocks are 0 to {len(weights) - 1}, not {block}.")
        readout = _vit_readout(body, weights[0], pooling)
        heads = jnp.einsum("bq,bhqk->hbk", readout, weights[block], precision="highest")
        maps = {"rollout": rollout(weights, readout)}
        maps |= {f"head {index}": head for index, head in enumerate(heads)}
        return OrderedDict((name, layouts[0].keys.spread(maps[name], shape)) for name in maps)

    if block != -1:
        raise UserError("Only a ViT takes a block; PVT shows the last one of each stage.")
    overall, centre = {}, {}
    for stage, index in {layout.stage: index for index, layout in enumerate(layouts)}.items():
        _, queries, keys = layouts[index]  # The stage's last block.
        mean, (rows, columns) = weights[index].mean(axis=1), queries.grid
        count = mean.shape[1]  # The head reads the class token if there is one, or else the mean.
        readout = np.eye(1, count)[0] if count > queries.tokens else np.full(count, 1 / count)
        overall[f"stage {stage}"] = keys.spread((readout[:, None] * mean).sum(axis=1), shape)
        middle = mean[:, rows // 2 * columns + columns // 2 - queries.tokens]
        centre[f"stage {stage}, from the centre"] = keys.spread(middle, shape)
    return OrderedDict(overall | centre)


def rollout(
    weights: list[Probabilities], readout: Float[Array | np.ndarray, "*batch tokens"]
) -> Float[Array, "batch tokens"]:
    """Returns readout^T A_L ... A_1, with A = (I + the heads' mean) / 2 (Abnar, Zuidema, 2020)."""
    flow = jnp.broadcast_to(readout, (len(weights[0]), readout.shape[-1]))
    for layer in reversed(weights):
        flow = (flow + contract("bq,bqk->bk", flow, layer.mean(axis=1), "float32")) / 2
    return flow


def attention_distances(
    module: Network, variables: Variables, images: Images
) -> list[Float[Array, "batch heads"]]:
    """Returns, for each block, the mean distance in pixels from a patch to what it attends to."""
    layouts, distances = _block_layouts(transformer_of(module), images.shape[1:3]), []
    all_weights = attention_weights(module, variables, images)
    for weights, (_, queries, keys) in zip(all_weights, layouts, strict=True):
        offsets = jnp.asarray(queries.centres())[:, None] - keys.centres()
        among_patches = weights[..., -queries.tokens :, -keys.tokens :]
        weighted = (among_patches * jnp.linalg.norm(offsets, axis=-1)).sum(axis=(2, 3))
        distances.append(weighted / among_patches.sum(axis=(2, 3)))
    return distances


def _block_layouts(module: Transformer, shape: tuple[int, ...]) -> list[BlockLayout]:
    """Returns each block's layout on an image of this height and width."""
    if isinstance(module, VisionTransformer):
        stem = module.strides[0] // module.patch_size[0]
        cells = TokenGrid(module.grid(shape), (module.strides[0], stem * module.patch_size[1]))
        return [BlockLayout(1, cells, cells)] * module.num_layers
    layouts = []
    for stage, (rows, columns) in enumerate(module.grids(shape)):
        stride, ratio = module.strides[stage], module.sr_ratios[stage]
        keys = TokenGrid((rows // ratio, columns // ratio), (stride * ratio,) * 2)
        if module.linear_attention:
            size = (rows * stride / POOLED_GRID[0], columns * stride / POOLED_GRID[1])
            keys = TokenGrid(POOLED_GRID, size)
        queries = TokenGrid((rows, columns), (stride, stride))
        layouts += [BlockLayout(stage + 1, queries, keys)] * module.depths[stage]
    return layouts


def first_filters(module: Network, params: Params) -> Float[np.ndarray, "kh kw c filters"] | None:
    """Returns the kernel of the convolution that reads the pixels, or None unless there is one."""
    arrays = _backbone_params(module, params)
    if channels_of(module) == 3:
        found = [x for key, x in arrays.items() if key.endswith("kernel") and x.shape[2:-1] == (3,)]
    else:  # A depthwise kernel has the shape of a grey one.
        found = [arrays[name] for name in input_kernels(backbone_of(module))]
    found = [x for x in found if x.ndim == 4]
    return np.asarray(found[0]) if len(found) == 1 else None


def position_tables(module: Network, params: Params) -> dict[Grid, Float[Array, "1 slots width"]]:
    """Returns each position table, learned or sin-cos, keyed by its grid."""
    body, size = backbone_of(module), size_of(module)
    if isinstance(body, VisionTransformer) and body.position_embedding == "sincos2d":
        return {body.grid(size): sincos_table(body.grid(size), body.hidden_size)}
    grids = body.position_grids(size) if is_resizable(body) else {}
    arrays = _backbone_params(module, params)  # T2T-ViT's fixed table is not among them.
    return {grid: arrays[name] for name, grid in grids.items() if name in arrays}


def _backbone_params(module: Network, params: Params) -> dict[str, Any]:
    return flatten(params["backbone"] if is_dense(module) else params)


def _vit_readout(
    vit: VisionTransformer, weights: Probabilities, pooling: list[Probabilities]
) -> Float[Array | np.ndarray, "*batch tokens"]:
    """Returns each token's share in the vector that the head reads."""
    batch, _, count, _ = weights.shape
    is_class = np.arange(count) <= vit.distillation_token
    is_pooled = np.arange(count) >= (0 if vit.pool_prefix else sum(vit.prefix_tokens.values()))
    if pooling:
        return jnp.pad(pooling[0].mean(axis=(1, 2)), ((0, 0), (count - int(is_pooled.sum()), 0)))
    masks = [is_class] if vit.classifier.startswith("token") else [is_pooled]
    if vit.classifier == "token_gap":
        masks.append(is_pooled)
    return jnp.broadcast_to(np.mean([mask / mask.sum() for mask in masks], axis=0), (batch, count))
