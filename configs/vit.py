"""The ViT paper's fine-tuning, with upstream's arguments: `vit.py:b16,cifar10`.

It starts from `MODEL_NAME.npz` in `--config.pretrained_dir`. From gs://vit_models/imagenet21k,
upstream reports 99.02% for b16,cifar10 and 84.53% for b16,imagenet2012. Neither was rerun here.
"""

import re

from ml_collections import ConfigDict

from vit_jax.config.upstream import PRESETS
from vit_jax.errors import UserError
from vit_jax.models.variants import BUILT_IN, VARIANTS, VIT_NAMES
from vit_jax.recipes.upstream import upstream_config

# Upstream's short names: R50+ViT-B_16 is r50_b16, and ViT-S_16-gap-norep is s16_gap_norep.
_MODELS = {
    re.sub(r"[+-]", "_", re.sub(r"ViT-|_", "", name)).lower(): name for name in VIT_NAMES
} | {name: name for name in VARIANTS if name not in BUILT_IN}


def get_config(model_and_dataset: str = "") -> ConfigDict:
    """Returns the recipe for `MODEL,DATASET`."""
    model, _, dataset = model_and_dataset.partition(",")
    if model not in _MODELS or dataset not in PRESETS:
        raise UserError(
            f"vit.py:{model_and_dataset} should be vit.py:MODEL,DATASET, with MODEL one of "
            f"{', '.join(_MODELS)} and DATASET one of {', '.join(PRESETS)}."
        )
    config = upstream_config()
    config.model.model_name = _MODELS[model]
    config.dataset = dataset
    config.total_steps, config.pp.train, config.pp.test = PRESETS[dataset]
    if (model, dataset) == ("b16", "cifar10"):
        config.base_lr = 0.01
    return config
