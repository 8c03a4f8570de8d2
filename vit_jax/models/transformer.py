"""The Transformer's encoder block, its attention and its MLP, which ViT and PVT share.

Parameters have the names and shapes of Google's published ViT checkpoints. Equation numbers are
those of the ViT paper (arXiv 2010.11929).
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import flax.linen as nn
from jax.nn.initializers import Initializer
from jaxtyping import Array, Bool, Float

from vit_jax.models.layers import Dense, DropPath, LayerNorm, LayerScale, RmsNorm, identity
from vit_jax.models.methods.rotary import Rotary
from vit_jax.models.shapes import Tokens
from vit_jax.ops import positions
from vit_jax.ops.activations import gelu
from vit_jax.ops.attention import attention
from vit_jax.ops.cpu.chunks import infer_in_chunks

# A module's class, or a function that takes the same arguments and builds one.
Layer = Callable[..., nn.Module]
TokenFunction = Callable[[Tokens], Tokens]


@dataclasses.dataclass(frozen=True)
class BlockOptions:
    """The settings that a run of blocks shares. `vit_options.py` explains those with no comment."""

    precision: str  # The type of the matmuls' operands: "float32" or "bfloat16".
    gelu: str  # "exact", "tanh" or "quick".
    norm_eps: float
    dropout_rate: float
    attention_dropout_rate: float
    kernel_init: Initializer
    mlp_bias_init: Initializer = nn.initializers.zeros
    remat: bool = False
    scan_layers: bool = False
    grid: positions.Grid | None = None  # The patches' rows and columns. Other tokens come first.
    norm: str = "layer"
    layer_scale: float | None = None
    swiglu: bool = False
    qk_norm: bool = False
    attention_norm: bool = False  # A norm in front of the attention's output layer.
    mlp_norm: bool = False  # A norm in front of the MLP's output layer.
    qkv_bias: bool = True
    key_bias: bool = True
    proj_bias: bool = True  # For the attention's output layer, and for the whole MLP.
    rotary: Rotary | None = None  # Turns the queries and keys by their positions.
    depth: int | Array | None = None  # The block's index, for methods/differential.py alone.

    def norm_layer(self, name: str) -> nn.Module:
        """Builds a LayerNorm or an RmsNorm, as a child of the calling module."""
        if self.norm == "rms":
            return RmsNorm(self.norm_eps, name=name)
        return LayerNorm(self.norm_eps, self.precision, name=name)

    def scale_layer(self, name: str) -> TokenFunction:
        """Builds a LayerScale, or returns the identity if `layer_scale` is None."""
        return identity if self.layer_scale is None else LayerScale(self.layer_scale, name=name)


class Attention(nn.Module):
    """Multi-head attention of the tokens `x` to the tokens `context` (Eq. 5-8).

    For another kind of attention, override `attend` and hand the class to a model:

        class LinearAttention(Attention):
            def attend(self, query, key, value, *, train): ...

        model = get_model("ViT-B_16", attention_layer=LinearAttention)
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
    ) -> Tokens:
        """DETR passes other tokens to project as `values`, and a `visible` mask of the keys."""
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
        query, key = self.prepare_qk(query, key)
        # A subclass's `attend` need not accept a mask.
        mask: dict[str, Any] = {} if visible is None else {"visible": visible}
        attended = self.attend(query, key, value, train=train, **mask)
        if options.attention_norm:
            attended = options.norm_layer("norm")(attended.reshape(x.shape)).reshape(query.shape)
        return dense((width,), input_axes=2, use_bias=options.proj_bias, name="out")(attended)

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
        """Returns softmax(q k^T / sqrt(d) + bias) v, over the `visible` keys."""
        rate = self.options.attention_dropout_rate
        dropout = nn.Dropout(rate, deterministic=False) if train and rate else None
        return attention(query, key, value, self.options.precision, dropout, visible, bias)

    def prepare_qk(self, query: Array, key: Array) -> tuple[Array, Array]:
        """Applies QK-norm and rotary positions, if the options ask for them."""
        if self.options.qk_norm:
            query = self.options.norm_layer("query_norm")(query)
            key = self.options.norm_layer("key_norm")(key)
        if self.options.rotary:  # The keys are all the tokens, even if only the first has a query.
            query, key = self.rotate(query, key.shape[1]), self.rotate(key, key.shape[1])
        return query, key

    @nn.nowrap
    def rotate(self, x: Array, num_tokens: int, places: Array | None = None) -> Array:
        """Applies rotary positions to the queries or keys of a sequence of `num_tokens`.

        If tokens have been merged away, `places` has the original index of each that is left.
        """
        assert self.options.grid and self.options.rotary
        return self.options.rotary.turn(self, x, self.options.grid, num_tokens, places)


class Mlp(nn.Module):
    """Two dense layers with a GELU between them.

    With SwiGLU (Shazeer, 2020), a gate from a third dense layer replaces the GELU. `mixing` builds
    a layer to run before the activation, such as PVTv2's depthwise convolution.
    """

    hidden_size: int
    options: BlockOptions
    mixing: Layer | None = None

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
        hidden = nn.Dropout(options.dropout_rate)(hidden, deterministic=not train)
        if options.mlp_norm:
            hidden = options.norm_layer("norm")(hidden)
        return dense((x.shape[-1],), name="Dense_1")(hidden)


class EncoderBlock(nn.Module):
    """The pre-norm block: z' = MSA(LN(z)) + z (Eq. 2), and then z = MLP(LN(z')) + z' (Eq. 3).

    With the default fields, `scale_0`, `scale_1`, `drop_path`, `reduce` and `queries` do nothing.

    Attributes:
      drop_path_rate: the chance that training skips a branch for an image (stochastic depth).
      reduction: builds PVT's spatial reduction, which shortens the sequence of keys and values.
      mixing: builds PVTv2's depthwise convolution, which runs inside the MLP.
      class_token_only: compute only the first token's output. This saves work in the last block,
        if the head reads no other token.
    """

    num_heads: int
    mlp_dim: int
    options: BlockOptions
    drop_path_rate: float | Array = 0.0
    reduction: Layer | None = None
    mixing: Layer | None = None
    class_token_only: bool = False
    attention_layer: Layer = Attention
    mlp_layer: Layer = Mlp

    def __call__(
        self, x: Tokens, *, train: bool, after_attention: TokenFunction = identity
    ) -> Tokens:
        """`after_attention` runs between the two equations. Token merging hooks in there."""
        y = self.msa(self.norm_0(x), train)
        x = self.queries(x) + self.drop_path(self.scale_0(y), train=train)  # Eq. 2
        x = after_attention(x)
        y = self.mlp(self.norm_1(x), train)
        return x + self.drop_path(self.scale_1(y), train=train)  # Eq. 3

    def msa(self, x: Tokens, train: bool) -> Tokens:
        """Applies multi-head self-attention, and then dropout."""
        context = self.reduce(x)
        y = self.attention(self.queries(x), context, train=train)
        return self.dropout(y, deterministic=not train)

    def mlp(self, x: Tokens, train: bool) -> Tokens:
        """Applies the MLP, and then dropout."""
        if self.mixing and not train:
            # On a CPU, PVTv2's MLP is faster on a few images at a time. This passes train=False.
            y = infer_in_chunks(self.feed_forward, x, values_per_image=x.shape[1] * self.mlp_dim)
        else:
            y = self.feed_forward(x, train=train)
        return self.dropout(y, deterministic=not train)

    def queries(self, x: Tokens) -> Tokens:
        """Returns the tokens whose outputs the block computes."""
        return x[:, :1] if self.class_token_only else x

    def setup(self) -> None:
        """Builds the layers. Their names key the checkpoints and seed the dropout masks."""
        options = self.options
        self.norm_0 = options.norm_layer("LayerNorm_0")
        self.norm_1 = options.norm_layer("LayerNorm_1")
        self.attention = self.attention_layer(
            self.num_heads, options, name="MultiHeadDotProductAttention_0"
        )
        self.feed_forward = self.mlp_layer(self.mlp_dim, options, self.mixing, name="MlpBlock_0")
        self.dropout = nn.Dropout(options.dropout_rate, name="Dropout_0")
        self.drop_path = DropPath(self.drop_path_rate, name="Dropout_1")
        self.scale_0 = options.scale_layer("LayerScale_0")
        self.scale_1 = options.scale_layer("LayerScale_1")
        self.reduce = self.reduction() if self.reduction else identity


def drop_path_rates(last_rate: float, num_blocks: int) -> list[float]:
    """Returns each block's rate of stochastic depth, which rises linearly from 0 to `last_rate`."""
    return [last_rate * index / max(num_blocks - 1, 1) for index in range(num_blocks)]
