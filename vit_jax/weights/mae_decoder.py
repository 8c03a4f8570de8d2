"""Reads a published MAE decoder, adds a decoder to a ViT's weights, or removes it."""

import dataclasses
import functools
import logging
from collections.abc import Mapping

from vit_jax import models
from vit_jax.errors import UserError
from vit_jax.models.methods.mae import DECODER, MaskedAutoencoder, autoencoder_of, encoder_of
from vit_jax.models.params.tree import init_params, param_shapes
from vit_jax.weights import strict
from vit_jax.weights.formats import torch_layout
from vit_jax.weights.formats.transformers.array_names import canonical_names
from vit_jax.weights.formats.transformers.vit import VIT_BLOCK
from vit_jax.weights.reader import Fields, OpenedSource
from vit_jax.weights.weights import Weights

_LOG = logging.getLogger(__name__)

_NAMES = {
    "embedding": "decoder_embed",
    "mask_token": "mask_token",
    "pos_embedding": "decoder_pos_embed",
    "norm": "decoder_norm",
    "pixels": "decoder_pred",
}
_TRANSFORMERS_BLOCK = torch_layout.block_names(
    "block_{block}", "decoder_layers.{block}", **VIT_BLOCK
)
_AUTHORS_BLOCK = torch_layout.block_names("block_{block}", "decoder_blocks.{block}")
_TRANSFORMERS_MLP = "decoder_layers.0.intermediate.dense.weight"
_AUTHORS_MLP = "decoder_blocks.0.mlp.fc1.weight"
_SIZES = ("decoder_width", "decoder_layers")


def with_stored_decoder(weights: Weights, opened: OpenedSource) -> Weights:
    """Adds to an encoder's weights the decoder in the same file, transformers' or the authors'.

    The authors' decoders all have 16 heads. Their targets are normalised unless the run's flags
    say otherwise.
    """
    config, args = opened.config or {}, opened.notes.get("args")
    recorded = config or (args if isinstance(args, Mapping) else {})
    arrays = canonical_names(opened.arrays, str(config.get("model_type")))
    arrays = {name.removeprefix("decoder."): x for name, x in arrays.items()}
    arrays = {x: y for x, y in arrays.items() if x.startswith(("decoder_", "mask_token"))}
    if not any(name.startswith("decoder_") for name in arrays):
        return weights
    is_transformers = _TRANSFORMERS_MLP in arrays
    names = _NAMES | (_TRANSFORMERS_BLOCK if is_transformers else _AUTHORS_BLOCK)
    mlp = _TRANSFORMERS_MLP if is_transformers else _AUTHORS_MLP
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
    decoder = strict.take_params(arrays, own, functools.partial(torch_layout.locate, names=names))
    return dataclasses.replace(weights, module=module, params=weights.params | {DECODER: decoder})


def with_decoder(weights: Weights, fields: Fields, seed: int) -> Weights:
    """Returns an autoencoder's weights, with a fresh decoder unless they have one already."""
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
    fresh = init_params(module, seed, weights.preprocessing.size)
    return dataclasses.replace(weights, module=module, params=fresh | weights.params)


def without_decoder(weights: Weights) -> Weights:
    """Returns an autoencoder's encoder. Any other weights are returned as they are."""
    if not isinstance(weights.module, MaskedAutoencoder):
        return weights
    params = {name: x for name, x in weights.params.items() if name != DECODER}
    return dataclasses.replace(weights, module=encoder_of(weights.module), params=params)
