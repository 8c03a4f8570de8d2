"""MAE's decoder: reading a published one, and putting one on a ViT's weights or taking it off."""

import dataclasses
import logging
from collections.abc import Mapping
from typing import Any

from vit_jax import models
from vit_jax.errors import UserError
from vit_jax.models.methods.mae import DECODER, MaskedAutoencoder, autoencoder_of, encoder_of
from vit_jax.models.params.tree import drawn_params, param_shapes
from vit_jax.weights import strict
from vit_jax.weights.formats import torch_layout
from vit_jax.weights.formats.transformers.array_names import canonical
from vit_jax.weights.reader import Opened
from vit_jax.weights.weights import Weights

_LOG = logging.getLogger(__name__)

_SHARED = {
    "embedding": "decoder_embed",
    "mask_token": "mask_token",
    "pos_embedding": "decoder_pos_embed",
    "norm": "decoder_norm",
    "pixels": "decoder_pred",
}
_QKV = ("query", "key", "value")
_BLOCKS = {  # By a layer that only that spelling has.
    "decoder_layers.0.intermediate.dense.weight": torch_layout.block_names(
        "block_{block}",
        "decoder_layers.{block}",
        norms=("layernorm_before", "layernorm_after"),
        attention={x: f"attention.attention.{x}" for x in _QKV} | {"out": "attention.output.dense"},
        mlp={"Dense_0": "intermediate.dense", "Dense_1": "output.dense"},
    ),
    "decoder_blocks.0.mlp.fc1.weight": torch_layout.block_names(
        "block_{block}",
        "decoder_blocks.{block}",
        norms=("norm1", "norm2"),
        attention={x: f"attn.qkv[{n}/3]" for n, x in enumerate(_QKV)} | {"out": "attn.proj"},
        mlp={"Dense_0": "mlp.fc1", "Dense_1": "mlp.fc2"},
    ),
}
_SIZES = ("decoder_width", "decoder_layers")


def with_published(weights: Weights, opened: Opened) -> Weights:
    """The encoder that was read from a file of transformers' or of the authors', and its decoder.

    The authors' decoders all have 16 heads. Their targets are normalised unless the run's flags
    say otherwise.
    """
    config, args = opened.config or {}, opened.notes.get("args")
    recorded = config or (args if isinstance(args, Mapping) else {})
    arrays = canonical(opened.arrays, str(config.get("model_type")))
    arrays = {name.removeprefix("decoder."): x for name, x in arrays.items()}
    arrays = {x: y for x, y in arrays.items() if x.startswith(("decoder_", "mask_token"))}
    if not any(name.startswith("decoder_") for name in arrays):
        return weights
    mlp = next((name for name in _BLOCKS if name in arrays), min(_BLOCKS))
    hidden, width = strict.shape_of(arrays, mlp, 2)
    module = autoencoder_of(
        weights.module,
        decoder_width=width,
        decoder_layers=strict.highest_index(arrays, r"decoder_\w+\.(\d+)\.") + 1,
        decoder_heads=config.get("decoder_num_attention_heads", 16),
        decoder_mlp_dim=hidden,
        normalised_targets=recorded.get("norm_pix_loss", "model_type" not in config),
    )
    shapes = param_shapes(module, weights.preprocessing.size).items()
    own = {x.partition("/")[2]: shape for x, shape in shapes if x.startswith(f"{DECODER}/")}
    names = _SHARED | _BLOCKS[mlp]
    decoder = strict.take_shapes(arrays, own, lambda x, y: torch_layout.stored_as(x, y, names))
    return dataclasses.replace(weights, module=module, params=weights.params | {DECODER: decoder})


def with_decoder(weights: Weights, fields: Mapping[str, Any], seed: int) -> Weights:
    """The weights with the decoder that they have, or else with a fresh one."""
    if isinstance(module := weights.module, MaskedAutoencoder):
        if wrong := [x for x in _SIZES if x in fields and fields[x] != getattr(module, x)]:
            raise UserError(
                f"The weights bring a decoder whose {wrong[0]} is {getattr(module, wrong[0])}; "
                f"leave mae.{wrong[0]} unset."
            )
        _LOG.info("Kept the weights' decoder.")
        return dataclasses.replace(weights, module=models.with_fields(module, **fields))
    module = autoencoder_of(module, **fields)
    _LOG.info("Made a decoder: %d blocks of width %d.", module.decoder_layers, module.decoder_width)
    fresh = drawn_params(module, seed, weights.preprocessing.size)
    return dataclasses.replace(weights, module=module, params=fresh | weights.params)


def without_decoder(weights: Weights) -> Weights:
    """The ViT in an autoencoder. Any other weights are as they were."""
    if not isinstance(weights.module, MaskedAutoencoder):
        return weights
    params = {name: x for name, x in weights.params.items() if name != DECODER}
    return dataclasses.replace(weights, module=encoder_of(weights.module), params=params)
