"""The attention module and the encoder block that ViT and PVT share.

Parameters have the names and shapes of Google's published ViT checkpoints.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import flax.linen as nn
from jax.nn.initializers import Initializer
from jaxtyping import Array, Bool, Float

from vit_jax.models.layers import NORMS, Dense, DropPath, LayerScale
from vit_jax.models.methods.token_merging import Merging
from vit_jax.models.shapes import Tokens
from vit_jax.ops.activations import gelu
from vit_jax.ops.attention import attention
from vit_jax.ops.cpu.chunks import in_cache
from vit_jax.ops.positions import Grid, rotate

# Builds a layer, from tokens to tokens, inside the module that calls it.
LayerFactory = Callable[[], Callable[[Array], Array]]
# A class that is built and called as the one that it stands in for.
Layer = Callable[..., nn.Module]


@dataclasses.dataclass(frozen=True)
class BlockOptions:
    """What a run of blocks has in common. Any other tokens come before the `grid`'s.

    `VisionTransformer` describes the options after that. `depth` counts the blocks before this one,
    and is set only for differential attention.
    """

    precision: str
    gelu: str
    norm_eps: float
    dropout_rate: float
    attention_dropout_rate: float
    kernel_init: Initializer
    mlp_bias_init: Initializer = nn.initializers.zeros
    remat: bool = False
    scan_layers: bool = False
    grid: Grid | None = None
    block: str = "pre_norm"
    norm: str = "layer"
    layer_scale: float | None = None
    swiglu: bool = False
    qk_norm: bool = False
    attention_norm: bool = False
    mlp_norm: bool = False
    qkv_bias: bool = True
    key_bias: bool = True
    proj_bias: bool = True
    rotary_base: float | None = None
    depth: int | Array | None = None

    def norm_layer(self, name: str) -> nn.Module:
        """A new norm, inside the module that asks for it."""
        return NORMS[self.norm](self.norm_eps, name=name)


class Attention(nn.Module):
    """Multi-head attention of `x` to `context` (ViT Eq. 5-8, PVT Eq. 1-2).

    DETR takes its `values` from other tokens than its keys, and hides padding with `visible`.
    Another kind of attention overrides `attend`, or the whole call.
    """

    num_heads: int
    options: BlockOptions

    @nn.compact
    def __call__(
        self,
        x: Tokens,
        context: Float[Array, "batch keys width"],
        *,
        train: bool,
        values: Float[Array, "batch keys width"] | None = None,
        visible: Bool[Array, "batch keys"] | None = None,
        merging: Merging | None = None,
    ) -> Tokens:
        options, width = self.options, x.shape[-1]
        dense = functools.partial(
            Dense,
            precision=options.precision,
            kernel_init=options.kernel_init,
            use_bias=options.qkv_bias,
        )
        heads = (self.num_heads, width // self.num_heads)
        query = dense(heads, name="query")(x)
        key = dense(heads, use_bias=options.qkv_bias and options.key_bias, name="key")(context)
        value = dense(heads, name="value")(context if values is None else values)
        given: dict[str, Any] = {} if visible is None else {"visible": visible}
        if merging:
            merging.observe(key)
            given["bias"] = merging.bias(key.shape[1])
        pair = self.compared(query, key, merging) if merging else self.compared(query, key)
        attended = self.attend(*pair, value, train=train, **given)
        if options.attention_norm:
            attended = options.norm_layer("norm")(attended.reshape(x.shape)).reshape(query.shape)
        return dense((width,), input_axes=2, use_bias=options.proj_bias, name="out")(attended)

    def compared(
        self, query: Array, key: Array, merging: Merging | None = None
    ) -> tuple[Array, Array]:
        """The queries and keys as they are multiplied: perhaps normalised, and perhaps rotated."""
        options = self.options
        tokens, places = (merging.tokens, merging.places) if merging else (key.shape[1], None)
        if options.qk_norm:
            query = options.norm_layer("query_norm")(query)
            key = options.norm_layer("key_norm")(key)
        if options.rotary_base and options.grid:
            query, key = (
                rotate(x, options.grid, tokens, options.rotary_base, places) for x in (query, key)
            )
        return query, key

    @nn.nowrap
    def attend(
        self,
        query: Float[Array, "batch queries heads d"],
        key: Float[Array, "batch keys heads d"],
        value: Float[Array, "batch keys heads d"],
        *,
        train: bool,
        visible: Bool[Array, "batch keys"] | None = None,
        bias: Float[Array, "batch keys"] | None = None,
    ) -> Float[Array, "batch queries heads d"]:
        """softmax(q k^T / sqrt(d)) v."""
        rate = self.options.attention_dropout_rate
        dropout = nn.Dropout(rate, deterministic=False) if train and rate else None
        return attention(query, key, value, self.options.precision, dropout, visible, bias)


class Mlp(nn.Module):
    """Two dense layers with a GELU between them, and optionally a `mixing` layer before it.

    SwiGLU (Shazeer, 2020) multiplies by the SiLU of a third layer, in the GELU's place.
    """

    hidden_size: int
    options: BlockOptions
    mixing: LayerFactory | None = None

    @nn.compact
    def __call__(self, x: Tokens, *, train: bool) -> Tokens:
        options = self.options
        dense = functools.partial(
            Dense,
            precision=options.precision,
            kernel_init=options.kernel_init,
            bias_init=options.mlp_bias_init,
            use_bias=options.proj_bias,
        )
        hidden = dense((self.hidden_size,), name="Dense_0")(x)
        if self.mixing:
            hidden = self.mixing()(hidden)
        if options.swiglu:
            hidden *= nn.silu(dense((self.hidden_size,), name="Dense_gate")(x))
        else:
            hidden = gelu(hidden, options.gelu, options.precision)
        hidden = nn.Dropout(options.dropout_rate)(hidden, not train)
        if options.mlp_norm:
            hidden = options.norm_layer("norm")(hidden)
        return dense((x.shape[-1],), name="Dense_1")(hidden)


class EncoderBlock(nn.Module):
    """A Transformer block. It is pre-norm, unless its options give another order.

    Attributes:
      reduction: PVT's spatial reduction, which shortens the sequence that gives keys and values.
      mixing: PVTv2's depthwise convolution inside the MLP.
      class_token_only: computes the first token's output alone, for a last block whose other
        outputs nothing reads.
    """

    num_heads: int
    mlp_dim: int
    options: BlockOptions
    drop_path_rate: float | Array = 0.0
    reduction: LayerFactory | None = None
    mixing: LayerFactory | None = None
    class_token_only: bool = False
    attention_layer: Layer = Attention
    mlp_layer: Layer = Mlp

    @nn.compact
    def __call__(self, x: Tokens, *, train: bool, merging: Merging | None = None) -> Tokens:
        options, given = self.options, {"merging": merging} if merging else {}
        attend = self.attention_layer(
            self.num_heads, options, name="MultiHeadDotProductAttention_0"
        )
        mlp = self.mlp_layer(self.mlp_dim, options, self.mixing, name="MlpBlock_0")
        dropout = nn.Dropout(options.dropout_rate, deterministic=not train)
        # The name seeds the masks, so a resumed run depends on it.
        drop_path = functools.partial(DropPath(self.drop_path_rate, name="Dropout_1"), train=train)

        def norm(branch: int, y: Tokens) -> Tokens:
            return options.norm_layer(f"LayerNorm_{branch}")(y)

        def msa(y: Tokens) -> Tokens:
            context = self.reduction()(y) if self.reduction else y
            return dropout(attend(wanted(y), context, train=train, **given))

        def ffn(y: Tokens) -> Tokens:
            values = y.shape[1] * self.mlp_dim if self.mixing else 0
            return dropout(in_cache(mlp, y, values, train=train))

        def residual(branch: int, y: Tokens) -> Tokens:
            if options.layer_scale is not None:
                y = LayerScale(options.layer_scale, name=f"LayerScale_{branch}")(y)
            return drop_path(y)

        def wanted(y: Tokens) -> Tokens:
            return y[:, :1] if self.class_token_only else y

        def merged(y: Tokens) -> Tokens:
            return merging(y) if merging else y

        if options.block == "post_norm":  # Swin V2, arXiv 2111.09883
            x = merged(wanted(x) + residual(0, norm(0, msa(x))))
            return x + residual(1, norm(1, ffn(x)))
        y = norm(0, x)
        if options.block == "parallel":  # ViT-22B, arXiv 2302.05442
            return merged(wanted(x) + residual(0, msa(y) + ffn(wanted(y))))
        x = merged(wanted(x) + residual(0, msa(y)))  # ViT Eq. 2
        return x + residual(1, ffn(norm(1, x)))  # ViT Eq. 3


def drop_path_rates(last_rate: float, num_blocks: int) -> list[float]:
    """Stochastic depth rises linearly, from zero in the first block to `last_rate`."""
    return [last_rate * index / max(num_blocks - 1, 1) for index in range(num_blocks)]
