"""The families of pretrained weights, and the learning rates that each can bear.

A file doesn't say how it was trained, so a family is recognised by its architecture.
docs/finetune.md has this table, and says which rows have been measured.
"""

from typing import Any, NamedTuple

from vit_jax.models.backbone import backbone_of, has_built_in_class
from vit_jax.models.baselines.resnet import ResNet
from vit_jax.models.vit import VisionTransformer


class Family(NamedTuple):
    """How to fine-tune one family of weights with AdamW.

    Attributes:
      lr: the peak learning rate of the top of the backbone, at a batch size of 32.
      bottom_share: the share of `lr` that the lowest layer gets. It decides `layer_decay`.
      drop_path_rate: the stochastic depth, or None for a model that has no such field.
      lr_limit: the most that a recipe without layer decay may give the backbone, if it is limited.
    """

    name: str
    lr: float
    bottom_share: float
    drop_path_rate: float | None
    lr_limit: float | None = None


DINO = Family("DINOv2 and other ViTs with LayerScale", 5e-5, 0.055, 0.1, lr_limit=1e-5)
IMAGE_TEXT = Family("CLIP and SigLIP", 5e-5, 0.055, 0.1)
TRANSFORMER = Family("supervised transformers", 2e-4, 0.055, 0.1)
RESNET = Family("ResNets", 5e-4, 0.2, None)
UNKNOWN = Family("models of your own", 1e-4, 1.0, None)


def family_of(module: Any) -> Family:
    """Returns the family of a classifier, or of a dense model's backbone."""
    model = backbone_of(module)
    if isinstance(model, VisionTransformer):
        if model.layer_scale is not None:
            return DINO
        if model.pre_norm or model.classifier == "map":
            return IMAGE_TEXT
    if not has_built_in_class(model):
        return UNKNOWN
    return RESNET if isinstance(model, ResNet) else TRANSFORMER
