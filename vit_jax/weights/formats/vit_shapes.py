"""Infers the arguments of timm's `VisionTransformer` from the shapes in a bare state dict."""

import logging
import math
import re
from typing import Any

import numpy as np

from vit_jax.errors import UserError, abridged
from vit_jax.weights import strict
from vit_jax.weights.reader import Arrays, Fields

_LOG = logging.getLogger(__name__)

_PATCHES = "patch_embed.proj.weight"
_PREFIX_TOKENS = ("cls_token", "dist_token", "reg_token")
_FROM_TORCHVISION = {
    r"^class_token": "cls_token",
    r"^conv_proj": "patch_embed.proj",
    r"^encoder\.pos_embedding": "pos_embed",
    r"^encoder\.layers\.encoder_layer_": "blocks.",
    r"\.ln_(\d)": r".norm\1",
    r"self_attention\.in_proj_": "attn.qkv.",
    r"self_attention\.out_proj": "attn.proj",
    r"mlp\.(0|linear_1)\.": "mlp.fc1.",
    r"mlp\.(3|linear_2)\.": "mlp.fc2.",
    r"^encoder\.ln\.": "norm.",
    r"^heads\.(head\.)?(?=weight|bias)": "head.",
}
# DINOv2's trainer names a block `blocks.CHUNK.N`, where N counts through all the chunks.
_CHUNK = re.compile(r"^blocks\.\d+\.(?=\d+\.)")
_PRETRAINING = ("mask_token", "decoder_")  # MAE's and DINOv2's.
_CONFIG = "put the config.json that timm writes beside it"


def is_torchvision(arrays: Arrays) -> bool:
    """Returns whether the arrays are a ViT with torchvision's names."""
    return "conv_proj.weight" in arrays


def is_vit(arrays: Arrays) -> bool:
    """Returns whether they are a ViT of torchvision or timm. DeiT, DINO and MAE follow timm."""
    has_block = any(f"blocks.{x}.attn.qkv.weight" in arrays for x in ("0", "0.0"))
    return is_torchvision(arrays) or (_PATCHES in arrays and has_block)


def to_timm_names(arrays: Arrays) -> dict[str, np.ndarray]:
    """Returns a ViT's arrays as timm names them, without those that only pretraining needs."""
    if unused := [name for name in arrays if name.startswith(_PRETRAINING)]:
        _LOG.info("Left out %s, which only pretraining needs.", abridged(unused, 2))
    result = {_CHUNK.sub("blocks.", name): x for name, x in arrays.items() if name not in unused}
    if len(result) + len(unused) < len(arrays):
        raise UserError("two of its chunks of blocks hold a block with the same number.")
    for pattern, name in _FROM_TORCHVISION.items() if is_torchvision(arrays) else ():
        result = {re.sub(pattern, name, key): array for key, array in result.items()}
    if {"register_tokens", "cls_token", "pos_embed"} <= result.keys():
        # DINOv2's authors give a position to the class token, and none to the registers.
        table = result["pos_embed"]
        result["reg_token"] = result.pop("register_tokens")
        result["cls_token"] = result["cls_token"].astype(np.float32) + table[:, :1]
        result["pos_embed"] = table[:, 1:]
    return result


def infer_arguments(arrays: Arrays, overrides: Fields) -> dict[str, Any]:
    """Returns timm's arguments. `overrides` must give the heads, and for some models the GELU."""
    width, _, *patch = strict.shape_of(arrays, _PATCHES, 4)
    hidden = strict.common_size(arrays, r"blocks\.\d+\.mlp\.fc2\.weight", 1)
    if strict.common_size(arrays, r"blocks\.\d+\.mlp\.fc1.*", 0) != hidden:
        raise UserError(f"its MLP is gated, and shapes can't tell its activation; {_CONFIG}.")
    if "num_heads" not in overrides:
        usual = f" (most models of its width have {width // 64})" if width % 64 == 0 else ""
        raise _ask_for("num_heads=N", f"its number of heads{usual}")
    if ("norm_pre.weight" in arrays or "attn_pool.latent" in arrays) and "gelu" not in overrides:
        raise _ask_for("gelu=NAME", "whether its GELU is exact, tanh or quick")
    if not (size := image_size(arrays)):
        raise UserError(f"it has no pos_embed for a square grid; {_CONFIG}.")

    slots = strict.shape_of(arrays, "pos_embed", 3)[1]
    pooling = "token" if "cls_token" in arrays and "fc_norm.weight" not in arrays else "avg"
    has_prefix_slots = slots != (size[0] // patch[0]) ** 2
    return {
        "img_size": size,
        "patch_size": patch[0] if patch[0] == patch[1] else patch,
        "embed_dim": width,
        "depth": strict.highest_index(arrays, r"blocks\.(\d+)") + 1,
        "num_heads": overrides["num_heads"],
        "mlp_ratio": (hidden + 0.5) / width,  # timm rounds the product down.
        "global_pool": "map" if "attn_pool.latent" in arrays else pooling,
        "class_token": "cls_token" in arrays,
        "reg_tokens": _count(arrays, "reg_token"),
        "no_embed_class": _count(arrays, *_PREFIX_TOKENS) > 0 and not has_prefix_slots,
        "init_values": 1.0 if "blocks.0.ls1.gamma" in arrays else None,
        "qk_norm": "blocks.0.attn.q_norm.weight" in arrays,
        "qkv_bias": "blocks.0.attn.qkv.bias" in arrays,
        "pre_norm": "norm_pre.weight" in arrays,
        "fc_norm": "fc_norm.weight" in arrays,
    }


def image_size(arrays: Arrays) -> tuple[int, int] | None:
    """Returns the image size that the position table fits, or None if it fits no square grid."""
    if _PATCHES not in arrays or "pos_embed" not in arrays:
        return None
    slots, patch = strict.shape_of(arrays, "pos_embed", 3)[1], arrays[_PATCHES].shape[2:]
    for patches in (slots - _count(arrays, *_PREFIX_TOKENS), slots):
        if patches > 0 and (side := math.isqrt(patches)) ** 2 == patches:
            return side * patch[0], side * patch[1]
    return None


def _count(arrays: Arrays, *tokens: str) -> int:
    """Returns how many tokens the arrays of these names hold between them."""
    return sum(strict.shape_of(arrays, name, 3)[1] for name in tokens if name in arrays)


def _ask_for(setting: str, what: str) -> UserError:
    return UserError(
        f"its arrays can't tell {what}; give vit_jax.load {setting}, or end the source with "
        f"#{setting}."
    )
