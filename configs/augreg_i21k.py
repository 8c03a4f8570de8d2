"""AugReg on ImageNet-21k (arXiv 2106.10270), after big_vision: `augreg_i21k.py:MODEL[,LEVEL]`.

Published: upstream's 85.49% for `ViT-B_16,medium1` on ImageNet-1k, after fine-tuning at 384 px.
That model reads a class token; add `--config.model.classifier=token` for it. Not rerun here.

Departures: an image has one label here, and may have several in the source; and those that
docs/pretraining.md lists for all of big_vision's recipes. `--config.dataset` must be set.
"""

from ml_collections import ConfigDict

from vit_jax.recipes.pretraining import augreg_config, set_vit_fields

_LEVELS = {
    **dict.fromkeys(("ViT-Ti_16", "ViT-S_32"), "none"),
    "ViT-S_16": "light1",
    **dict.fromkeys(("ViT-B_32", "ViT-B_16", "ViT-B_8"), "light2"),
}


def get_config(model_and_level: str = "ViT-B_16") -> ConfigDict:
    """Returns the recipe. Without a level, the model gets big_vision's choice."""
    config = augreg_config(model_and_level, _LEVELS)
    set_vit_fields(config, classifier="gap", head_bias_init=-10.0)
    return config
