"""The ViT paper's pretraining on ImageNet-1k (arXiv 2010.11929, Table 3): `vit_i1k.py:MODEL`.

Published: for ViT-B/16, 74.79% by the authors' account outside the paper, and the paper's
77.91% after fine-tuning at 384 px. Not rerun here.

Departures: the paper names neither its loss nor its label smoothing. This takes the sigmoid loss
and the head's bias from the authors' later code, big_vision, and does not smooth.
"""

from ml_collections import ConfigDict

from vit_jax.recipes.pretraining import google_config, set_vit_fields


def get_config(model: str = "ViT-B_16") -> ConfigDict:
    """Returns the recipe for a named ViT or hybrid."""
    config = google_config(model)
    set_vit_fields(config, pre_logits=True, head_bias_init=-6.9, dropout_rate=0.1)
    config.dataset = "imagenet2012"
    config.optim_dtype = "float32"
    config.base_lr = 3e-3
    config.weight_decay = 0.3
    return config
