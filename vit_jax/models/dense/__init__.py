"""Dense prediction. To add a head, add a file with its module, and a row of `HEADS`."""

from vit_jax.models.dense.base import DenseModel, Detector, Targets
from vit_jax.models.dense.detr import DETR
from vit_jax.models.dense.light_detector import LightDetector
from vit_jax.models.dense.light_masks import LightMasks
from vit_jax.models.dense.light_segmenter import LightSegmenter
from vit_jax.models.dense.mask_rcnn import MaskRCNN
from vit_jax.models.dense.retinanet import RetinaNet
from vit_jax.models.dense.rf_detr import RFDETR
from vit_jax.models.dense.rf_detr_masks import RFDETRMasks
from vit_jax.models.dense.segformer import SegFormer
from vit_jax.models.dense.semantic_fpn import SemanticFPN

HEADS: dict[str, type[DenseModel]] = {
    "semantic_fpn": SemanticFPN,
    "retinanet": RetinaNet,
    "mask_rcnn": MaskRCNN,
    "detr": DETR,
    "light_segmenter": LightSegmenter,
    "light_detector": LightDetector,
    "light_masks": LightMasks,
    "segformer": SegFormer,
    "rf_detr": RFDETR,
    "rf_detr_masks": RFDETRMasks,
}

__all__ = [
    "DETR",
    "HEADS",
    "RFDETR",
    "DenseModel",
    "Detector",
    "LightDetector",
    "LightMasks",
    "LightSegmenter",
    "MaskRCNN",
    "RFDETRMasks",
    "RetinaNet",
    "SegFormer",
    "SemanticFPN",
    "Targets",
]
