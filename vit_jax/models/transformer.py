"""The attention module and the encoder block that ViT and PVT share.

Parameters have the names and shapes of Google's published ViT checkpoints.
"""

import dataclasses
import functools
from collections.abc import Callable

import flax.linen as nn
from jax.nn.initializers import Initializer
from jaxtyping import Array, Bool, Float

from vit_jax.models.layers import Dense, DropPath, LayerNorm, in_chunks
from vit_jax.models.shapes import Tokens
from vit_jax.ops import hardware
from vit_jax.ops.activations import gelu
from vit_jax.ops.attention import attention

# Builds a layer, from tokens to tokens, inside the module that calls it.
LayerFactory = Callable[[], Callable[[Array], Array]]


@dataclasses.dataclass(frozen=True)
class BlockOptions:
    """What all the blocks of one model have in common."""

    precision: str
    gelu: str
    norm_eps: float
    dropout_rate: float
    attention_dropout_rate: float
    kernel_init: Initializer
    mlp_bias_init: Initializer = nn.initializers.zeros
    remat: bool = False
    scan_layers: bool = False


class Attention(nn.Module):
    """Multi-head attention of `x` to `context` (ViT Eq. 5-8, PVT Eq. 1-2).

    DETR takes its `values` from other tokens than its keys, and hides padding with `visible`.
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
        options, width = self.options, x.shape[-1]
        dense = functools.partial(
            Dense, precision=options.precision, kernel_init=options.kernel_init
        )
        heads = (self.num_heads, width // self.num_heads)
        query = dense(heads, name="query")(x)
        key = dense(heads, name="key")(context)
        value = dense(heads, name="value")(context if values is None else values)
        rate = options.attention_dropout_rate
        dropout = nn.Dropout(rate, deterministic=False) if train and rate else None
        attended = attention(query, key, value, options.precision, dropout, visible)
        return dense((width,), input_axes=2, name="out")(attended)


class Mlp(nn.Module):
    """Two dense layers with a GELU between them, and optionally a `mixing` layer before it."""

    hidden_size: int
    options: BlockOptions
    mixing: LayerFactory | None = None

    @nn.compact
    def __call__(self, x: Tokens, *, train: bool) -> Tokens:
        # With a convolution in it, the time goes on moving the hidden map rather than on matmuls.
        # Training keeps that map whole for the gradient, so it gains nothing from chunks.
        chunked, (batch, tokens, _) = self.mixing and not train, x.shape
        chunks = hardware.chunk_count(batch, tokens * self.hidden_size) if chunked else 1
        return in_chunks(self, functools.partial(Mlp._layers, train=train), x, chunks)

    @nn.nowrap
    def _layers(self, x: Tokens, *, train: bool) -> Tokens:
        options = self.options
        dense = functools.partial(
            Dense,
            precision=options.precision,
            kernel_init=options.kernel_init,
            bias_init=options.mlp_bias_init,
        )
        hidden = dense((self.hidden_size,), name="Dense_0")(x)
        if self.mixing:
            hidden = self.mixing()(hidden)
        hidden = nn.Dropout(options.dropout_rate)(
            gelu(hidden, options.gelu, options.precision), not train
        )
        return dense((x.shape[-1],), name="Dense_1")(hidden)


class EncoderBlock(nn.Module):
    """A pre-norm Transformer block.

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

    @nn.compact
    def __call__(self, x: Tokens, *, train: bool) -> Tokens:
        options = self.options
        attend = Attention(self.num_heads, options, name="MultiHeadDotProductAttention_0")
        mlp = Mlp(self.mlp_dim, options, self.mixing, name="MlpBlock_0")
        dropout = nn.Dropout(options.dropout_rate, deterministic=not train)
        # The name seeds the masks, so a resumed run depends on it.
        drop_path = functools.partial(DropPath(self.drop_path_rate, name="Dropout_1"), train=train)

        y = LayerNorm(options.norm_eps, name="LayerNorm_0")(x)
        context = self.reduction()(y) if self.reduction else y
        if self.class_token_only:
            x, y = x[:, :1], y[:, :1]
        x = x + drop_path(dropout(attend(y, context, train=train)))  # ViT Eq. 2

        y = LayerNorm(options.norm_eps, name="LayerNorm_1")(x)
        return x + drop_path(dropout(mlp(y, train=train)))  # ViT Eq. 3


def drop_path_rates(last_rate: float, num_blocks: int) -> list[float]:
    """Stochastic depth rises linearly, from zero in the first block to `last_rate`."""
    return [last_rate * index / max(num_blocks - 1, 1) for index in range(num_blocks)]
