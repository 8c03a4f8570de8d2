"""RetinaNet on COCO, or on any set in its format: `retinanet.py:BACKBONE`.

Published: PVT's papers give a box AP of 40.4 for `pvt_small`, 36.3 for `resnet50` and 44.6 for
`pvt_v2_b2`. Not rerun here. docs/dense.md lists the departures from the authors' code.
"""

from ml_collections import ConfigDict

from vit_jax.recipes.dense import coco_config


def get_config(backbone: str = "pvt_small") -> ConfigDict:
    """Returns the recipe for a named variant."""
    return coco_config("retinanet", backbone, base_lr=1e-4)
