"""Where a model looks. The weights are recomputed from the queries and keys of a forward pass,
so the models hold no code for this, and an ordinary call pays nothing.
"""

import itertools
from collections import OrderedDict  # `jit` would sort a plain one.
from collections.abc import Callable
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from vit_jax.errors import UserError
from vit_jax.models.backbone import body_of, channels_of, is_dense, is_ours, is_resizable, size_of
from vit_jax.models.fields import plainly_run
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


class Cells(NamedTuple):
    """Tokens that lie on a `grid` from the image's top left, each `size` pixels high and wide."""

    grid: Grid
    size: tuple[float, float]

    @property
    def tokens(self) -> int:
        """Their number, which leaves out a class token."""
        return self.grid[0] * self.grid[1]

    def centres(self) -> Float[np.ndarray, "tokens 2"]:
        """In pixels."""
        return (np.indices(self.grid).reshape(2, -1).T + 0.5) * self.size

    def spread(
        self, values: Float[Array, "batch tokens"], shape: tuple[int, ...]
    ) -> Float[Array, "batch height width"]:
        """Each pixel gets its token's value, or zero if no token covers it."""
        on_grid = values[:, -self.tokens :].reshape(-1, *self.grid)
        rows, columns = (
            np.minimum((np.arange(length) + 0.5) // size, cells).astype(int)
            for length, size, cells in zip(shape, self.size, self.grid, strict=True)
        )
        return jnp.pad(on_grid, ((0, 0), (0, 1), (0, 1)))[:, rows][:, :, columns]


class Block(NamedTuple):
    """Where one block's queries and keys lie."""

    stage: int
    queries: Cells
    keys: Cells


def transformer_of(module: Network) -> Transformer:
    """The module itself or its backbone, if that has attention."""
    body = body_of(module)
    if not isinstance(body, Transformer):
        known = "" if is_ours(body) and not hasattr(body, "head_sizes") else " that can be drawn"
        raise UserError(f"A {type(body).__name__} has no attention{known}; ViT and PVT have.")
    if body.attention_layer is not Attention:
        raise UserError("The weights of another attention_layer can't be recomputed, to be drawn.")
    if getattr(body, "merge_tokens", 0):
        raise UserError("Merged tokens lie on no grid, so attention is shown only without them.")
    if getattr(body, "differential", False):
        raise UserError("Differential attention has negative weights, which can't be drawn.")
    return body


def attention_weights(module: Network, variables: Variables, images: Images) -> list[Probabilities]:
    """softmax(q k^T / sqrt(d)) of each block in turn."""
    return _all_weights(module, variables, images)[0]


def _all_weights(
    module: Network, variables: Variables, images: Images
) -> tuple[list[Probabilities], list[Probabilities]]:
    """Those of the blocks, and those of the attention pooling if it is run."""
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
        if method == "compared":
            query, key = output
            logits = contract("bqhd,bkhd->bhqk", query * query.shape[-1] ** -0.5, key, "float32")
            found = pooling if isinstance(layer.parent, AttentionPooling) else blocks
            found.append(jax.nn.softmax(logits))
        return output

    with nn.intercept_methods(record):
        plain = plainly_run(module)
        plain.apply(variables, images, train=False, method=None if body is module else "features")
    return blocks, pooling


def attention_maps(
    module: Network, variables: Variables, images: Images, block: int = -1
) -> dict[str, Float[Array, "batch height width"]]:
    """Maps in the images' own pixels. docs/pictures.md says what each shows."""
    body, shape = transformer_of(module), images.shape[1:3]
    (weights, pooling), blocks = _all_weights(module, variables, images), blocks_of(body, shape)
    if isinstance(body, VisionTransformer):
        if not -len(weights) <= block < len(weights):
            raise UserError(f"The model's blocks are 0 to {len(weights) - 1}, not {block}.")
        cells = blocks[0].keys
        readout = _vit_readout(body, weights[0], pooling)
        heads = jnp.einsum("bq,bhqk->hbk", readout, weights[block], precision="highest")
        maps = {"rollout": rollout(weights, readout)}
        maps |= {f"head {index}": head for index, head in enumerate(heads)}
        return OrderedDict((name, cells.spread(x, shape)) for name, x in maps.items())

    if block != -1:
        raise UserError("Only a ViT takes a block; PVT shows the last one of each stage.")
    last = {place.stage: (x.mean(axis=1), place) for x, place in zip(weights, blocks, strict=True)}
    overall, centre = {}, {}
    for stage, (x, (_, queries, keys)) in last.items():
        shares, (rows, columns) = _readout(x[:, None], queries), queries.grid
        overall[f"stage {stage}"] = keys.spread((shares[:, None] * x).sum(axis=1), shape)
        middle = x[:, rows // 2 * columns + columns // 2 - queries.tokens]
        centre[f"stage {stage}, from the centre"] = keys.spread(middle, shape)
    return OrderedDict(overall | centre)


def rollout(
    weights: list[Probabilities], readout: Float[Array | np.ndarray, "*batch tokens"]
) -> Float[Array, "batch tokens"]:
    """readout^T A_L ... A_1, where A = (I + the heads' mean) / 2 (Abnar and Zuidema, 2020)."""
    flow = jnp.broadcast_to(readout, (len(weights[0]), readout.shape[-1]))
    for layer in reversed(weights):
        flow = (flow + contract("bq,bqk->bk", flow, layer.mean(axis=1), "float32")) / 2
    return flow


def attention_distances(
    module: Network, variables: Variables, images: Images
) -> list[Float[Array, "batch heads"]]:
    """For each block, the pixels from a patch to those that it attends to, on average."""
    blocks, distances = blocks_of(transformer_of(module), images.shape[1:3]), []
    for x, (_, queries, keys) in zip(
        attention_weights(module, variables, images), blocks, strict=True
    ):
        offsets = jnp.asarray(queries.centres())[:, None] - keys.centres()
        x = x[..., -queries.tokens :, -keys.tokens :]
        weighted = (x * jnp.linalg.norm(offsets, axis=-1)).sum(axis=(2, 3))
        distances.append(weighted / x.sum(axis=(2, 3)))
    return distances


def blocks_of(module: Transformer, shape: tuple[int, ...]) -> list[Block]:
    """Each block's place on an image of this height and width."""
    if isinstance(module, VisionTransformer):
        stem = module.strides[0] // module.patch_size[0]
        cells = Cells(module.grid(shape), (module.strides[0], stem * module.patch_size[1]))
        return [Block(1, cells, cells)] * module.num_layers
    stages = []
    for stage, (rows, columns) in enumerate(module.grids(shape)):
        stride, ratio = module.strides[stage], module.sr_ratios[stage]
        keys = Cells((rows // ratio, columns // ratio), (stride * ratio,) * 2)
        if module.linear_attention:
            size = (rows * stride / POOLED_GRID[0], columns * stride / POOLED_GRID[1])
            keys = Cells(POOLED_GRID, size)
        queries = Cells((rows, columns), (stride, stride))
        stages.append([Block(stage + 1, queries, keys)] * module.depths[stage])
    return [*itertools.chain(*stages)]


def first_filters(module: Network, params: Params) -> Float[np.ndarray, "kh kw c filters"] | None:
    """The kernel of the convolution that reads the pixels, if there is just one."""
    arrays = _of_body(module, params)
    if channels_of(module) == 3:
        found = [x for key, x in arrays.items() if key.endswith("kernel") and x.shape[2:-1] == (3,)]
    else:  # A depthwise kernel has the shape of a grey one.
        found = [arrays[name] for name in input_kernels(body_of(module))]
    found = [x for x in found if x.ndim == 4]
    return np.asarray(found[0]) if len(found) == 1 else None


def position_tables(module: Network, params: Params) -> dict[Grid, Float[Array, "1 slots width"]]:
    """Each position table, learned or fixed, under its grid."""
    body, size = body_of(module), size_of(module)
    if isinstance(body, VisionTransformer) and body.position_embedding == "sincos2d":
        return {body.grid(size): sincos_table(body.grid(size), body.hidden_size)}
    grids = body.position_grids(size) if is_resizable(body) else {}
    arrays = _of_body(module, params)  # T2T-ViT's fixed table is not among them.
    return {grid: arrays[name] for name, grid in grids.items() if name in arrays}


def _of_body(module: Network, params: Params) -> dict[str, Any]:
    return flatten(params["backbone"] if is_dense(module) else params)


def _vit_readout(
    vit: VisionTransformer, weights: Probabilities, pooling: list[Probabilities]
) -> Float[Array, "batch tokens"]:
    """Each token's share in what the head reads."""
    batch, _, count, _ = weights.shape
    tokens = np.arange(count) <= vit.distillation_token
    pooled = np.arange(count) >= (0 if vit.pool_prefix else sum(vit.prefix_tokens.values()))
    if pooling:
        return jnp.pad(pooling[0].mean(axis=(1, 2)), ((0, 0), (count - int(pooled.sum()), 0)))
    read = [tokens] if vit.classifier.startswith("token") else [pooled]
    read += [pooled] if vit.classifier == "token_gap" else []
    return jnp.broadcast_to(np.mean([x / x.sum() for x in read], axis=0), (batch, count))


def _readout(weights: Probabilities, queries: Cells) -> Float[np.ndarray, " queries"]:
    """Each query's share in what the head reads: the class token, or else the mean."""
    count = weights.shape[2]
    return np.eye(1, count)[0] if count > queries.tokens else np.full(count, 1 / count)
