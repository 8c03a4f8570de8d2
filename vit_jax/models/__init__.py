"""The linen modules, and the table of named variants."""

from vit_jax.models.pvt import PyramidVisionTransformer
from vit_jax.models.variants import VARIANTS, Classifier, fields_of, get_model, with_fields
from vit_jax.models.vit import VisionTransformer

__all__ = [
    "VARIANTS",
    "Classifier",
    "PyramidVisionTransformer",
    "VisionTransformer",
    "fields_of",
    "get_model",
    "with_fields",
]
