"""Reads the `.pth.tar` files of T2T-ViT's authors."""

from typing import Any

from vit_jax import models
from vit_jax.errors import UserError
from vit_jax.models.baselines.t2t_tokens import SOFT_SPLITS
from vit_jax.weights import strict
from vit_jax.weights.formats import torch_layout, training_args
from vit_jax.weights.reader import Arrays, Fields, OpenedSource
from vit_jax.weights.weights import Weights

_HEAD_SIZE = 64
_FIRST_NORM = "tokens_to_token.attention1.norm1.weight"

# The names inside each of the two kinds of token block.
_TRANSFORMER = {
    "LayerNorm_0": "norm1",
    **torch_layout.ATTENTION,
    "LayerNorm_1": "norm2",
    **{f"MlpBlock_0/{ours}": theirs for ours, theirs in torch_layout.MLP.items()},
}
_PERFORMER = _TRANSFORMER | {
    **{name: f"kqv[{n}/3]" for n, name in enumerate(("key", "query", "value"))},
    "out": "proj",
    "MlpBlock_0/Dense_0": "mlp.0",
    "MlpBlock_0/Dense_1": "mlp.2",
}
_NAMES = {
    "embedding/projection": "tokens_to_token.project",
    "cls": "cls_token",
    "batch_stats/positions": "pos_embed",
    "Transformer/encoder_norm": "norm",
    **torch_layout.block_names("Transformer/encoderblock_{block}", "blocks.{block}"),
}


def knows(opened: OpenedSource) -> bool:
    """Returns whether the source is a file with the authors' array names."""
    return opened.is_file and any(key.startswith("tokens_to_token.") for key in opened.arrays)


def read(opened: OpenedSource, overrides: Fields) -> Weights:
    """Works out the architecture from a state dict. Heads are 64 wide, as published."""
    arrays = opened.arrays
    fields = _infer_fields(arrays) | dict(overrides)
    if "num_heads" not in fields:
        fields["num_heads"], rest = divmod(fields["hidden_size"], _HEAD_SIZE)
        if rest:
            raise UserError(
                f"the file does not record its heads, and its width, {fields['hidden_size']}, is "
                f"no multiple of the published {_HEAD_SIZE}; load it with num_heads=."
            )
    module = models.get_model("t2t_vit_14", **fields)
    params = torch_layout.take_params(arrays, module, layer_names(module.token_block))
    strict.refuse_lost_last_block(module, "num_layers", overrides, "blocks.{block}")
    return training_args.to_weights(opened, module, params)


def layer_names(token_block: str) -> torch_layout.Names:
    """Returns the authors' name for each of our layers, given the kind of token block."""
    found = dict(_NAMES)
    for step in (1, 2):
        ours, theirs = f"embedding/step{step}", f"tokens_to_token.attention{step}"
        inner = _PERFORMER if token_block == "performer" else _TRANSFORMER
        found |= {f"{ours}/{name}": f"{theirs}.{stored}" for name, stored in inner.items()}
        found[f"batch_stats/{ours}/performer/w"] = f"{theirs}.w"
    return found


def _infer_fields(arrays: Arrays) -> dict[str, Any]:
    patches = strict.shape_of(arrays, "pos_embed", 3)[1] - 1
    first_window = SOFT_SPLITS[0][0] ** 2
    return {
        "hidden_size": strict.common_size(arrays, r"blocks\.\d+\.norm.*", 0),
        "num_layers": strict.highest_index(arrays, r"blocks\.(\d+)") + 1,
        "mlp_dim": strict.common_size(arrays, r"blocks\.\d+\.mlp\.fc1.*", 0),
        "token_block": "performer" if any(".kqv." in key for key in arrays) else "transformer",
        "token_size": strict.common_size(arrays, r"tokens_to_token\.attention\d\.norm2.*", 0),
        "num_classes": strict.output_width(arrays, "head.bias", "head.weight", 0),
        "image_size": models.TokensToTokenViT.strides[0] * strict.square_side("pos_embed", patches),
        "in_channels": strict.shape_of(arrays, _FIRST_NORM, 1)[0] // first_window,
        "performer_dropout_rate": 0.0,
        "drop_path_rate": 0.0,
    }
