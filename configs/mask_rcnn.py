"""Mask R-CNN on COCO, or on any set in its format that has masks: `mask_rcnn.py:BACKBONE`.

Published: PVT's papers give a box and a mask AP of 40.4 and 37.8 for `pvt_small`, 38.0 and 34.4 for
`resnet50`, and 45.3 and 41.2 for `pvt_v2_b2`. Not rerun here. The rate is that of the authors'
code, twice what the papers state. docs/dense.md lists the departures from that code.
"""

from ml_collections import ConfigDict

from vit_jax.recipes.dense import coco_config


def get_config(backbone: str = "pvt_small") -> ConfigDict:
    """Returns the recipe for a named variant."""
    return coco_config("mask_rcnn", backbone, base_lr=2e-4)
