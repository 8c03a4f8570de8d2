"""AugReg on ImageNet-1k (arXiv 2106.10270), after big_vision: `augreg_i1k.py:MODEL[,LEVEL]`.

Published: each run of the paper's sweep has its score in gs://vit_models/augreg/index.csv. Not
rerun here.

Departures: those that docs/pretraining.md lists for all of big_vision's recipes.
"""

from ml_collections import ConfigDict

from vit_jax.recipes.pretraining import augreg_config, set_vit_fields

_LEVELS = {"ViT-Ti_16": "light1", "ViT-S_32": "medium1"}


def get_config(model_and_level: str = "ViT-B_16") -> ConfigDict:
    """Returns the recipe. Without a level, the model gets big_vision's choice."""
    config = augreg_config(model_and_level, _LEVELS)
    set_vit_fields(config, pre_logits=True, head_bias_init=-6.9)
    config.dataset = "imagenet2012"
    config.pp.train = "train[:99%]"
    return config
