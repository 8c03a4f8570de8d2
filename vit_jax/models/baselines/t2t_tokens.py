"""T2T-ViT's Tokens-to-Token module, and the two kinds of attention in its blocks."""

import functools
import math

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float

from vit_jax.models.layers import Dense, LayerNorm, to_map, to_tokens
from vit_jax.models.params.tree import STATISTICS
from vit_jax.models.shapes import Images, Map, Tokens
from vit_jax.models.transformer import Attention, BlockOptions, Mlp
from vit_jax.ops.convolution import shifted_maps
from vit_jax.ops.matmul import contract, matmul

SOFT_SPLITS = ((7, 4, 2), (3, 2, 1), (3, 2, 1))  # Window, stride and padding.

OneHead = Float[Array, "batch tokens 1 width"]


class TokensToToken(nn.Module):
    """Soft split, block, soft split, block, soft split, and a projection to `width`."""

    width: int
    token_block: str
    token_size: int
    dropout_rate: float
    options: BlockOptions

    @nn.compact
    def __call__(self, x: Images, *, train: bool) -> Tokens:
        options = self.options

        def step(block: TokenBlock, x: Map, split: tuple[int, int, int]) -> Map:
            tokens, grid = to_tokens(soft_split(x, *split))
            return to_map(block(tokens, train=train), grid)  # The paper's re-structurization.

        for index, split in enumerate(SOFT_SPLITS[:-1], 1):
            block = TokenBlock(
                self.token_block, self.token_size, self.dropout_rate, options, name=f"step{index}"
            )
            apply = functools.partial(step, split=split)
            x = (nn.remat(apply) if options.remat else apply)(block, x)
        tokens, _ = to_tokens(soft_split(x, *SOFT_SPLITS[-1]))
        project = Dense((self.width,), options.precision, options.kernel_init, name="projection")
        return project(tokens)


def soft_split(x: Map, window: int, stride: int, padding: int) -> Map:
    """Flattens each window into one token: by channel, then row and column, as torch's `unfold`."""
    x = jnp.pad(x, ((0, 0), (padding, padding), (padding, padding), (0, 0)))
    taps = shifted_maps(x, (window, window), (stride, stride))
    return jnp.stack(taps, axis=-1).reshape(*taps[0].shape[:3], -1)


class TokenBlock(nn.Module):
    """A pre-norm block with one head. It narrows the tokens, so its first skip adds the values."""

    kind: str
    width: int
    dropout_rate: float
    options: BlockOptions

    @nn.compact
    def __call__(self, x: Tokens, *, train: bool) -> Tokens:
        options, is_performer = self.options, self.kind == "performer"
        dense = functools.partial(
            Dense, precision=options.precision, kernel_init=options.kernel_init
        )
        dropout = nn.Dropout(self.dropout_rate, deterministic=not train)

        y = LayerNorm(options.norm_eps, name="LayerNorm_0")(x)
        query, key, value = (
            dense((1, self.width), use_bias=is_performer, name=name)(y)
            for name in ("query", "key", "value")
        )
        if is_performer:
            attended = Performer(name="performer")(query, key, value)
        else:  # The authors scale by the width of the input, and not of the head.
            query *= math.sqrt(self.width / x.shape[-1])
            attended = Softmax(1, options)(query, key, train=train, values=value)
        x = value[:, :, 0] + dropout(dense((self.width,), input_axes=2, name="out")(attended))

        y = LayerNorm(options.norm_eps, name="LayerNorm_1")(x)
        return x + dropout(Mlp(self.width, options, name="MlpBlock_0")(y, train=train))


class Softmax(Attention):
    """The usual attention, on queries, keys and values that are already projected."""

    @nn.compact
    def __call__(  # type: ignore[override]
        self, query: OneHead, key: OneHead, *, train: bool, values: OneHead
    ) -> OneHead:
        return self.attend(query, key, values, train=train)


class Performer(nn.Module):
    """Attention in linear time (Choromanski et al., arXiv 2009.14794), always in float32.

    exp(q . k) is estimated by f(q) . f(k), where f(x) = exp(Wx - |x|^2 / 2) / sqrt(m) and the m
    orthogonal rows of W are drawn once.
    """

    @nn.compact
    def __call__(self, query: OneHead, key: OneHead, value: OneHead) -> OneHead:
        width = query.shape[-1]
        m = width // 2
        draw = nn.initializers.orthogonal(math.sqrt(m))
        w = self.variable(STATISTICS, "w", lambda: draw(self.make_rng("params"), (m, width)))

        def features(x: Tokens) -> Float[Array, "batch tokens m"]:
            half_square = jnp.square(x).sum(axis=-1, keepdims=True) / 2
            return jnp.exp(matmul(x, w.value.T, "float32") - half_square) / math.sqrt(m)

        query, key, value = features(query[:, :, 0]), features(key[:, :, 0]), value[:, :, 0]
        summary = contract("bkm,bkd->bmd", key, value, "float32")
        total = contract("bqm,bm->bq", query, key.sum(axis=1), "float32")
        attended = contract("bqm,bmd->bqd", query, summary, "float32") / (total[..., None] + 1e-8)
        return attended[:, :, None]
