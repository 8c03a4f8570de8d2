"""The ViT paper's pretraining on ImageNet-21k (arXiv 2010.11929, Table 3): `vit_i21k.py:MODEL`.

Published: the paper's 83.97% for ViT-B/16 on ImageNet-1k, after fine-tuning at 384 px. Not rerun
here.

Departures: an image has one label here, and may have several in the source. The paper does not say
whether it clips; this does. TFDS has no ImageNet-21k, so `--config.dataset` must be set.
"""

from ml_collections import ConfigDict

from vit_jax.recipes.pretraining import google_config, set_vit_fields


def get_config(model: str = "ViT-B_16") -> ConfigDict:
    """Returns the recipe for a named ViT or hybrid."""
    config = google_config(model)
    set_vit_fields(config, pre_logits=True, head_bias_init=-10.0, dropout_rate=0.1)
    config.epochs = 90.0
    config.optim_dtype = "float32"
    config.decay_type = "linear"
    config.weight_decay = 0.03
    return config
