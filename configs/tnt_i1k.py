"""TNT on ImageNet-1k (arXiv 2103.00112): `tnt_i1k.py:MODEL`.

Published: the authors' 81.5% for `tnt_s` and 82.9% for `tnt_b`. Not rerun here.

Departures: these are the settings of `pvt_i1k`, with no decay of the position tables, as in timm's
TNT. They have not been checked against the TNT authors' training code.
"""

from ml_collections import ConfigDict

from vit_jax.recipes.files import read_recipe


def get_config(model: str = "tnt_s") -> ConfigDict:
    """Returns the recipe for a named TNT."""
    config = read_recipe(f"pvt_i1k:{model}")
    config.weight_decay_on = "kernels"
    return config
