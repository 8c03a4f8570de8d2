"""Answers the questions that a run or an export has about a model's fields.

None of this affects what a model computes, so it is kept out of the models' classes.
"""

import logging
import math
from collections.abc import Sequence
from typing import Any

from vit_jax.models import checks
from vit_jax.models.backbone import backbone_of
from vit_jax.models.baselines.t2t import TokensToTokenViT
from vit_jax.models.baselines.tnt import TransformerInTransformer
from vit_jax.models.methods.token_merging import supports_merging
from vit_jax.models.pvt import PyramidVisionTransformer
from vit_jax.models.vit import VisionTransformer

_LOG = logging.getLogger(__name__)


def unused_fields(module: Any) -> dict[str, str]:
    """Returns the backbone's fields that have no effect, each with the reason."""
    model = backbone_of(module)
    if isinstance(model, PyramidVisionTransformer):
        return model.unused_fields
    unused = _unused_vit_fields(model) if isinstance(model, VisionTransformer) else {}
    if isinstance(model, TokensToTokenViT) and model.token_block != "performer":
        unused["performer_dropout_rate"] = "there is no performer"
    has_blocks = isinstance(model, VisionTransformer | TokensToTokenViT | TransformerInTransformer)
    if has_blocks and model.num_layers < 2:
        unused["drop_path_rate"] = "it rises from 0 in the first block"
    return unused


def merging_fields(
    module: Any, share: float, size: tuple[int, int], depths: Sequence[float]
) -> dict[str, Any]:
    """Returns the fields that merge away a share of a ViT's patches, or {} if the module can't.

    The merging blocks are those at `depths`, which are shares of the model's depth. With no
    `depths`, the module's own `merge_blocks` decides. `size` is the images' height and width.
    """
    if not (isinstance(module, VisionTransformer) and supports_merging(module)):
        return {}
    blocks = blocks_at(depths, module.num_layers) or module.merge_blocks
    count = merge_count(share, math.prod(module.grid(size)), len(blocks) or module.num_layers)
    return {"merge_tokens": count, "merge_blocks": blocks} if count else {}


def blocks_at(depths: Sequence[float], num_blocks: int) -> tuple[int, ...]:
    """Returns the indices of the blocks that end nearest to some shares of the model's depth."""
    # Merging in the last block would save too little, so the one before it stands in.
    counts = (min(int(depth * num_blocks + 0.5), num_blocks - 1) for depth in depths)
    return tuple(sorted({max(count - 1, 0) for count in counts}))


def merge_count(share: float, num_patches: int, num_blocks: int) -> int:
    """Returns how many tokens each block must merge, to come nearest to removing that share."""

    def merged_share(count: int) -> float:
        left = num_patches
        for _ in range(num_blocks):
            left -= min(count, left // 2)
        return 1 - left / num_patches

    count = min(range(num_patches // 2 + 1), key=lambda count: abs(merged_share(count) - share))
    if count and abs(merged_share(count) - share) > 0.1:
        message = "In %d block(s), %.2f of the patches are merged away, and not %g."
        _LOG.warning(message, num_blocks, merged_share(count), share)
    return count


def _unused_vit_fields(vit: VisionTransformer) -> dict[str, str]:
    no_table = vit.position_embedding != "learned"
    pools = vit.classifier in ("gap", "token_gap", "map")
    stem_has_gelu = vit.stem_widths and not vit.stem_strides
    has_gelu = not vit.swiglu or vit.classifier == "map" or stem_has_gelu
    return checks.reasons_for_unused(
        resnet_width_factor=(vit.resnet_layers is None, "the model is not a hybrid"),
        resnet_numerics=(vit.resnet_layers is None, "the model is not a hybrid"),
        position_resize=(no_table, "no table is learned"),
        prefix_positions=(no_table or not vit.prefix_tokens, "no table has rows for such tokens"),
        pool_prefix=(not (pools and vit.prefix_tokens), "no such tokens could be pooled"),
        rotary_base=(not vit.rotary_positions, "the positions are not rotary"),
        pooling_sizes=(vit.classifier != "map", "there is no attention pooling"),
        proportional_attention=(not vit.merge_tokens, "no tokens are merged"),
        merge_blocks=(not vit.merge_tokens, "no tokens are merged"),
        key_bias=(not vit.qkv_bias, "qkv_bias is off"),
        gelu=(not has_gelu, "SwiGLU takes its place"),
    )
