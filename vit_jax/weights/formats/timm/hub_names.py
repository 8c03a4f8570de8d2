"""Where the weights of a timm name, `ARCHITECTURE` or `ARCHITECTURE.TAG`, lie on the hub."""

import re
from typing import Any

from vit_jax.errors import UserError
from vit_jax.weights.formats.timm.architectures import default_tags

_OTHER_FAMILIES = r"resnet(18|50|101)|resnext101_(32|64)x4d|tnt_[sb]_\w+"
# `pt` is a tag too.
_FILE_ENDINGS = ("npz", "pth", "bin", "ckpt", "safetensors", "onnx", "json", "tar")
_ELSEWHERE = {
    "vit_base_mci_224.apple_mclip": "apple/mobileclip_b_timm",
    "vit_base_mci_224.apple_mclip_lt": "apple/mobileclip_b_lt_timm",
}


def is_timm_name(name: str) -> bool:
    """Whether it names an architecture of timm's that loads. Only the hub knows all the tags."""
    architecture, dot, tag = name.partition(".")
    if not dot:
        return architecture in default_tags()
    is_known = architecture in default_tags() or re.fullmatch(_OTHER_FAMILIES, architecture)
    return bool(is_known and re.fullmatch(r"[\w-]+", tag) and tag.lower() not in _FILE_ENDINGS)


def resolve(name: str) -> tuple[str, dict[str, Any]]:
    """Its address, and the fields that the name sets over the config.json there."""
    name = name if "." in name else f"{name}.{default_tags()[name]}"
    if name.endswith("_ijepa"):
        raise UserError("timm takes these weights from their authors' site, and not from the hub.")
    if "_quickgelu" in name:  # It shares a repository with the exact GELU's name.
        return f"hf://timm/{name.replace('_quickgelu', '')}", {"gelu": "quick"}
    return f"hf://{_ELSEWHERE.get(name, f'timm/{name}')}", {}
