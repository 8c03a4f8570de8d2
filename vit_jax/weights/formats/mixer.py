"""Reads MLP-Mixer from Google's `.npz` files and from timm's folders. Shapes tell the sizes."""

import dataclasses
import re
import zipfile
from typing import Any

from vit_jax import models
from vit_jax.config.preprocessing import GOOGLE_VIT
from vit_jax.models.params.tree import Params, Shape, param_shapes
from vit_jax.weights import strict
from vit_jax.weights.formats import npz, torch_layout
from vit_jax.weights.formats.timm import timm_folder, vit_arguments
from vit_jax.weights.reader import Arrays, Config, Fields, OpenedSource
from vit_jax.weights.strict import StoredArray
from vit_jax.weights.weights import Weights

# From patterns of our names for the layers, which are Google's, to timm's.
_TIMM_NAMES = {
    r"^stem": "stem.proj",
    r"^pre_head_layer_norm": "norm",
    r"^MixerBlock_(\d+)/": r"blocks.\1.",
    r"token_mixing/": "mlp_tokens.",
    r"channel_mixing/": "mlp_channels.",
    **{f"LayerNorm_{n}": f"norm{n + 1}" for n in (0, 1)},
    **{f"Dense_{n}": f"fc{n + 1}" for n in (0, 1)},
}
_TOLD_BY_SHAPES = ("img_size", "patch_size", "num_blocks", "embed_dim", "mlp_ratio", "nlhb")


def knows(opened: OpenedSource) -> bool:
    """Returns whether the source is an `.npz` file of a Mixer, or timm's folder of a plain one."""
    if not npz.knows(opened):
        return str((opened.config or {}).get("architecture")).startswith("mixer_")
    if not zipfile.is_zipfile(opened.path):
        return False
    with zipfile.ZipFile(opened.path) as archive:
        return any("MixerBlock_" in name for name in archive.namelist())


def require_supported(config: Config) -> None:
    """Refuses the arguments of timm's that our Mixer lacks."""
    fixed = {"global_pool": "avg", "stem_norm": False}
    vit_arguments.refuse_others(timm_folder.model_arguments(config), _TOLD_BY_SHAPES, fixed)


def read(opened: OpenedSource, overrides: Fields) -> Weights:
    """Loads the model strictly, with Google's preprocessing or that of timm's config."""
    if npz.knows(opened):
        module, params = _read_googles(npz.read_arrays(opened.path)[0], overrides)
        strict.refuse_lost_last_block(module, "num_layers", overrides, "MixerBlock_{block}")
        return Weights(module, params, dataclasses.replace(GOOGLE_VIT, size=module.image_size))
    config = opened.config or {}
    require_supported(config)
    size = (timm_folder.pretrained_arguments(config) | timm_folder.model_arguments(config)).get(
        "img_size", 224
    )
    module, params = _read_timms(opened.arrays, {"image_size": size, **overrides})
    return timm_folder.to_weights(config, module, params, module.image_size)


def _read_googles(arrays: Arrays, overrides: Fields) -> tuple[Any, Params]:
    rows, columns, channels, width = strict.shape_of(arrays, "stem/kernel", 4)
    key = "MixerBlock_0/token_mixing/Dense_0/kernel"
    patches, tokens_mlp_dim = strict.shape_of(arrays, key, 2)
    side = strict.square_side(key, patches)
    module = models.MlpMixer(
        patch_size=(rows, columns),
        hidden_size=width,
        num_layers=strict.highest_index(arrays, r"MixerBlock_(\d+)/") + 1,
        mlp_dim=strict.common_size(arrays, r".*/channel_mixing/Dense_0/.*", -1),
        tokens_mlp_dim=tokens_mlp_dim,
        num_classes=strict.output_width(arrays, "head/bias", "head/kernel", 1),
        image_size=(side * rows, side * columns),
        in_channels=channels,
    )
    module = models.with_fields(module, **overrides)
    return module, strict.take_params(arrays, param_shapes(module), StoredArray)


def _read_timms(arrays: Arrays, overrides: Fields) -> tuple[Any, Params]:
    width, channels, rows, columns = strict.shape_of(arrays, "stem.proj.weight", 4)
    module = models.MlpMixer(
        patch_size=(rows, columns),
        hidden_size=width,
        num_layers=strict.highest_index(arrays, r"blocks\.(\d+)\.") + 1,
        mlp_dim=strict.common_size(arrays, r".*\.mlp_channels\.fc1\..*", 0),
        tokens_mlp_dim=strict.common_size(arrays, r".*\.mlp_tokens\.fc1\..*", 0),
        num_classes=strict.output_width(arrays, "head.bias", "head.weight", 0),
        gelu="exact",
        in_channels=channels,
    )
    module = models.with_fields(module, **overrides)
    return module, strict.take_params(arrays, param_shapes(module), _locate_in_timm)


def _locate_in_timm(name: str, shape: Shape) -> StoredArray:
    theirs = layer = name.rpartition("/")[0]
    for pattern, replacement in _TIMM_NAMES.items():
        theirs = re.sub(pattern, replacement, theirs)
    return torch_layout.locate(name, shape, {layer: theirs})
