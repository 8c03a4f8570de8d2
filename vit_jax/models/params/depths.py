"""Finds how deep in a ViT, PVT or ResNet each parameter lies, for `layer_decay`."""

import re
from collections.abc import Collection

_BLOCK = re.compile(r"(?:Transformer/encoderblock_|stage(\d)_block)(\d+)/")
_STAGE = re.compile(r"stage(\d)_(embedding|positions|norm)")
# What comes after the last block, and what comes before the first.
_TOP = re.compile(
    r"(head|pre_logits|projection|pooling|(stage4_|pooled_|Transformer/encoder_)?norm)/"
)
_BOTTOM = re.compile(
    r"(cls|dist|registers)$|(embedding(_norm)?|Transformer/(posembed_input|pre_norm))/"
    r"|(stem|stem_conv|stem_norm|(conv|gn)_root|block\d)/"
)


def known_depths(names: Collection[str]) -> dict[str, int]:
    """Returns `layers_below_head`, less any parameter that a subclass adds outside the blocks."""
    patterns, depths = (_BLOCK, _STAGE, _TOP, _BOTTOM), layers_below_head(names)
    return {name: depths[name] for name in names if any(p.match(name) for p in patterns)}


def layers_below_head(names: Collection[str]) -> dict[str, int]:
    """Returns 0 for the head and the final norm, 1 for the last block, and so on, as BEiT counts.

    All that comes before the first block is one more layer. What lies between two of PVT's stages
    counts as the block beside it in its own stage.
    """
    matches = {name: _BLOCK.match(name) for name in names}
    # The stage and the index of each parameter's block. A ViT has only stage 1.
    places = {name: (int(match[1] or 1), int(match[2])) for name, match in matches.items() if match}
    blocks = set(places.values())

    def blocks_from(stage: int, index: int = 0) -> int:
        """Counts the blocks from this one up to the head."""
        return sum(block >= (stage, index) for block in blocks)

    def depth(name: str) -> int:
        if _TOP.match(name):
            return 0
        if name in places:
            return blocks_from(*places[name])
        # PVT's class token joins in the last stage, and ViT has only one.
        stage = max(blocks, default=(1, 0))[0] if name == "cls" else 1
        if part := _STAGE.match(name):
            stage = int(part[1])
            if part[2] == "norm":
                return blocks_from(stage + 1) + 1
        return blocks_from(stage) + (stage == 1)

    return {name: depth(name) for name in names}
