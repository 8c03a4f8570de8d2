"""The table of named architectures, and `get_model`, which builds one. To add one, add a row."""

from typing import Any, TypeVar

import flax.linen as nn

from vit_jax.errors import NOT_IMPORTED, UserError, suggestion
from vit_jax.models.backbone import DEFAULT_IMAGE_SIZE, has_built_in_class, is_resizable
from vit_jax.models.baselines.mixer import MlpMixer
from vit_jax.models.baselines.resnet import ResNet
from vit_jax.models.baselines.t2t import TokensToTokenViT as T2T
from vit_jax.models.baselines.tnt import TransformerInTransformer as TNT
from vit_jax.models.dense import HEADS, DenseModel
from vit_jax.models.fields import fields_of, with_fields
from vit_jax.models.pvt import PyramidVisionTransformer as PVT
from vit_jax.models.vit import VisionTransformer as ViT

Classifier = ViT | PVT | ResNet | TNT | T2T | MlpMixer
Network = Classifier | DenseModel
NetworkT = TypeVar("NetworkT", bound=Network)

# Width, layers, MLP width and heads.
_TI = (192, 12, 768, 3)
_S = (384, 12, 1536, 6)
_B = (768, 12, 3072, 12)
_L = (1024, 24, 4096, 16)
_H = (1280, 32, 5120, 16)
_POOLED: dict[str, Any] = {"classifier": "gap", "position_embedding": "sincos2d"}

VARIANTS: dict[str, Any] = {
    "ViT-Ti_16": ViT((16, 16), *_TI),
    "ViT-S_16": ViT((16, 16), *_S),
    "ViT-S_32": ViT((32, 32), *_S),
    "ViT-B_8": ViT((8, 8), *_B),
    "ViT-B_16": ViT((16, 16), *_B),
    "ViT-B_32": ViT((32, 32), *_B),
    "ViT-L_16": ViT((16, 16), *_L, dropout_rate=0.1),
    "ViT-L_32": ViT((32, 32), *_L),
    "ViT-H_14": ViT((14, 14), *_H, dropout_rate=0.1),
    "ViT-S_16-gap-norep": ViT((16, 16), *_S, classifier="gap"),
    "ViT-S_32-gap-norep": ViT((32, 32), *_S, classifier="gap"),
    "ViT-B_16-gap-norep": ViT((16, 16), *_B, classifier="gap"),
    "ViT-B_32-gap-norep": ViT((32, 32), *_B, classifier="gap"),
    "R+ViT-Ti_16": ViT((8, 8), *_TI, resnet_layers=()),  # Its stride is 32, despite the name.
    "R26+ViT-S_32": ViT((1, 1), *_S, resnet_layers=(2, 2, 2, 2)),
    "R26+ViT-B_32": ViT((1, 1), *_B, resnet_layers=(2, 2, 2, 2)),
    "R50+ViT-B_16": ViT((1, 1), *_B, resnet_layers=(3, 4, 9), dropout_rate=0.1),
    "R50+ViT-L_32": ViT((1, 1), *_L, resnet_layers=(3, 4, 6, 3), dropout_rate=0.1),
    "testing": ViT((16, 16), 10, 1, 10, 2, dropout_rate=0.1),
    "testing-unpooled": ViT((16, 16), 10, 1, 10, 2, dropout_rate=0.1, classifier="unpooled"),
    "Mixer-B_16": MlpMixer((16, 16), 768, 12, 3072, 384),
    "Mixer-B_32": MlpMixer((32, 32), 768, 12, 3072, 384),
    "Mixer-L_16": MlpMixer((16, 16), 1024, 24, 4096, 512),
    "pvt_tiny": PVT(1, (2, 2, 2, 2), drop_path_rate=0.1),
    "pvt_small": PVT(1, (3, 4, 6, 3), drop_path_rate=0.1),
    "pvt_medium": PVT(1, (3, 4, 18, 3), drop_path_rate=0.3),
    "pvt_large": PVT(1, (3, 8, 27, 3), drop_path_rate=0.3),
    "pvt_v2_b0": PVT(2, (2, 2, 2, 2), widths=(32, 64, 160, 256), drop_path_rate=0.1),
    "pvt_v2_b1": PVT(2, (2, 2, 2, 2), drop_path_rate=0.1),
    "pvt_v2_b2": PVT(2, (3, 4, 6, 3), drop_path_rate=0.1),
    "pvt_v2_b2_li": PVT(2, (3, 4, 6, 3), linear_attention=True, drop_path_rate=0.1),
    "pvt_v2_b3": PVT(2, (3, 4, 18, 3), drop_path_rate=0.3),
    "pvt_v2_b4": PVT(2, (3, 8, 27, 3), drop_path_rate=0.3),
    "pvt_v2_b5": PVT(2, (3, 6, 40, 3), mlp_ratios=(4, 4, 4, 4), drop_path_rate=0.3),
    "resnet18": ResNet((2, 2, 2, 2), bottleneck=False),
    "resnet50": ResNet((3, 4, 6, 3)),
    "resnet101": ResNet((3, 4, 23, 3)),
    "resnext101_32x4d": ResNet((3, 4, 23, 3), groups=32, inner_width=128),
    "resnext101_64x4d": ResNet((3, 4, 23, 3), groups=64, inner_width=256),
    # This project's own, for images of about 8 and 32 pixels.
    "ViT-Micro_2": ViT((2, 2), 64, 3, 128, 4, **_POOLED),
    "ViT-Mini_4": ViT((4, 4), 128, 4, 256, 4, **_POOLED),
    "ViT-Mini_conv": ViT((1, 1), 192, 4, 384, 4, stem_widths=(64, 128, 192), **_POOLED),
    # The PVT paper's other Transformers.
    "tnt_s": TNT(*_S, inner_size=24, drop_path_rate=0.1),
    "tnt_b": TNT(640, 12, 2560, 10, inner_size=40, drop_path_rate=0.1),
    "t2t_vit_7": T2T(256, 7, 512, 4, drop_path_rate=0.1),
    "t2t_vit_10": T2T(256, 10, 512, 4, drop_path_rate=0.1),
    "t2t_vit_12": T2T(256, 12, 512, 4, drop_path_rate=0.1),
    "t2t_vit_14": T2T(384, 14, 1152, 6, drop_path_rate=0.1),
    "t2t_vit_19": T2T(448, 19, 1344, 7, drop_path_rate=0.1),
    "t2t_vit_24": T2T(512, 24, 1536, 8, drop_path_rate=0.1),
    "t2t_vit_t_14": T2T(384, 14, 1152, 6, "transformer", drop_path_rate=0.1),
    "t2t_vit_t_19": T2T(448, 19, 1344, 7, "transformer", drop_path_rate=0.1),
    "t2t_vit_t_24": T2T(512, 24, 1536, 8, "transformer", drop_path_rate=0.1),
}
BUILT_IN = frozenset(VARIANTS)  # `register` adds the rest.
VIT_NAMES = tuple(name for name, module in VARIANTS.items() if isinstance(module, ViT))


def get_model(name: str, **fields: Any) -> Any:
    """Returns the linen module of a named variant, with no parameters yet.

    Args:
      name: a built-in or registered variant. `vit-jax models` lists them.
      **fields: fields to replace. With `head`, such as "retinanet", the variant becomes the
        backbone of that dense model.

    Example:
      module = get_model("ViT-B_16", num_classes=10, image_size=384)
    """
    if name not in VARIANTS:
        hint = suggestion(name, VARIANTS) or f" The models are {', '.join(VARIANTS)}."
        raise UserError(f"There is no model called {name!r}.{hint} {NOT_IMPORTED}")
    head = fields.pop("head", None)
    return with_fields(with_head(VARIANTS[name], head) if head else VARIANTS[name], **fields)


def with_head(backbone: nn.Module, head: str) -> DenseModel:
    """Returns the dense model called `head`, with its default settings, on a classifier."""
    require_head(head)
    if is_resizable(backbone):
        backbone = with_fields(backbone, image_size=backbone.image_size or DEFAULT_IMAGE_SIZE)
    # The classifier's own head is never built, but a user's module may not accept 0 classes.
    return HEADS[head](with_fields(backbone, num_classes=0 if has_built_in_class(backbone) else 1))


def head_name(module: nn.Module) -> str | None:
    """Returns the name of a dense model's head, or None for any other module."""
    return next((name for name, kind in HEADS.items() if type(module) is kind), None)


def predicts_masks(head: str | None) -> bool:
    """Returns whether the head of that name predicts a mask for each object."""
    return getattr(HEADS.get(head or ""), "predicts_masks", False)


def require_head(head: str) -> None:
    """Raises an error unless `head` names a dense head."""
    if head not in HEADS:
        raise UserError(f"There is no head called {head!r}; the heads are {', '.join(HEADS)}.")


def head_fields(head: str) -> list[str]:
    """Returns the names of a dense head's own fields."""
    return [*fields_of(with_head(VARIANTS["pvt_tiny"], head))]
