"""Semantic FPN on ADE20K, or on any folder in its layout: `semantic_fpn.py:BACKBONE`.

Published: PVT's paper gives 39.8 mIoU for `pvt_small` and 36.7 for `resnet50`; its released
`pvt_small`, with this schedule, 41.9; and PVTv2's paper 37.2 for `pvt_v2_b0`. Not rerun here.

Departures: the schedule is that of the authors' code, where the papers state half the rate and half
the batch. Their ResNet baseline uses SGD.
"""

from ml_collections import ConfigDict

from vit_jax.recipes.dense import dense_config


def get_config(backbone: str = "pvt_small") -> ConfigDict:
    """Returns the recipe for a named variant."""
    config = dense_config("semantic_fpn", backbone)
    config.pp.update(crop=512, min_scale=0.5, max_scale=2.0, jitter=True)
    config.update(batch=32, total_steps=40_000, base_lr=2e-4, warmup_steps=0)
    config.update(decay_type="polynomial", eval_every=4000)
    return config
