"""Folders that Hugging Face transformers wrote: ViT, PVT and PVTv2."""

import logging
from collections.abc import Mapping
from typing import Any

from vit_jax import models
from vit_jax.checkpoints import strict, torch_layout
from vit_jax.checkpoints.labels import names_in_order
from vit_jax.checkpoints.opened import Opened
from vit_jax.checkpoints.strict import Arrays
from vit_jax.checkpoints.weights import Weights
from vit_jax.config.preprocessing import GOOGLE_VIT, PVT_AUTHORS, Preprocessing
from vit_jax.errors import UserError

_LOG = logging.getLogger(__name__)

_PVT_BLOCK = "stage{stage}_block{block}"
_PVT_NORMS = ("layer_norm_1", "layer_norm_2")
_PVT_MLP = {"Dense_0": "mlp.dense1", "depthwise": "mlp.dwconv.dwconv", "Dense_1": "mlp.dense2"}
_NAMES = {
    "vit": {
        "embedding": "embeddings.patch_embeddings.projection",
        "cls": "embeddings.cls_token",
        "Transformer/posembed_input/pos_embedding": "embeddings.position_embeddings",
        "Transformer/encoder_norm": "layernorm",
        "pre_logits": "pooler.dense",
        **torch_layout.block_names(
            "Transformer/encoderblock_{block}",
            "encoder.layer.{block}",
            norms=("layernorm_before", "layernorm_after"),
            attention={
                "query": "attention.attention.query",
                "key": "attention.attention.key",
                "value": "attention.attention.value",
                "out": "attention.output.dense",
            },
            mlp={"Dense_0": "intermediate.dense", "Dense_1": "output.dense"},
        ),
    },
    "pvt": {
        "stage{stage}_embedding": "encoder.patch_embeddings.{level}.projection",
        "stage{stage}_embedding_norm": "encoder.patch_embeddings.{level}.layer_norm",
        "stage{stage}_positions/pos_embedding": (
            "encoder.patch_embeddings.{level}.position_embeddings"
        ),
        "cls": "encoder.patch_embeddings.3.cls_token",
        "norm": "encoder.layer_norm",
        **torch_layout.block_names(
            _PVT_BLOCK,
            "encoder.block.{level}.{block}",
            norms=_PVT_NORMS,
            attention={
                "query": "attention.self.query",
                "key": "attention.self.key",
                "value": "attention.self.value",
                "out": "attention.output.dense",
                "reduction/conv": "attention.self.sequence_reduction",
                "reduction/norm": "attention.self.layer_norm",
            },
            mlp=_PVT_MLP,
        ),
    },
    "pvt_v2": {
        "stage{stage}_embedding": "encoder.layers.{level}.patch_embedding.proj",
        "stage{stage}_embedding_norm": "encoder.layers.{level}.patch_embedding.layer_norm",
        "stage{stage}_norm": "encoder.layers.{level}.layer_norm",
        **torch_layout.block_names(
            _PVT_BLOCK,
            "encoder.layers.{level}.blocks.{block}",
            norms=_PVT_NORMS,
            attention={
                "query": "attention.query",
                "key": "attention.key",
                "value": "attention.value",
                "out": "attention.proj",
                "reduction/conv": "attention.spatial_reduction",
                "reduction/norm": "attention.layer_norm",
            },
            mlp=_PVT_MLP,
        ),
    },
}
_GELUS = {"gelu": "exact", "gelu_new": "tanh", "gelu_pytorch_tanh": "tanh", "gelu_fast": "tanh"}
_PROBLEMS = {"multi_label_classification": "multi_label", "regression": "regression"}
_PILLOW_FILTERS = {2: "bilinear", 3: "bicubic"}


def knows(opened: Opened) -> bool:
    """By its config."""
    return "model_type" in (opened.config or {})


def read(opened: Opened, overrides: Mapping[str, Any]) -> Weights:
    """See `read_transformers`."""
    processor = opened.json("preprocessor_config.json")
    return read_transformers(opened.arrays, opened.config or {}, processor, overrides)


def read_transformers(
    arrays: Arrays,
    config: Mapping[str, Any],
    processor: Mapping[str, Any] | None,
    overrides: Mapping[str, Any],
) -> Weights:
    """Builds the architecture in config.json, and loads the arrays strictly."""
    family = config["model_type"]
    if family not in _NAMES:
        raise UserError(f"it holds a {family!r} model, and only {', '.join(_NAMES)} are supported.")
    if config["hidden_act"] not in _GELUS:
        raise UserError(f"its activation, {config['hidden_act']!r}, is not a form of GELU.")

    # A model with a head keeps the rest under its family's name.
    prefix = f"{family}." if any(key.startswith(f"{family}.") for key in arrays) else ""
    names = {ours: prefix + theirs for ours, theirs in _NAMES[family].items()}
    num_classes = strict.outputs_of(arrays, "classifier.bias", "classifier.weight", 0)
    module = _vit(config, arrays) if family == "vit" else _pvt(config)
    fields = {
        "num_classes": num_classes,
        "image_size": config["image_size"],
        "gelu": _GELUS[config["hidden_act"]],
        "norm_eps": config["layer_norm_eps"],
        "in_channels": config.get("num_channels", 3),
    }
    module = models.with_fields(module, **(fields | dict(overrides)))
    assert module.image_size is not None
    params = torch_layout.take_params(arrays, module, names | {"head": "classifier"})
    labels = names_in_order(config.get("id2label")) if num_classes else None
    preprocessing = _preprocessing(processor, family, module.image_size)
    problem = _PROBLEMS.get(config.get("problem_type") or "", "single_label")
    return Weights(module, params, preprocessing, labels, problem)


def _vit(config: Mapping[str, Any], arrays: Arrays) -> models.Classifier:
    pooler = strict.outputs_of(arrays, "pooler.dense.bias", "pooler.dense.weight", 0)
    if pooler and config.get("pooler_act", "tanh") != "tanh":
        raise UserError(f"its pooler's activation, {config['pooler_act']!r}, is not tanh.")
    return models.get_model(
        "ViT-B_16",
        patch_size=config["patch_size"],
        hidden_size=config["hidden_size"],
        num_layers=config["num_hidden_layers"],
        mlp_dim=config["intermediate_size"],
        num_heads=config["num_attention_heads"],
        representation_size=pooler or None,
        position_resize="bicubic_aliased",
    )


def _pvt(config: Mapping[str, Any]) -> models.Classifier:
    version = 1 if config["model_type"] == "pvt" else 2
    if config["strides"] != [4, 2, 2, 2]:
        raise UserError(f"its strides, {config['strides']}, are not PVT's 4, 2, 2 and 2.")
    return models.PyramidVisionTransformer(
        version,
        depths=tuple(config["depths"]),
        widths=tuple(config["hidden_sizes"]),
        num_heads=tuple(config["num_attention_heads"]),
        mlp_ratios=tuple(config["mlp_ratios"]),
        sr_ratios=tuple(config["sequence_reduction_ratios" if version == 1 else "sr_ratios"]),
        linear_attention=config.get("linear_attention", False),
        # Unlike the authors' code, this port has one epsilon for every norm.
        patch_norm_eps=config["layer_norm_eps"],
        reduction_norm_eps=config["layer_norm_eps"],
    )


def _preprocessing(
    processor: Mapping[str, Any] | None, family: str, model_size: tuple[int, int]
) -> Preprocessing:
    """What the image processor does. Keys that it leaves out have the library's defaults."""
    if processor is None:
        _LOG.warning("There is no preprocessor_config.json, so %s's defaults are assumed.", family)
        processor = {}
    usual = GOOGLE_VIT if family == "vit" else PVT_AUTHORS
    mean, std = processor.get("image_mean", usual.mean), processor.get("image_std", usual.std)
    if not processor.get("do_normalize", True):
        mean, std = 0.0, 1.0
    scale = 255 * processor.get("rescale_factor", 1 / 255)
    if not processor.get("do_rescale", True):
        scale = 255

    size = processor.get("size", model_size)
    squash = not (isinstance(size, dict) and "shortest_edge" in size)
    resized = _height_and_width(size)
    cropped = resized
    if processor.get("do_center_crop"):
        cropped = _height_and_width(processor["crop_size"])
    resample = processor.get("resample", 2 if family == "vit" else 3)
    return Preprocessing(
        size=cropped,
        squash=squash,
        crop_fraction=cropped[0] / resized[0],
        filter=_PILLOW_FILTERS.get(resample, f"resample={resample}"),
        mean=_scaled(mean, scale),
        std=_scaled(std, scale),
    )


def _scaled(value: Any, scale: float) -> Any:
    return [x / scale for x in (value if isinstance(value, list | tuple) else [value])]


def _height_and_width(size: Any) -> tuple[int, int]:
    if isinstance(size, dict):
        size = size.get("shortest_edge") or (size["height"], size["width"])
    return (size, size) if isinstance(size, int) else (size[0], size[1])
