"""The linen modules, and the table of named variants."""

from vit_jax.models.dense import HEADS, DenseModel, Detector, SemanticFPN
from vit_jax.models.pvt import PyramidVisionTransformer
from vit_jax.models.resnet import ResNet
from vit_jax.models.variants import (
    VARIANTS,
    Classifier,
    Network,
    fields_of,
    get_model,
    head_fields,
    with_fields,
    with_head,
)
from vit_jax.models.vit import VisionTransformer

__all__ = [
    "HEADS",
    "VARIANTS",
    "Classifier",
    "DenseModel",
    "Detector",
    "Network",
    "PyramidVisionTransformer",
    "ResNet",
    "SemanticFPN",
    "VisionTransformer",
    "fields_of",
    "get_model",
    "head_fields",
    "with_fields",
    "with_head",
]
