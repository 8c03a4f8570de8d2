"""T2T-ViT on ImageNet-1k (arXiv 2101.11986): `t2t_i1k.py:MODEL`.

Published: the authors' 71.7% for `t2t_vit_7`, 81.5% for `t2t_vit_14` and 81.7% for
`t2t_vit_t_14`. Not rerun here.

Departures: the cosine spans all 310 epochs, where the authors' ends after 300 and then rests.
Depth 24 takes the rate and the decay of depth 19. The rest are those of `pvt_i1k`.
"""

from ml_collections import ConfigDict

from vit_jax.recipes.files import read_recipe

# The peak rate and the weight decay, by the depth that ends a model's name.
_RATES = {"14": (5e-4, 0.05), "19": (5e-4, 0.065), "24": (5e-4, 0.065)}


def get_config(model: str = "t2t_vit_14") -> ConfigDict:
    """Returns the recipe for a named T2T-ViT."""
    config = read_recipe(f"pvt_i1k:{model}")
    config.aug.repeats = 1
    config.base_lr, config.weight_decay = _RATES.get(model.rpartition("_")[2], (1e-3, 0.03))
    config.update(batch=512, epochs=310.0, warmup_epochs=10.0, grad_norm_clip=0.0)
    config.update(weight_decay_on="kernels", ema_decay=0.99996)
    return config
