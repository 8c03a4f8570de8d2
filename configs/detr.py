"""DETR on COCO, or on any set in its format: `detr.py:BACKBONE`.

Published: PVT's paper gives a box AP of 34.7 for `pvt_small` and 32.3 for `resnet50`, after these
50 epochs. Not rerun here. docs/dense.md lists the departures from the authors' code.
"""

from ml_collections import ConfigDict

from vit_jax.recipes.dense import detector_config


def get_config(backbone: str = "pvt_small") -> ConfigDict:
    """Returns the recipe for a named variant."""
    config = detector_config("detr", backbone)
    config.pp.min_scale = 0.8
    config.update(epochs=50.0, decay_epochs="33", grad_norm_clip=0.1)
    config.update(base_lr=1e-4, backbone_lr_scale=0.1, warmup_steps=0)
    return config
