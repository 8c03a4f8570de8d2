"""What the recipes for segmentation and detection have in common."""

from ml_collections import ConfigDict

from vit_jax.config.schema import default_config
from vit_jax.models.variants import BUILT_IN


def dense_config(head: str, backbone: str) -> ConfigDict:
    """Returns a config for AdamW with a decay of 1e-4, from the backbone's ImageNet weights."""
    config = default_config()
    config.head.name = head
    config.model.model_name = backbone
    if backbone in BUILT_IN:  # A registered one starts from scratch.
        config.pretrained = _published_weights(backbone)
        config.model.drop_path_rate = 0.1 if backbone.startswith("pvt") else None
    config.update(optimizer="adamw", optim_dtype="float32", grad_norm_clip=0.0)
    config.backbone_lr_scale = None  # Weights such as DINOv2's need a lower learning rate.
    config.update(weight_decay=1e-4, weight_decay_on="all", progress_every=50)
    return config


def detector_config(head: str, backbone: str) -> ConfigDict:
    """Returns a config for COCO at 800 px. The larger PVTs have no stochastic depth there."""
    config = dense_config(head, backbone)
    config.dataset = None if head == "mask_rcnn" else "coco/2017"  # TFDS's COCO has no masks.
    config.pp.crop = 800
    config.update(batch=16, eval_every=7330, decay_type="steps")
    if backbone in ("pvt_medium", "pvt_large"):
        config.model.drop_path_rate = 0.0
    return config


def coco_config(head: str, backbone: str, base_lr: float) -> ConfigDict:
    """Returns the 1x schedule: 12 epochs, with the learning rate cut tenfold after 8 and 11."""
    config = detector_config(head, backbone)
    config.update(epochs=12.0, base_lr=base_lr, decay_epochs="8,11")
    config.update(warmup_steps=500, start_lr=base_lr / 1000)
    if backbone in ("pvt_v2_b4", "pvt_v2_b5") or (head, backbone) == ("mask_rcnn", "pvt_large"):
        config.update(batch=8, base_lr=base_lr / 1.4, start_lr=base_lr / 1400)
    return config


def _published_weights(backbone: str) -> str:
    """Returns the catalogue's name for a backbone's weights. Only AugReg has the small ViTs."""
    if backbone.startswith(("pvt", "resne", "tnt", "t2t")):
        return backbone
    if backbone.endswith(("Ti_16", "S_16", "S_32")):
        return f"augreg/{backbone.replace('ViT-', '').replace('+', '_')}"
    return f"imagenet21k/{backbone}"
