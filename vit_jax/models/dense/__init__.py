"""Dense prediction. To add a head, add a file with its module, and a row of `HEADS`."""

from vit_jax.models.dense.base import DenseModel, Detector, Targets
from vit_jax.models.dense.semantic_fpn import SemanticFPN

HEADS: dict[str, type[DenseModel]] = {
    "semantic_fpn": SemanticFPN,
}

__all__ = ["HEADS", "DenseModel", "Detector", "SemanticFPN", "Targets"]
