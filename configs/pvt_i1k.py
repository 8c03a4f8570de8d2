"""PVT and PVTv2 on ImageNet-1k (arXiv 2102.12122 and 2106.13797): `pvt_i1k.py:MODEL`.

Published: the authors' 79.8% for `pvt_small`, 78.7% for `pvt_v2_b1` and 82.0% for `pvt_v2_b2`. Not
rerun here.

Departures: mixup or CutMix is drawn once for the whole batch, rather than once on each device.
Repeated augmentation goes through every image in three epochs, rather than a new random third in
each. Mixed precision is bfloat16. Each variant has its own stochastic depth, as in the source.
"""

from ml_collections import ConfigDict

from vit_jax.config.schema import default_config

_CLIPPED = ("pvt_medium", "pvt_large", "pvt_v2_b3", "pvt_v2_b4", "pvt_v2_b5")


def get_config(model: str = "pvt_small") -> ConfigDict:
    """Returns the recipe for a named PVT."""
    config = default_config()
    config.model.model_name = model
    config.dataset = "imagenet2012"
    config.pp.update(crop=224, augment="resized_crop", min_area=0.08)
    config.aug.update(randaugment="timm", magnitude=9.0, erase=0.25, mixup=0.8, cutmix=1.0)
    config.aug.repeats = 3
    config.label_smoothing = 0.1
    config.update(batch=1024, epochs=300.0, warmup_epochs=5.0, decay_type="cosine_by_epoch")
    config.update(start_lr=1e-6, base_lr=1e-3, end_lr=1e-5)
    config.update(optimizer="adamw", optim_dtype="float32", grad_norm_clip=float(model in _CLIPPED))
    config.update(weight_decay=0.05, weight_decay_on="kernels_and_positions")
    config.update(progress_every=50, eval_every=2500)
    return config
