"""Reads transformers' SegFormer: a segmenter, or its encoder as a PVTv2 classifier."""

import functools
from typing import Any

import numpy as np

from vit_jax import models
from vit_jax.models.params.tree import Params, param_shapes
from vit_jax.weights import strict
from vit_jax.weights.formats import torch_layout
from vit_jax.weights.formats.transformers import pvt
from vit_jax.weights.formats.transformers.config_json import read_gelu, require_values
from vit_jax.weights.reader import Arrays, Config, Fields

_DEFAULTS: dict[str, Any] = {
    **{"num_channels": 3, "hidden_act": "gelu", "depths": [2, 2, 2, 2], "sr_ratios": [8, 4, 2, 1]},
    **{"hidden_sizes": [32, 64, 160, 256], "num_attention_heads": [1, 2, 5, 8]},
    **{"mlp_ratios": [4, 4, 4, 4], "decoder_hidden_size": 256, "semantic_loss_ignore_index": 255},
}
_FIXED = {"num_encoder_blocks": 4, "strides": [4, 2, 2, 2], "patch_sizes": [7, 3, 3, 3]}
# transformers gives every norm torch's default epsilon, whatever the config's `layer_norm_eps` is.
NORM_EPS = 1e-5
_EPSILONS = dict.fromkeys(("norm_eps", "patch_norm_eps", "reduction_norm_eps"), NORM_EPS)

ENCODER_NAMES = {
    "stage{stage}_embedding": "encoder.patch_embeddings.{level}.proj",
    "stage{stage}_embedding_norm": "encoder.patch_embeddings.{level}.layer_norm",
    "stage{stage}_norm": "encoder.layer_norm.{level}",
    "head": "classifier",
} | pvt.block_names(
    "encoder.block.{level}.{block}", "attention.self", "attention.output.dense", "sr"
)
_HEAD_NAMES = {
    r"project(\d)": r"decode_head.linear_c.\1.proj",
    r"fuse(\d)": r"decode_head.linear_fuse.\1",
    "fuse_norm": "decode_head.batch_norm",
    "classes": "decode_head.classifier",
}


def require_supported(config: Config) -> None:
    """Refuses the options that our PVTv2 lacks."""
    require_values(config, _FIXED)
    read_gelu(config.get("hidden_act", "gelu"))


def read_model(arrays: Arrays, config: Config, overrides: Fields) -> tuple[Any, Params]:
    """Returns the module and its parameters, from arrays with canonical names."""
    config = _DEFAULTS | dict(config)
    encoder = models.with_fields(
        models.PyramidVisionTransformer(2, (2, 2, 2, 2), **_EPSILONS),  # type: ignore[arg-type]
        depths=config["depths"],
        widths=config["hidden_sizes"],
        num_heads=config["num_attention_heads"],
        mlp_ratios=config["mlp_ratios"],
        sr_ratios=config["sr_ratios"],
        num_classes=strict.output_width(arrays, "classifier.bias", "classifier.weight", 0),
        in_channels=config["num_channels"],
        gelu=read_gelu(config["hidden_act"]),
    )
    if not any(key.startswith("decode_head.") for key in arrays):
        encoder = models.with_fields(encoder, **overrides)
        return encoder, torch_layout.take_params(arrays, encoder, ENCODER_NAMES)

    state = _with_dense_layers(arrays, config["decoder_hidden_size"])
    # A processor that "reduces" labels takes 0 for no class, and counts the classes from 1.
    reduces = any(config["processor"].get(key) for key in ("do_reduce_labels", "reduce_labels"))
    ignored = 0 if reduces else config["semantic_loss_ignore_index"]
    fields = {
        "num_classes": len(state["decode_head.classifier.weight"]),
        "width": config["decoder_hidden_size"],
        "ignore_label": ignored if ignored >= 0 else None,
    }
    module = models.with_fields(models.with_head(encoder, "segformer"), **{**fields, **overrides})
    locate = functools.partial(torch_layout.locate_dense, backbone=ENCODER_NAMES, head=_HEAD_NAMES)
    return module, strict.take_params(state, param_shapes(module), locate)


def _with_dense_layers(arrays: Arrays, width: int) -> dict[str, np.ndarray]:
    """Turns the decoder's 1x1 convolutions into dense layers, with one to fuse each map."""
    state = {
        key if key.startswith("decode_head.") else f"backbone.{key}": array
        for key, array in arrays.items()
    }
    fuse, classifier = "decode_head.linear_fuse", "decode_head.classifier"
    strict.require_shape(state, f"{fuse}.weight", (width, 4 * width, 1, 1))
    shares = np.split(state.pop(f"{fuse}.weight")[..., 0, 0], 4, axis=1)
    state |= {f"{fuse}.{level}.weight": x for level, x in enumerate(reversed(shares))}
    classes = strict.shape_of(state, f"{classifier}.weight", 4)[0]
    strict.require_shape(state, f"{classifier}.bias", (classes,))
    state[f"{classifier}.weight"] = state[f"{classifier}.weight"].reshape(classes, -1)
    if classes == 1:  # A sigmoid is a softmax beside a background whose logit is 0.
        for key in (f"{classifier}.weight", f"{classifier}.bias"):
            state[key] = np.concatenate([np.zeros_like(state[key]), state[key]])
    return state
