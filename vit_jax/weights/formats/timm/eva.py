"""timm's class `Eva`: EVA, EVA-02, Perception Encoder, DINOv3 and the other rotary ViTs.

Its arguments are turned into those of timm's plain ViT, and into the fields that that class lacks.
"""

import math
from typing import Any

from vit_jax import models
from vit_jax.errors import UserError

Arguments = dict[str, Any]

NAMES = r"^eva02|^eva_giant|_rope_|_pe_|_dinov3|_lingbot"

_NORM = {"norm_layer": ("layernorm", 1e-5)}
_COLUMN_FIRST = {"attn_type": "rope", "use_rot_pos_emb": True, "rope_grid_indexing": "xy"}
# Each rule whose pattern occurs in an architecture's name applies, in order. `eva` marks the class.
RULES: dict[str, Arguments] = {
    "": {"eva": True},
    "eva_giant": {"mlp_ratio": 6144 / 1408},
    "eva02_(?!enormous)": {
        **{"mlp_ratio": 4 * 2 / 3, "swiglu_mlp": True},
        **{"use_rot_pos_emb": True, "ref_feat_shape": (16, 16)},
    },
    "eva02_(base|large)": {"qkv_fused": False, "scale_mlp": True},
    "eva02_(base|large).*clip": {"scale_attn_inner": True},
    "enormous": {"use_post_norm": True},
    "clip": {"global_pool": "token"},
    "_rope_": {"use_rot_pos_emb": True, "use_abs_pos_emb": False, "init_values": 1e-5},
    "_rope_reg": {"class_token": False, "ref_feat_shape": (16, 16), "num_reg_tokens": 1},
    "_rope_reg4": {"num_reg_tokens": 4},
    "mediumd": {"qkv_bias": False},
    "_rope_(?!reg)": _COLUMN_FIRST | {"global_pool": "token", "rope_temperature": 100.0},
    "base_patch16_rope_224": {"use_fc_norm": False},
    "_mixed": {"rope_type": "mixed", "rope_temperature": 10.0},
    "_ape": {"use_abs_pos_emb": True, "no_embed_class": True},
    "_pe_": _COLUMN_FIRST | _NORM | {"use_pre_transformer_norm": True, "rope_grid_offset": 1.0},
    "_pe_core": {"global_pool": "map", "attn_pool_num_heads": 8, "attn_pool_mlp_ratio": 4.0},
    "_pe_(lang|spatial)": {"use_post_transformer_norm": False, "use_fc_norm": False},
    "_pe_.*_224": {"ref_feat_shape": (14, 14)},
    "_pe_.*_(336|384)": {"ref_feat_shape": (24, 24)},
    "_pe_.*_(448|512)": {"ref_feat_shape": (32, 32)},
    "_pe_.*gigantic": {
        **{"embed_dim": 1536, "depth": 50, "mlp_ratio": 8960 / 1536},
        **{"class_token": False, "rope_grid_offset": 0.0},
    },
    "_pe_(lang|spatial_gigantic)": {"init_values": 0.1},
    "_pe_lang_large": {"depth": 23},
    "_pe_lang_gigantic": {"depth": 47},
    "dinov3|lingbot": {
        **{"use_rot_pos_emb": True, "use_abs_pos_emb": False, "rope_type": "dinov3"},
        **{"rope_temperature": 100, "rope_rotate_half": True, "dynamic_img_size": True},
        **{"num_reg_tokens": 4, "init_values": 1e-5, "use_fc_norm": False, **_NORM},
    },
    "lingbot": {"global_pool": "token"},
    "dinov3$|giant_patch16_lingbot": {"qkv_bias": False},
    "plus_patch16_dinov3|giant_patch16_lingbot": {"swiglu_mlp": True, "swiglu_align_to": 8},
    "giant_patch16_lingbot": {"embed_dim": 1536, "num_heads": 24, "mlp_ratio": 4 * 2 / 3},
    "huge_plus": {"num_heads": 20},
    "7b": {"swiglu_mlp": True, "swiglu_align_to": 64},
}

# The honoured arguments that the plain ViT lacks, with their defaults.
DEFAULTS: Arguments = {
    **{"global_pool": "avg", "num_reg_tokens": 0, "attn_type": "eva", "qkv_fused": True},
    **dict.fromkeys(("swiglu_mlp", "scale_mlp", "scale_attn_inner", "use_post_norm"), False),
    **{"swiglu_align_to": 0, "use_pre_transformer_norm": False},
    **dict.fromkeys(("use_fc_norm", "use_post_transformer_norm", "ref_feat_shape")),
    **dict.fromkeys(("attn_pool_num_heads", "attn_pool_mlp_ratio")),
    **{"use_abs_pos_emb": True, "use_rot_pos_emb": False, "rope_temperature": 10_000.0},
    **{"rope_type": "cat", "rope_grid_indexing": "ij", "rope_grid_offset": 0.0},
    "rope_rotate_half": False,
}
FIXED: Arguments = {"num_kv_heads": None, "attn_only_layer_scale": False}

# The values of these four arguments, for each of our forms of rotary positions.
_ROPE_KEYS = ("rope_type", "rope_grid_indexing", "rope_grid_offset", "rope_rotate_half")
_ROPES = {
    "dinov3": ("dinov3", "ij", 0.0, True),
    "eva": ("cat", "ij", 0.0, False),
    "axial": ("cat", "xy", 0.0, False),
    "perception": ("cat", "xy", 1.0, False),
    "mixed": ("mixed", "xy", 0.0, False),
}
# From an argument of `Eva` to the plain ViT's of the same meaning.
_RENAMED = {
    "num_reg_tokens": "reg_tokens",
    "scale_mlp": "scale_mlp_norm",
    "scale_attn_inner": "scale_attn_norm",
    "use_pre_transformer_norm": "pre_norm",
}


def as_plain_vit(args: Arguments) -> Arguments:
    """Returns the arguments of timm's plain ViT that correspond to those of its `Eva`."""
    pooled_norm = (
        args["global_pool"] == "avg" if args["use_fc_norm"] is None else args["use_fc_norm"]
    )
    token_norm = args["use_post_transformer_norm"]
    token_norm = not pooled_norm if token_norm is None else token_norm
    _refuse_if(args, pooled_norm and token_norm, "use_fc_norm", "use_post_transformer_norm")
    plain = {theirs: args[own] for own, theirs in _RENAMED.items()} | {
        "fc_norm": bool(pooled_norm),
        "final_norm": pooled_norm or token_norm,
        "pool_include_prefix": args["global_pool"] == "map",
        "pos_embed": "learn" if args["use_abs_pos_emb"] else "none",
        "block_fn": "ResPostBlock" if args["use_post_norm"] else "Block",
    }
    if args["swiglu_mlp"]:
        width, step = args["embed_dim"], 1 if packs_gate(args) else args["swiglu_align_to"] or 1
        hidden = math.ceil(int(width * args["mlp_ratio"]) / step) * step
        plain |= {"mlp_layer": "SwiGLU", "act_layer": "silu", "mlp_ratio": (hidden + 0.5) / width}
    return plain


def packs_gate(args: Arguments) -> bool:
    """Returns whether SwiGLU's two input layers are one array."""
    return not (args["scale_mlp"] or (args["swiglu_align_to"] and not args["use_post_norm"]))


def own_fields(args: Arguments) -> dict[str, Any]:
    """Returns those of our ViT's fields that timm's plain ViT has no argument for."""
    _refuse_if(args, args["attn_type"] not in ("eva", "rope"), "attn_type")
    fields: dict[str, Any] = {"key_bias": args["attn_type"] == "rope" or not args["qkv_bias"]}
    if args["global_pool"] == "map":
        ratio = args["attn_pool_mlp_ratio"] or args["mlp_ratio"]
        heads = args["attn_pool_num_heads"] or args["num_heads"]
        fields["pooling_sizes"] = heads, int(args["embed_dim"] * ratio)
    if not args["use_rot_pos_emb"]:
        return fields

    rope = tuple(args[key] for key in _ROPE_KEYS)
    _refuse_if(args, rope not in _ROPES.values(), *_ROPE_KEYS)
    name = next(name for name in _ROPES if _ROPES[name] == rope)
    if args["rope_type"] == "cat" and (shape := args["ref_feat_shape"]):
        rows, columns = (shape, shape) if isinstance(shape, int) else shape
        _refuse_if(args, rows != columns, "ref_feat_shape")
        name += f":{rows}"
    if not args["use_abs_pos_emb"]:
        fields["position_embedding"] = "rotary"
    is_default = name == "dinov3" and not args["use_abs_pos_emb"]
    return fields | {
        "rotary": None if is_default else name,
        "rotary_base": float(args["rope_temperature"]),
    }


def arguments_for(module: models.VisionTransformer, plain: Arguments, base: Arguments) -> Arguments:
    """Returns `Eva`'s own arguments for a module, given the `plain` ViT's, for an export."""
    args = {own: plain[theirs] for own, theirs in _RENAMED.items()} | {
        "use_post_norm": module.block == "post_norm",
        "use_abs_pos_emb": module.position_embedding == "learned",
        "use_rot_pos_emb": bool(module.rotary_positions),
        "use_fc_norm": module.final_norm == "pooled",
        "use_post_transformer_norm": module.final_norm == "tokens",
        "swiglu_mlp": module.swiglu,
        "swiglu_align_to": int(bool(module.swiglu and base.get("swiglu_align_to"))),
    }
    if module.qkv_bias:
        args["attn_type"] = "rope" if module.key_bias else "eva"
    if module.classifier == "map":
        heads, mlp_dim = module.pooling_sizes or (module.num_heads, module.mlp_dim)
        ratio = (mlp_dim + 0.5) / module.hidden_size
        args |= {"attn_pool_num_heads": heads, "attn_pool_mlp_ratio": ratio}
    if rotary := module.rotary_positions:
        args |= dict(zip(_ROPE_KEYS, _ROPES[rotary.kind], strict=True))
        side = rotary.reference_side
        args |= {"rope_temperature": rotary.base, "ref_feat_shape": side and (side, side)}
    return args


def _refuse_if(args: Arguments, is_unsupported: Any, *names: str) -> None:
    if is_unsupported:
        asked = {name: args[name] for name in names}
        raise UserError(f"its config asks for {asked}, which these models can't reproduce.")
