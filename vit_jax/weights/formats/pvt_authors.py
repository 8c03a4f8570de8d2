"""Reads the classifiers that PVT's authors published as `.pth` files."""

from typing import Any

from vit_jax import models
from vit_jax.models.params.tree import Params
from vit_jax.weights import strict
from vit_jax.weights.formats import torch_layout, training_args
from vit_jax.weights.reader import Arrays, Fields, OpenedSource
from vit_jax.weights.weights import Weights

ATTENTION_NAMES = {
    "query": "attn.q",
    "key": "attn.kv[0/2]",
    "value": "attn.kv[1/2]",
    "out": "attn.proj",
    "reduction/conv": "attn.sr",
    "reduction/norm": "attn.norm",
}
NAMES = {
    "stage{stage}_embedding": "patch_embed{stage}.proj",
    "stage{stage}_embedding_norm": "patch_embed{stage}.norm",
    "stage{stage}_positions/pos_embedding": "pos_embed{stage}",
    "stage{stage}_norm": "norm{stage}",
    "cls": "cls_token",
    **torch_layout.block_names(
        "stage{stage}_block{block}",
        "block{stage}.{block}",
        attention=ATTENTION_NAMES,
        mlp=torch_layout.MLP | {"depthwise": "mlp.dwconv.dwconv"},
    ),
}


def knows(opened: OpenedSource) -> bool:
    """Returns whether the source is a file with the authors' array names."""
    return opened.is_file and is_authors_layout(opened.arrays)


def read(opened: OpenedSource, overrides: Fields) -> Weights:
    """Returns the classifier, with the authors' preprocessing unless its run recorded another."""
    return training_args.to_weights(opened, *read_model(opened.arrays, overrides))


def is_authors_layout(arrays: Arrays) -> bool:
    """Returns whether a state dict uses the names of the authors' classifiers."""
    return any(key.startswith(("patch_embed1.", "block1.")) for key in arrays)


def read_model(arrays: Arrays, overrides: Fields) -> tuple[Any, Params]:
    """Returns the module and its parameters. Heads and reduction ratios are the published ones."""
    module = models.get_model("pvt_tiny", **{**infer_fields(arrays), **overrides})
    params = torch_layout.take_params(arrays, module, NAMES)
    strict.refuse_lost_last_block(module, "depths", overrides, "block{stage}.{block}")
    return module, params


def infer_fields(arrays: Arrays) -> dict[str, Any]:
    """Returns the fields of a PVT that its arrays' shapes tell."""
    blocks = [rf"block{stage}\." for stage in range(1, 5)]
    widths = [strict.common_size(arrays, block + r"\d+\.norm.*", 0) for block in blocks]
    hidden = [strict.common_size(arrays, block + r"\d+\.mlp\.fc1.*", 0) for block in blocks]
    version = 2 if any(".dwconv." in key for key in arrays) else 1
    fields = {
        "version": version,
        "depths": [strict.highest_index(arrays, block + r"(\d+)") + 1 for block in blocks],
        "widths": widths,
        "mlp_ratios": [size / width for size, width in zip(hidden, widths, strict=True)],
        "linear_attention": version == 2 and "block4.0.attn.sr.weight" in arrays,
        "num_classes": strict.output_width(arrays, "head.bias", "head.weight", 0),
        "drop_path_rate": 0.0,
        "in_channels": strict.input_channels(arrays, "patch_embed1.proj.weight", 1),
    }
    if version == 1:
        patches = strict.shape_of(arrays, "pos_embed1", 3)[1]
        fields["image_size"] = 4 * strict.square_side("pos_embed1", patches)
    return fields
