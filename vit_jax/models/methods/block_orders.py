"""Later papers' orders of the encoder block's layers. A ViT's field `block` chooses one."""

from vit_jax.models.layers import identity
from vit_jax.models.shapes import Tokens
from vit_jax.models.transformer import EncoderBlock, TokenFunction


class PostNormBlock(EncoderBlock):
    """Swin V2's block (arXiv 2111.09883): z' = LN(MSA(z)) + z, and then z = LN(MLP(z')) + z'."""

    def __call__(
        self, x: Tokens, *, train: bool, after_attention: TokenFunction = identity
    ) -> Tokens:
        y = self.norm_0(self.msa(x, train))
        x = self.queries(x) + self.drop_path(self.scale_0(y), train=train)
        x = after_attention(x)
        y = self.norm_1(self.mlp(x, train))
        return x + self.drop_path(self.scale_1(y), train=train)


class ParallelBlock(EncoderBlock):
    """ViT-22B's block (arXiv 2302.05442): z' = MSA(LN(z)) + MLP(LN(z)) + z, with a single norm."""

    def __call__(
        self, x: Tokens, *, train: bool, after_attention: TokenFunction = identity
    ) -> Tokens:
        y = self.norm_0(x)
        y = self.msa(y, train) + self.mlp(self.queries(y), train)
        return after_attention(self.queries(x) + self.drop_path(self.scale_0(y), train=train))


BLOCKS = {"pre_norm": EncoderBlock, "post_norm": PostNormBlock, "parallel": ParallelBlock}
