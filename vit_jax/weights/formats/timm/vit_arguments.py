"""Converts between our ViT's fields and the arguments of timm's ViT, or of its `Eva`."""

import math
from collections.abc import Collection, Mapping
from typing import Any

from vit_jax import models
from vit_jax.errors import UserError
from vit_jax.weights.formats.timm import eva
from vit_jax.weights.formats.timm.architectures import Arguments
from vit_jax.weights.reader import Config

# From timm's arguments to the fields that take them unchanged.
SIZES = {
    "img_size": "image_size",
    "patch_size": "patch_size",
    "embed_dim": "hidden_size",
    "depth": "num_layers",
    "num_heads": "num_heads",
}
_SWITCHES = {
    "class_token": "class_token",
    "qkv_bias": "qkv_bias",
    "qk_norm": "qk_norm",
    "proj_bias": "proj_bias",
    "scale_attn_norm": "attention_norm",
    "scale_mlp_norm": "mlp_norm",
    "pre_norm": "pre_norm",
    "pool_include_prefix": "pool_prefix",
    "distilled": "distillation_token",
}
# Every argument that is honoured, with timm's default.
_SHARED: Arguments = {
    **{"img_size": 224, "patch_size": 16, "embed_dim": 768, "depth": 12, "num_heads": 12},
    **{"mlp_ratio": 4, "qkv_bias": True, "qk_norm": False, "class_token": True},
    **{"init_values": None, "norm_layer": None, "no_embed_class": False, "dynamic_img_size": False},
}
_VIT: Arguments = _SHARED | {
    **dict.fromkeys(("scale_attn_norm", "scale_mlp_norm", "pre_norm", "distilled"), False),
    **dict.fromkeys(("fc_norm", "act_layer", "embed_norm_layer"), None),
    **{"global_pool": "token", "pool_include_prefix": False, "final_norm": True},
    **{"proj_bias": True, "reg_tokens": 0, "pos_embed": "learn"},
    **{"block_fn": "Block", "mlp_layer": "Mlp", "attn_layer": "attn"},
}
_EVA: Arguments = _SHARED | eva.DEFAULTS
# Arguments that we reproduce at one value only.
_FIXED: Arguments = {"dynamic_img_pad": False, "use_naflex": False}

_GELUS = {None: "exact", "gelu": "exact", "gelu_tanh": "tanh", "quick_gelu": "quick"}
_NORMS = {"layernorm": "layer", "rmsnorm": "rms"}
_POOLS = {"token": "token", "avg": "gap", "map": "map", "": "unpooled"}
_BLOCKS = {
    "Block": "pre_norm",
    "ResPostBlock": "post_norm",
    "ParallelScalingBlock": "parallel",
    "DiffParallelScalingBlock": "parallel",
}
# MobileCLIP-B's convolutional stem.
_MCI = {"stem_widths": (192, 192), "stem_strides": (4, 2), "patch_size": 2, "patch_bias": True}


def defaults_of(base: Arguments) -> Arguments:
    """Returns an architecture's arguments, with the class's defaults for the rest."""
    return (_EVA if base.get("eva") else _VIT) | base


def with_arguments(base: Arguments, given: Config) -> Arguments:
    """Returns an architecture's arguments with a config's over them, or refuses an unknown one."""
    honoured, fixed = (_EVA, _FIXED | eva.FIXED) if base.get("eva") else (_VIT, _FIXED)
    refuse_others(given, honoured, fixed)
    return defaults_of(base) | {name: x for name, x in given.items() if name in honoured}


def refuse_others(given: Config, honoured: Collection[str], fixed: Arguments) -> None:
    """Raises unless each given argument is `honoured`, or has its value in `fixed`."""
    others = [x for x in given if x not in honoured and (x not in fixed or given[x] != fixed[x])]
    if others:
        raise unsupported({name: given[name] for name in others})


def unsupported(arguments: Config) -> UserError:
    """Returns the error for arguments that our models can't reproduce."""
    return UserError(f"its config asks for {dict(arguments)}, which these models can't reproduce.")


def module_of(arguments: Arguments) -> models.VisionTransformer:
    """Returns our equivalent of the ViT that timm builds from a full set of arguments."""
    args = _VIT | arguments | eva.as_plain_vit(arguments) if arguments.get("eva") else arguments
    fields = {ours: args[theirs] for theirs, ours in SIZES.items()}
    fields |= {ours: bool(args[theirs]) for theirs, ours in _SWITCHES.items()}
    fields |= _block_fields(args) | _token_fields(args) | _pooling_fields(args) | _stem_fields(args)
    if arguments.get("eva"):
        fields |= eva.own_fields(arguments)
    if fields["class_token"] == fields["classifier"].startswith("token"):
        fields["class_token"] = None
    return models.get_model("ViT-B_16", **fields)


def arguments_for(module: models.VisionTransformer, base: Arguments) -> Arguments:
    """Returns the `model_args` that bring the architecture `base` as near to a module as can be."""
    halves = 2 if base.get("mlp_layer") == "SwiGLUPacked" else 1
    args = {theirs: getattr(module, ours) for theirs, ours in (SIZES | _SWITCHES).items()}
    pools = {ours: theirs for theirs, ours in _POOLS.items()}
    gelus = {ours: theirs for theirs, ours in _GELUS.items() if theirs != "gelu"}
    args |= {
        "mlp_ratio": ratio(module.mlp_dim * halves, module.hidden_size),
        "class_token": "cls" in module.prefix_tokens,
        "global_pool": pools.get(module.classifier, ""),
        "final_norm": module.final_norm != "none",
        "no_embed_class": not module.prefix_positions,
        "init_values": None if module.layer_scale is None else module.layer_scale or 1e-6,
        "act_layer": "silu" if module.swiglu else gelus[module.gelu],
        "attn_layer": "diff" if module.differential and module.block != "parallel" else "attn",
        "reg_tokens": module.registers,
        "fc_norm": module.final_norm == "pooled",
    }
    if base.get("eva"):
        args |= eva.arguments_for(module, args, base)
    if module.norm != _norm(defaults_of(base), "norm_layer")[0] and not base.get("eva"):
        args["norm_layer"] = f"{module.norm}norm"
    if module.patch_norm != bool(base.get("embed_norm_layer")):
        args["embed_norm_layer"] = f"{module.norm}norm" if module.patch_norm else None
    if base.get("stem") == "mci":
        args["patch_size"] = 1
    if not base.get("distilled"):  # Only DeiT's functions take it.
        del args["distilled"]
    return {name: x for name, x in args.items() if name in (_EVA if base.get("eva") else _VIT)}


def ratio(hidden: int, width: int) -> float:
    """Returns an `mlp_ratio` from which timm, rounding down, gets exactly `hidden` units."""
    exact = hidden / width
    return exact if int(exact * width) == hidden else math.nextafter(exact, math.inf)


def _block_fields(args: Arguments) -> dict[str, Any]:
    block, (norm, eps) = _choice(args, "block_fn", _BLOCKS), _norm(args, "norm_layer")
    halves = _choice(args, "mlp_layer", {"Mlp": 1, "SwiGLU": 1, "SwiGLUPacked": 2})
    swiglu = args["mlp_layer"] != "Mlp"
    differential = _choice(args, "attn_layer", {"": False, "attn": False, "diff": True})
    if block == "parallel":
        _require(args, args["qkv_bias"] and args["proj_bias"], "block_fn", "qkv_bias", "proj_bias")
        _require(args, not (swiglu or differential), "block_fn", "mlp_layer", "attn_layer")
        inner = ("scale_attn_norm", "scale_mlp_norm")
        _require(args, not any(args[x] for x in inner), "block_fn", *inner)
        differential = args["block_fn"].startswith("Diff")
    gelu = _choice(args, "act_layer", {"silu": "exact", "swish": "exact"} if swiglu else _GELUS)
    return {
        "block": block,
        "norm": norm,
        "norm_eps": eps,
        "gelu": gelu,
        "swiglu": swiglu,
        "mlp_dim": int(args["embed_dim"] * args["mlp_ratio"]) // halves,
        "differential": differential,
        # The post-norm block starts its norms at that value instead.
        "layer_scale": None if block == "post_norm" else args["init_values"] or None,
    }


def _token_fields(args: Arguments) -> dict[str, Any]:
    if args["embed_norm_layer"]:
        same = _norm(args, "embed_norm_layer") == _norm(args, "norm_layer")
        _require(args, same, "embed_norm_layer", "norm_layer")
    if args["distilled"]:
        _require(args, not args["reg_tokens"], "distilled", "reg_tokens")
    tables = {"learn": "learned", "none": "none", "": "none"}
    return {
        "registers": args["reg_tokens"],
        "position_embedding": _choice(args, "pos_embed", tables),
        "prefix_positions": not args["no_embed_class"],
        # timm has a rule for loading at another size, and one for running at any.
        "position_resize": "bicubic" if args["dynamic_img_size"] else args.get("resize", "bicubic"),
        "patch_norm": bool(args["embed_norm_layer"]),
        "patch_bias": not args["pre_norm"],
    }


def _pooling_fields(args: Arguments) -> dict[str, Any]:
    classifier = _choice(args, "global_pool", _POOLS)
    if classifier == "map":
        _require(args, args["mlp_layer"] == "Mlp", "global_pool", "mlp_layer")
    if classifier == "unpooled" and args["class_token"]:
        classifier = "token_unpooled"
    is_after_pooling = classifier == "gap" if args["fc_norm"] is None else args["fc_norm"]
    place = "pooled" if is_after_pooling else "tokens"
    return {"classifier": classifier, "final_norm": place if args["final_norm"] else "none"}


def _stem_fields(args: Arguments) -> dict[str, Any]:
    if args.get("stem") == "mci":  # Its last convolution is our patch embedding.
        _require(args, args["patch_size"] in (1, [1, 1], (1, 1)), "patch_size")
        return _MCI
    return {"resnet_layers": args["stem"], "resnet_numerics": "timm"} if "stem" in args else {}


def _norm(args: Arguments, name: str) -> tuple[str, float]:
    """Returns our name for the kind of norm in the argument `name`, and its epsilon."""
    kind, eps = args[name] if isinstance(args[name], tuple) else (args[name] or "layernorm", 1e-6)
    kind = str(kind).replace("_", "").lower()
    _require(args, kind in _NORMS, name)
    return _NORMS[kind], eps


def _choice(args: Arguments, name: str, choices: Mapping[Any, Any]) -> Any:
    _require(args, args[name] in [*choices], name)
    return choices[args[name]]


def _require(args: Arguments, condition: Any, *names: str) -> None:
    """Unless the condition holds, raises an error that shows the arguments `names`."""
    if not condition:
        raise unsupported({name: args[name] for name in names})
