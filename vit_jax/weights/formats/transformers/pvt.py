"""Reads transformers' PVT and PVTv2."""

from typing import Any

from vit_jax import models
from vit_jax.models.params.tree import Params
from vit_jax.weights import strict
from vit_jax.weights.formats import torch_layout
from vit_jax.weights.formats.transformers.config_json import read_gelu, require_values
from vit_jax.weights.reader import Arrays, Config, Fields

_SHARED: dict[str, Any] = {
    **{"image_size": 224, "num_channels": 3, "hidden_act": "gelu", "layer_norm_eps": 1e-6},
    **{"depths": [2, 2, 2, 2], "num_attention_heads": [1, 2, 5, 8], "mlp_ratios": [8, 8, 4, 4]},
}
_DEFAULTS: dict[str, dict[str, Any]] = {
    "pvt": {"hidden_sizes": [64, 128, 320, 512], "sequence_reduction_ratios": [8, 4, 2, 1]},
    "pvt_v2": {"hidden_sizes": [32, 64, 160, 256], "sr_ratios": [8, 4, 2, 1]},
}
_FIXED = {"num_encoder_blocks": 4, "strides": [4, 2, 2, 2], "qkv_bias": True}
_PATCHES = {"pvt": [4, 2, 2, 2], "pvt_v2": [7, 3, 3, 3]}


def block_names(block: str, attention: str, out: str, reduction: str) -> dict[str, str]:
    """Returns the names in a block, given the four that differ between the two versions."""
    inner = {name: name for name in ("query", "key", "value")}
    inner |= {"reduction/conv": reduction, "reduction/norm": "layer_norm"}
    return torch_layout.block_names(
        "stage{stage}_block{block}",
        block,
        norms=("layer_norm_1", "layer_norm_2"),
        attention={ours: f"{attention}.{theirs}" for ours, theirs in inner.items()} | {"out": out},
        mlp={"Dense_0": "mlp.dense1", "depthwise": "mlp.dwconv.dwconv", "Dense_1": "mlp.dense2"},
    )


V1_NAMES = {
    "stage{stage}_embedding": "encoder.patch_embeddings.{level}.projection",
    "stage{stage}_embedding_norm": "encoder.patch_embeddings.{level}.layer_norm",
    "stage{stage}_positions/pos_embedding": "encoder.patch_embeddings.{level}.position_embeddings",
    "cls": "encoder.patch_embeddings.3.cls_token",
    "norm": "encoder.layer_norm",
    "head": "classifier",
} | block_names(
    "encoder.block.{level}.{block}",
    "attention.self",
    "attention.output.dense",
    "sequence_reduction",
)
V2_NAMES = {
    "stage{stage}_embedding": "encoder.layers.{level}.patch_embedding.proj",
    "stage{stage}_embedding_norm": "encoder.layers.{level}.patch_embedding.layer_norm",
    "stage{stage}_norm": "encoder.layers.{level}.layer_norm",
    "head": "classifier",
} | block_names(
    "encoder.layers.{level}.blocks.{block}", "attention", "attention.proj", "spatial_reduction"
)


def require_supported(config: Config) -> None:
    """Refuses the options that our PVT lacks."""
    require_values(config, _FIXED | {"patch_sizes": _PATCHES[config["model_type"]]})
    read_gelu(config.get("hidden_act", "gelu"))


def read_model(arrays: Arrays, config: Config, overrides: Fields) -> tuple[Any, Params]:
    """Returns the module and its parameters, from arrays with canonical names."""
    family = config["model_type"]
    config = _SHARED | _DEFAULTS[family] | dict(config)
    fields = {
        "version": 1 if family == "pvt" else 2,
        "depths": config["depths"],
        "widths": config["hidden_sizes"],
        "num_heads": config["num_attention_heads"],
        "mlp_ratios": config["mlp_ratios"],
        "sr_ratios": config["sequence_reduction_ratios" if family == "pvt" else "sr_ratios"],
        "linear_attention": config.get("linear_attention", False),
        "num_classes": strict.output_width(arrays, "classifier.bias", "classifier.weight", 0),
        "image_size": config["image_size"],
        "in_channels": config["num_channels"],
        "gelu": read_gelu(config["hidden_act"]),
    }
    for name in ("norm_eps", "patch_norm_eps", "reduction_norm_eps"):  # The authors' differ.
        fields[name] = config["layer_norm_eps"]
    plain = models.PyramidVisionTransformer(1, (2, 2, 2, 2))
    module = models.with_fields(plain, **fields | dict(overrides))
    names = V1_NAMES if family == "pvt" else V2_NAMES
    return module, torch_layout.take_params(arrays, module, names)
