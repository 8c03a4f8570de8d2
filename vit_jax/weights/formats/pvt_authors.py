"""The `.pth` files of PVT's authors."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from vit_jax import models
from vit_jax.config.preprocessing import PVT_AUTHORS
from vit_jax.errors import UserError
from vit_jax.weights import strict
from vit_jax.weights.formats import torch_layout, training_args
from vit_jax.weights.reader import Opened
from vit_jax.weights.strict import Arrays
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
        norms=("norm1", "norm2"),
        attention=ATTENTION_NAMES,
        mlp={"Dense_0": "mlp.fc1", "depthwise": "mlp.dwconv.dwconv", "Dense_1": "mlp.fc2"},
    ),
}


def knows(opened: Opened) -> bool:
    """By its arrays' names."""
    return opened.is_file and is_authors_layout(opened.arrays)


def read(opened: Opened, overrides: Mapping[str, Any]) -> Weights:
    """See `read_pvt`."""
    return training_args.with_recorded(read_pvt(opened.arrays, overrides), opened)


def is_authors_layout(arrays: Arrays) -> bool:
    """Whether a state dict uses the names of the authors' classifiers."""
    return any(key.startswith(("patch_embed1.", "block1.")) for key in arrays)


def read_pvt(arrays: Arrays, overrides: Mapping[str, Any]) -> Weights:
    """Works out the architecture from a state dict. Heads and ratios are the published ones."""
    if not is_authors_layout(arrays):
        raise UserError(
            f"its arrays, such as {next(iter(arrays), 'none')}, are not those of the authors' PVT "
            "classifier; for a timm or transformers model, give the folder with its config.json."
        )
    module = models.with_fields(
        models.VARIANTS["pvt_tiny"], **(architecture(arrays) | dict(overrides))
    )
    params = torch_layout.take_params(arrays, module, NAMES)
    strict.refuse_lost_last_block(
        module, "depths", overrides, lambda stage, index: f"block{stage + 1}.{index}"
    )
    assert module.image_size is not None
    return Weights(module, params, dataclasses.replace(PVT_AUTHORS, size=module.image_size))


def architecture(arrays: Arrays) -> dict[str, Any]:
    """The fields that the arrays' shapes reveal."""
    blocks = [rf"block{stage}\." for stage in range(1, 5)]
    widths = [strict.usual_size(arrays, block + r"\d+\.norm.*", 0) for block in blocks]
    hidden = [strict.usual_size(arrays, block + r"\d+\.mlp\.fc1.*", 0) for block in blocks]
    version = 2 if any(".dwconv." in key for key in arrays) else 1
    fields = {
        "version": version,
        "depths": [strict.highest_index(arrays, block + r"(\d+)") + 1 for block in blocks],
        "widths": widths,
        "mlp_ratios": [size / width for size, width in zip(hidden, widths, strict=True)],
        "linear_attention": version == 2 and "block4.0.attn.sr.weight" in arrays,
        "num_classes": strict.outputs_of(arrays, "head.bias", "head.weight", 0),
        "drop_path_rate": 0.0,
        "in_channels": strict.inputs_of(arrays, "patch_embed1.proj.weight", 1),
    }
    if version == 1:
        patches = strict.shape_of(arrays, "pos_embed1", 3)[1]
        fields["image_size"] = 4 * strict.square_side("pos_embed1", patches)
    return fields
