"""The flax.linen models, the layers that you may subclass, and `get_model` to build by name."""

from vit_jax.models.baselines.mixer import MlpMixer
from vit_jax.models.baselines.resnet import ResNet
from vit_jax.models.baselines.t2t import TokensToTokenViT
from vit_jax.models.baselines.tnt import TransformerInTransformer
from vit_jax.models.dense import HEADS, DenseModel, Detector, SemanticFPN
from vit_jax.models.fields import fields_of, with_fields
from vit_jax.models.layers import Conv, Dense, LayerNorm, to_map, to_tokens
from vit_jax.models.pvt import PyramidVisionTransformer
from vit_jax.models.transformer import Attention, Mlp
from vit_jax.models.variants import (
    VARIANTS,
    Classifier,
    Network,
    get_model,
    head_fields,
    head_name,
    predicts_masks,
    with_head,
)
from vit_jax.models.vit import VisionTransformer

__all__ = [
    "HEADS",
    "VARIANTS",
    "Attention",
    "Classifier",
    "Conv",
    "Dense",
    "DenseModel",
    "Detector",
    "LayerNorm",
    "Mlp",
    "MlpMixer",
    "Network",
    "PyramidVisionTransformer",
    "ResNet",
    "SemanticFPN",
    "TokensToTokenViT",
    "TransformerInTransformer",
    "VisionTransformer",
    "fields_of",
    "get_model",
    "head_fields",
    "head_name",
    "predicts_masks",
    "to_map",
    "to_tokens",
    "with_fields",
    "with_head",
]
