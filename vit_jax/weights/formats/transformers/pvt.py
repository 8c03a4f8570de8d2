"""transformers' PVT and PVTv2."""

from collections.abc import Mapping
from typing import Any

from vit_jax import models
from vit_jax.models.params.tree import Params
from vit_jax.weights import strict
from vit_jax.weights.formats import torch_layout
from vit_jax.weights.formats.transformers.config_json import gelu_of, require_values
from vit_jax.weights.strict import Arrays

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

_BLOCK = "stage{stage}_block{block}"
_NORMS = ("layer_norm_1", "layer_norm_2")
_MLP = {"Dense_0": "mlp.dense1", "depthwise": "mlp.dwconv.dwconv", "Dense_1": "mlp.dense2"}
_NAMES = {
    "pvt": {
        "stage{stage}_embedding": "encoder.patch_embeddings.{level}.projection",
        "stage{stage}_embedding_norm": "encoder.patch_embeddings.{level}.layer_norm",
        "stage{stage}_positions/pos_embedding": (
            "encoder.patch_embeddings.{level}.position_embeddings"
        ),
        "cls": "encoder.patch_embeddings.3.cls_token",
        "norm": "encoder.layer_norm",
        **torch_layout.block_names(
            _BLOCK,
            "encoder.block.{level}.{block}",
            norms=_NORMS,
            attention={
                "query": "attention.self.query",
                "key": "attention.self.key",
                "value": "attention.self.value",
                "out": "attention.output.dense",
                "reduction/conv": "attention.self.sequence_reduction",
                "reduction/norm": "attention.self.layer_norm",
            },
            mlp=_MLP,
        ),
    },
    "pvt_v2": {
        "stage{stage}_embedding": "encoder.layers.{level}.patch_embedding.proj",
        "stage{stage}_embedding_norm": "encoder.layers.{level}.patch_embedding.layer_norm",
        "stage{stage}_norm": "encoder.layers.{level}.layer_norm",
        **torch_layout.block_names(
            _BLOCK,
            "encoder.layers.{level}.blocks.{block}",
            norms=_NORMS,
            attention={
                "query": "attention.query",
                "key": "attention.key",
                "value": "attention.value",
                "out": "attention.proj",
                "reduction/conv": "attention.spatial_reduction",
                "reduction/norm": "attention.layer_norm",
            },
            mlp=_MLP,
        ),
    },
}


def require_supported(config: Mapping[str, Any]) -> None:
    """Refuses the options that our PVT lacks."""
    require_values(config, _FIXED | {"patch_sizes": _PATCHES[config["model_type"]]})
    gelu_of(config.get("hidden_act", "gelu"))


def read(
    arrays: Arrays, config: Mapping[str, Any], overrides: Mapping[str, Any]
) -> tuple[Any, Params]:
    """The module and its parameters, from arrays with canonical names."""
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
        "num_classes": strict.outputs_of(arrays, "classifier.bias", "classifier.weight", 0),
        "image_size": config["image_size"],
        "in_channels": config["num_channels"],
        "gelu": gelu_of(config["hidden_act"]),
        # Unlike the authors' code, this port has one epsilon for every norm.
        **dict.fromkeys(
            ("norm_eps", "patch_norm_eps", "reduction_norm_eps"), config["layer_norm_eps"]
        ),
    }
    plain = models.PyramidVisionTransformer(1, (2, 2, 2, 2))
    module = models.with_fields(plain, **fields | dict(overrides))
    return module, torch_layout.take_params(arrays, module, _NAMES[family] | {"head": "classifier"})
