"""Fine-tunes an AugReg checkpoint (arXiv 2106.10270), with upstream's arguments.

`augreg.py:R_Ti_16` takes that model's best ImageNet-21k run. `augreg.py:FILENAME` takes that file.
"""

from ml_collections import ConfigDict

from vit_jax.errors import UserError
from vit_jax.recipes.upstream import upstream_config
from vit_jax.weights.catalogue import AUGREG_FOLDER

_MODELS = {
    **{size: f"ViT-{size}" for size in ("Ti_16", "S_32", "S_16", "B_32", "B_16", "B_8", "L_16")},
    "R_Ti_16": "R+ViT-Ti_16",
    "R26_S_32": "R26+ViT-S_32",
    "R26_B_32": "R26+ViT-B_32",
    "R50_L_32": "R50+ViT-L_32",
}


def get_config(model_or_filename: str = "") -> ConfigDict:
    """Returns the recipe. `--config.dataset` must be set."""
    model = model_or_filename.partition("-")[0]
    if model not in _MODELS:
        raise UserError(
            f"augreg.py:{model_or_filename} should name a model, or a file that starts with one: "
            f"{', '.join(_MODELS)}."
        )
    config = upstream_config()
    config.pretrained_dir = AUGREG_FOLDER
    config.model_or_filename = model_or_filename
    config.model.model_name = _MODELS[model]
    config.model.transformer.dropout_rate = 0.0
    config.total_steps = 500
    config.warmup_steps = 100
    return config
