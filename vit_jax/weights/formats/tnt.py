"""Reads TNT from timm's folders, and from state dicts with timm's names or the authors'."""

import logging
import re
from typing import Any

import numpy as np

from vit_jax import models
from vit_jax.errors import UserError
from vit_jax.models import TransformerInTransformer
from vit_jax.models.params.tree import Params
from vit_jax.weights import strict
from vit_jax.weights.formats import torch_layout, training_args
from vit_jax.weights.formats.timm import timm_folder
from vit_jax.weights.formats.timm.vit_arguments import ratio
from vit_jax.weights.reader import Arrays, Config, Fields, OpenedSource
from vit_jax.weights.weights import Weights

_LOG = logging.getLogger(__name__)

# For each of timm's architectures, our variant and the fields that differ from it.
ARCHITECTURES: dict[str, tuple[str, dict[str, Any]]] = {
    "tnt_s_patch16_224": ("tnt_s", {}),
    "tnt_s_legacy_patch16_224": ("tnt_s", {"legacy": True}),
    "tnt_b_patch16_224": ("tnt_b", {}),
}
# From timm's `model_args` to our fields.
_ARGS = {
    "img_size": "image_size",
    "patch_size": "patch_size",
    "embed_dim": "hidden_size",
    "inner_dim": "inner_size",
    "depth": "num_layers",
    "num_heads_inner": "inner_heads",
    "num_heads_outer": "num_heads",
    "first_stride": "word_stride",
    "qkv_bias": "qkv_bias",
    "legacy": "legacy",
}
_POOLING = {"token": "token", "avg": "gap"}

_ATTENTION = {"query": "qk[0/2]", "key": "qk[1/2]", "value": "v", "out": "proj"}
_JOINING = {"norm_in": "norm1_proj", "projection": "proj", "norm_out": "norm2_proj"}


def _block(side: str, attention: str, mlp: str, norms: tuple[str, str]) -> dict[str, str]:
    return torch_layout.block_names(
        f"block{{block}}/{side}",
        "blocks.{block}",
        norms=norms,
        attention={ours: f"{attention}.{theirs}" for ours, theirs in _ATTENTION.items()},
        mlp={"Dense_0": f"{mlp}.fc1", "Dense_1": f"{mlp}.fc2"},
    )


NAMES = {
    "words/conv": "pixel_embed.proj",
    "words/positions/pos_embedding": "pixel_pos",
    "positions/pos_embedding": "patch_pos",
    "cls": "cls_token",
    **{f"sentences/{ours}": theirs for ours, theirs in _JOINING.items()},
    **{f"block{{block}}/sentences/{x}": f"blocks.{{block}}.{y}" for x, y in _JOINING.items()},
    **_block("inner", "attn_in", "mlp_in", ("norm_in", "norm_mlp_in")),
    **_block("outer", "attn_out", "mlp", ("norm_out", "norm_mlp")),
}
# From the parts of timm's names to the authors'.
_AUTHORS = {
    "pixel_embed": "patch_embed",
    "pixel_pos": "inner_pos",
    "patch_pos": "outer_pos",
    "norm1_proj": "proj_norm1",
    "norm2_proj": "proj_norm2",
    "norm_in": "inner_norm1",
    "attn_in": "inner_attn",
    "norm_mlp_in": "inner_norm2",
    "mlp_in": "inner_mlp",
    "norm_out": "outer_norm1",
    "attn_out": "outer_attn",
    "norm_mlp": "outer_norm2",
    "mlp": "outer_mlp",
}
AUTHORS_NAMES = {
    ours: ".".join(_AUTHORS.get(part, part) for part in theirs.split("."))
    for ours, theirs in NAMES.items()
}


def knows(opened: OpenedSource) -> bool:
    """Returns whether the source's config names a TNT, or it is a file with TNT's array names."""
    if _has_timm_config(opened):
        return True
    return opened.is_file and ("pixel_pos" in opened.arrays or "inner_pos" in opened.arrays)


def read(opened: OpenedSource, overrides: Fields) -> Weights:
    """Loads the architecture that the config names, or else the one that the shapes tell."""
    if _has_timm_config(opened):
        return read_timm(opened.arrays, opened.config or {}, overrides)
    module = _infer_module(opened.arrays, overrides)
    params = _take_params(opened.arrays, module)
    strict.refuse_lost_last_block(module, "num_layers", overrides, "blocks.{block}")
    return training_args.to_weights(opened, module, params)


def read_timm(arrays: Arrays, config: Config, overrides: Fields) -> Weights:
    """Returns the weights that timm's arrays and config.json describe."""
    module = models.with_fields(from_config(config), **_base_fields(arrays) | dict(overrides))
    return timm_folder.to_weights(config, module, _take_params(arrays, module), module.image_size)


def from_config(config: Config) -> TransformerInTransformer:
    """Returns the module that timm's config.json describes, or refuses an unknown argument."""
    variant, fields = ARCHITECTURES[config["architecture"]]
    args = timm_folder.pretrained_arguments(config) | timm_folder.model_arguments(config)
    fields = fields | {ours: args.pop(theirs) for theirs, ours in _ARGS.items() if theirs in args}
    if args.get("global_pool") in tuple(_POOLING):
        fields["classifier"] = _POOLING[args.pop("global_pool")]
    mlp_ratio = args.pop("mlp_ratio") if isinstance(args.get("mlp_ratio"), int | float) else 4
    if args:
        raise UserError(f"its config.json asks for {args}, which this TNT can't reproduce.")
    module = models.get_model(variant, **fields)
    return models.with_fields(module, mlp_dim=int(module.hidden_size * mlp_ratio))


def timm_architecture(module: TransformerInTransformer) -> tuple[str, dict[str, Any]]:
    """Returns timm's name for a module's architecture, and the `model_args` that adjust it."""
    args = {theirs: getattr(module, ours) for theirs, ours in _ARGS.items()}
    args["mlp_ratio"] = ratio(module.mlp_dim, module.hidden_size)
    args["global_pool"] = next(x for x, ours in _POOLING.items() if ours == module.classifier)
    size = "b" if module.widths == models.get_model("tnt_b").widths else "s"
    return f"tnt_{size}_patch16_224", args


def state_dict(params: Params, module: TransformerInTransformer) -> dict[str, np.ndarray]:
    """Returns timm's arrays for an export. timm shapes the words' position table as an image."""
    arrays = torch_layout.state_dict(params, NAMES)
    table = arrays["pixel_pos"].swapaxes(1, 2).reshape(1, -1, *module.word_grid)
    return arrays | {"pixel_pos": np.ascontiguousarray(table)}


def _has_timm_config(opened: OpenedSource) -> bool:
    return str((opened.config or {}).get("architecture")) in ARCHITECTURES


def _take_params(arrays: Arrays, module: TransformerInTransformer) -> Params:
    if "inner_pos" in arrays:  # The authors store `outer_tokens`, and never read them.
        used = {key: array for key, array in arrays.items() if key != "outer_tokens"}
        return torch_layout.take_params(used, module, AUTHORS_NAMES)
    strict.require_shape(arrays, "pixel_pos", (1, module.inner_size, *module.word_grid))
    table = arrays["pixel_pos"].reshape(1, module.inner_size, -1).swapaxes(1, 2)
    return torch_layout.take_params({**arrays, "pixel_pos": table}, module, NAMES)


def _base_fields(arrays: Arrays) -> dict[str, Any]:
    """Returns the fields that are set in the same way with and without a config."""
    first = "patch_embed" if "inner_pos" in arrays else "pixel_embed"
    return {
        "in_channels": strict.input_channels(arrays, f"{first}.proj.weight", 1),
        "num_classes": strict.output_width(arrays, "head.bias", "head.weight", 0),
        "drop_path_rate": 0.0,
    }


def _infer_module(arrays: Arrays, overrides: Fields) -> TransformerInTransformer:
    """Returns the module that the shapes tell. Its heads and patch size are the published ones."""
    block = r"blocks\.\d+\."
    fields = _base_fields(arrays) | {
        "hidden_size": strict.common_size(arrays, block + r"(norm_out|outer_norm1)\..*", 0),
        "inner_size": strict.common_size(arrays, block + r"(norm_in|inner_norm1)\..*", 0),
        "mlp_dim": strict.common_size(arrays, block + r"(outer_)?mlp\.fc1\..*", 0),
        "num_layers": strict.highest_index(arrays, r"blocks\.(\d+)") + 1,
        "qkv_bias": any(key.endswith(".qk.bias") for key in arrays),
        "legacy": any(re.fullmatch(block + r"proj\.bias", key) for key in arrays),
    }
    widths = (fields["inner_size"], fields["hidden_size"])
    variant = next((x for x in ("tnt_s", "tnt_b") if models.get_model(x).widths == widths), None)
    if variant is None and not {"num_heads", "inner_heads"} <= overrides.keys():
        raise UserError(
            f"the file does not record its heads, and no published TNT has its widths, {widths}; "
            "load it with num_heads= and inner_heads=."
        )
    module = models.get_model(variant or "tnt_s", **fields | dict(overrides))
    if guessed := [x for x in ("patch_size", "word_stride", "classifier") if x not in overrides]:
        taken = ", ".join(f"{name}={getattr(module, name)!r}" for name in guessed)
        _LOG.info("The file does not record them, so it is taken to have %s.", taken)
    table = "outer_pos" if "inner_pos" in arrays else "patch_pos"
    side = strict.square_side(table, strict.shape_of(arrays, table, 3)[1] - 1)
    return models.with_fields(module, image_size=[side * pixels for pixels in module.patch_size])
