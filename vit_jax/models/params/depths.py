"""How deep in a model each parameter lies, for layer-wise learning-rate decay."""

import re
from collections.abc import Collection

_BLOCK = re.compile(r"(?:Transformer/encoderblock_|stage(\d)_block)(\d+)/")
_STAGE = re.compile(r"stage(\d)_(embedding|positions|norm)")
_TOP: tuple[str, ...] = (
    "head/",
    "pre_logits/",
    "norm/",
    "stage4_norm/",
    "Transformer/encoder_norm/",
)
_TOP += ("pooling/", "pooled_norm/", "projection/")
_BOTTOM = re.compile(
    r"(cls|dist|registers)$|(embedding(_norm)?|Transformer/(posembed_input|pre_norm))/"
    r"|(stem|stem_conv|stem_norm|(conv|gn)_root|block\d)/"
)


def known_depths(names: Collection[str]) -> dict[str, int]:
    """`layers_below_head`, without the parameters that a subclass has added outside the blocks."""
    patterns, depths = (_BLOCK, _STAGE, _BOTTOM), layers_below_head(names)
    return {x: depths[x] for x in names if x.startswith(_TOP) or any(y.match(x) for y in patterns)}


def layers_below_head(names: Collection[str]) -> dict[str, int]:
    """0 for the head and the closing norm, 1 for the last block, and so on, as BEiT counts.

    All that comes before the first block is one more layer. What lies between two of PVT's stages
    counts as the block beside it in its own stage. In a dense model, all but the backbone is 0.
    """
    if inner := {x: x.removeprefix("backbone/") for x in names if x.startswith("backbone/")}:
        depths = layers_below_head(inner.values())
        return {name: depths[inner[name]] if name in inner else 0 for name in names}
    places = {x: (int(m[1] or 1), int(m[2])) for x in names if (m := _BLOCK.match(x))}
    blocks = sorted(set(places.values()))

    def blocks_from(stage: int, index: int = 0) -> int:
        return sum(block >= (stage, index) for block in blocks)

    def depth(name: str) -> int:
        if name.startswith(_TOP):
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
