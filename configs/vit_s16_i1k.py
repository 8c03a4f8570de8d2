"""ViT-S/16 on ImageNet-1k in 90 epochs (Beyer et al., arXiv 2205.01580), after big_vision.

Published: the paper's 76.5%, and 80.0% with `--config.epochs=300`. Not rerun here.

Departures: those that docs/pretraining.md lists for all of big_vision's recipes.
"""

from ml_collections import ConfigDict

from vit_jax.recipes.pretraining import big_vision_config, set_vit_fields


def get_config(model: str = "ViT-S_16") -> ConfigDict:
    """Returns the recipe."""
    config = big_vision_config(model, "light2")
    set_vit_fields(config, pre_logits=True, classifier="gap", position_embedding="sincos2d")
    config.dataset = "imagenet2012"
    config.pp.train = "train[:99%]"
    config.batch = 1024
    config.epochs = 90.0
    config.loss = "softmax"
    return config
