"""Pretrains a ViT on images with no labels: `mae.py:MODEL` (He et al., arXiv 2111.06377).

It has the paper's settings, but for the variants that are made for small images.
"""

from ml_collections import ConfigDict

from vit_jax.config.schema import default_config
from vit_jax.recipes.pretraining import set_vit_fields

_SMALL = {"ViT-Mini_4": 32, "ViT-Micro_2": 8}  # And their images' side.


def get_config(model: str = "ViT-B_16") -> ConfigDict:
    """With `--config.pretrained`, the weights bring their own architecture."""
    config = default_config()
    config.task = "mae"
    config.model.model_name = model
    set_vit_fields(config, dropout_rate=0.0)
    config.pp.update(crop=224, augment="resized_crop", min_area=0.2, crop_fraction=0.875)
    config.update(batch=4096, epochs=800.0, warmup_epochs=40.0)
    config.update(optimizer="adamw", base_lr=1.5e-4 * 4096 / 256, adam_b2=0.95, weight_decay=0.05)
    config.update(grad_norm_clip=0.0, progress_every=50, eval_every=2500)
    if model in _SMALL:
        config.pp.update(crop=_SMALL[model], min_area=0.6, crop_fraction=None, squash_eval=True)
        config.update(batch=128, epochs=30.0, warmup_epochs=1.0, eval_every=500)
        config.update(optimizer="muon", base_lr=6e-3, decay_type="linear", weight_decay=0.1)
    return config
