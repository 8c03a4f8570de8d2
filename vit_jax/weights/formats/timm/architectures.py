"""timm's model names: the arguments that each ViT's name stands for, and its place on the hub.

timm_models.txt lists the names. A word of the name gives the size, and `_RULES` add the rest.
"""

import functools
import re
from pathlib import Path
from typing import Any

from vit_jax.errors import UserError
from vit_jax.weights.formats.timm import eva

Arguments = dict[str, Any]  # Keywords of timm's model classes.

# Width, depth, heads and the MLP's ratio, by a word of the name.
_SIZES = {
    "tiny": (192, 12, 3, 4),
    "small": (384, 12, 6, 4),
    "base": (768, 12, 12, 4),
    "large": (1024, 24, 16, 4),
    "huge": (1280, 32, 16, 4),
    "giant": (1408, 40, 16, 48 / 11),
    "gigantic": (1664, 48, 16, 64 / 13),
    "giantopt": (1536, 40, 16, 4),
    "xsmall": (256, 10, 4, 4),
    "wee": (256, 14, 4, 5),
    "dwee": (256, 14, 4, 5),
    "pwee": (256, 16, 4, 5),
    "dpwee": (256, 16, 4, 5),
    "little": (320, 14, 5, 5.6),
    "dlittle": (320, 14, 5, 5.6),
    "medium": (512, 12, 8, 4),
    "mediumd": (512, 20, 8, 4),
    "betwixt": (640, 12, 10, 4),
    "enormous": (1792, 64, 16, 15360 / 1792),
    "so150m": (896, 18, 14, 2.572),
    "so150m2": (832, 21, 13, 34 / 13),
    "so400m": (1152, 27, 16, 3.7362),
    "intern300m": (1024, 24, 16, 4),
    "1b": (2048, 24, 16, 2.75),
    "3b": (3072, 24, 24, 2.6667),
    "7b": (4096, 40, 32, 2),
    "vit2": (64, 8, 2, 3),
    "vit3": (96, 9, 3, 2),
    "vit": (64, 6, 2, 3),
}
_MEAN = {"class_token": False, "global_pool": "avg"}
_RMS = ("rmsnorm", 1e-5)
# Each rule whose pattern occurs in the name applies, in order. A class is given by its name, and a
# norm with its own epsilon as a pair. `stem` and `resize` are not arguments in timm: they stand
# for the hybrid's stem, and the filter for position tables. `eva.py` has the class `Eva`'s rules.
_RULES: dict[str, Arguments] = {
    "deit3": {"no_embed_class": True, "init_values": 1e-6},
    "distilled": {"distilled": True},
    "flexivit": {"no_embed_class": True, "resize": "bilinear_aliased"},
    "clip": {"pre_norm": True, "norm_layer": ("layernorm", 1e-5)},
    "plus_clip": {"embed_dim": 896, "num_heads": 14},
    "quickgelu": {"act_layer": "quick_gelu"},
    "siglip": {"class_token": False, "global_pool": "map"},
    r"(patch32|(so400m|giantopt)_patch16)_siglip|large_patch16_siglip.*512": {
        "act_layer": "gelu_tanh"
    },
    "gap": _MEAN | {"fc_norm": False},
    "medium_patch16_gap": {"qkv_bias": False, "init_values": 1e-6},
    r"(?<!so150m)_patch16_reg._gap": {"fc_norm": None, "no_embed_class": True, "init_values": 1e-5},
    "so150m2": {"no_embed_class": False, "qkv_bias": False},
    "_d(wee|little)": {"attn_layer": "diff"},
    "_pwee": {"block_fn": "ParallelScalingBlock"},
    "_dpwee": {"block_fn": "DiffParallelScalingBlock"},
    "rpn": _MEAN | {"qkv_bias": False, "init_values": 1e-5, "block_fn": "ResPostBlock"},
    "miil": {"qkv_bias": False},
    "dinov2": {"init_values": 1e-5},
    "tipsv2": {"init_values": 1.0},
    "reg._(dinov2|tipsv2)": {"no_embed_class": True},
    "giant_.*(dinov2|tipsv2|radio)": {"embed_dim": 1536, "num_heads": 24, "mlp_ratio": 4},
    "giant_.*(dinov2|tipsv2)": {
        "mlp_ratio": 5.33334,
        "mlp_layer": "SwiGLUPacked",
        "act_layer": "silu",
    },
    "radio": {"img_size": 512, "no_embed_class": True, "final_norm": False},
    "radio_v3": {"reg_tokens": 7, "resize": "bilinear_aliased"},
    "radio_v4": {"reg_tokens": 9, "resize": "bilinear_aliased"},
    "(base|large).*radio_v3": {"init_values": 1e-5},
    "(base|huge).*radio_v3": {"resize": "bilinear_corners"},
    "intern300m": {"init_values": 0.1, "final_norm": False, "dynamic_img_size": True},
    "^(eva|beit3)": {"global_pool": "avg"},
    "beit3": {"scale_attn_norm": True, "scale_mlp_norm": True, "norm_layer": ("layernorm", 1e-5)},
    "^aimv2": _MEAN | {"fc_norm": False, "qkv_bias": False, "proj_bias": False},
    "aimv2": {
        "norm_layer": _RMS,
        "embed_norm_layer": _RMS,
        "mlp_layer": "SwiGLU",
        "act_layer": "silu",
    },
    "aimv2_large": {"num_heads": 8, "mlp_ratio": 2.75},
    "aimv2_huge": {"embed_dim": 1536, "depth": 24, "num_heads": 12, "mlp_ratio": 2.6667},
    "test_vit2?$": {"dynamic_img_size": True},
    "test_vit[23]": _MEAN | {"reg_tokens": 1, "init_values": 1e-5},
    "test_vit3": {"global_pool": "map", "pool_include_prefix": True},
    "_r_s16_p8": {"stem": (), "patch_size": 8},
    "r26_s32": {"stem": (2, 2, 2, 2), "patch_size": 1},
    "r50_s16": {"stem": (3, 4, 9), "patch_size": 1},
    "r50_s32": {"stem": (3, 4, 6, 3), "patch_size": 1},
    "mci": {"stem": "mci", "patch_size": 1, "no_embed_class": True},
}
# Architectures that load even though timm has no weights for them.
_PLAIN = r"(?:vit|deit)_(?:tiny|small|base|large|huge)_patch\d+_\d+"
_OTHER_FAMILIES = r"resnet(18|50|101)|resnext101_(32|64)x4d|tnt_[sb]_\w+|mixer_[sbl]\d\d_224"
_FILE_ENDINGS = (
    "npz",
    "pth",
    "bin",
    "ckpt",
    "safetensors",
    "onnx",
    "json",
    "tar",
)  # `pt` is a tag.
_OTHER_OWNERS = {
    "vit_base_mci_224.apple_mclip": "apple/mobileclip_b_timm",
    "vit_base_mci_224.apple_mclip_lt": "apple/mobileclip_b_lt_timm",
    **{
        name: f"belfner/{name}"
        for name in (
            f"vit_{x}_patch16_lingbot.robbyant" for x in ("small", "base", "large", "giant")
        )
    },
}


@functools.cache
def default_tags() -> dict[str, str]:
    """Returns each architecture's default tag, which names the weights that timm would load."""
    lines = Path(__file__).with_name("timm_models.txt").read_text("utf-8").splitlines()
    return dict(line.split(".") for line in lines if not line.startswith("#"))


def is_vit(architecture: str) -> bool:
    """Returns whether an architecture of timm's is a ViT that we can build."""
    listed = architecture in default_tags() and not architecture.startswith("pvt")
    return listed or bool(re.fullmatch(_PLAIN, architecture))


def arguments_of(architecture: str) -> Arguments:
    """Returns the arguments that timm's function of this name gives to the model's class."""
    size = next(word for word in architecture.split("_")[1:] if word in _SIZES)
    width, depth, heads, mlp_ratio = _SIZES[size]
    arguments = {"embed_dim": width, "depth": depth, "num_heads": heads, "mlp_ratio": mlp_ratio}
    for name, pattern in (("patch_size", r"patch(\d+)"), ("reg_tokens", r"reg(\d+)")):
        if found := re.search(pattern, architecture):
            arguments[name] = int(found[1])
    for pattern, more in (eva.RULES if re.search(eva.NAMES, architecture) else _RULES).items():
        if re.search(pattern, architecture):
            arguments |= more
    return arguments


def is_timm_name(name: str) -> bool:
    """Returns whether a source is `ARCHITECTURE[.TAG]` for a model that we can load."""
    architecture, dot, tag = name.partition(".")
    if not dot:
        return architecture in default_tags()
    is_known = architecture in default_tags() or re.fullmatch(_OTHER_FAMILIES, architecture)
    return bool(is_known and re.fullmatch(r"[\w-]+", tag) and tag.lower() not in _FILE_ENDINGS)


def hub_address(name: str) -> tuple[str, dict[str, Any]]:
    """Returns a timm name's address, and the fields that the name sets over the config there."""
    name = name if "." in name else f"{name}.{default_tags()[name]}"
    if name.endswith("_ijepa"):
        raise UserError("timm takes these weights from their authors' site, and not from the hub.")
    if "_quickgelu" in name:  # It shares a repository with the exact GELU's name.
        return f"hf://timm/{name.replace('_quickgelu', '')}", {"gelu": "quick"}
    return f"hf://{_OTHER_OWNERS.get(name, f'timm/{name}')}", {}
