"""`small_data` with a `--config.teacher`: `distil.py:MODEL`, or `MODEL,hard` for DeiT's token."""

from ml_collections import ConfigDict

from vit_jax.errors import UserError
from vit_jax.recipes.files import read_recipe, shipped
from vit_jax.recipes.pretraining import set_vit_fields


def get_config(model_and_targets: str = "ViT-Mini_conv") -> ConfigDict:
    """Returns the recipe. A model that is no ViT takes hard targets with no token."""
    model, _, targets = model_and_targets.partition(",")
    if targets not in ("", "soft", "hard"):
        raise UserError(f"distil.py's targets are soft or hard, not {targets!r}.")
    config = read_recipe(f"{shipped()['small_data']}:{model}")
    config.task = "distil"
    config.label_smoothing = 0.0
    # A student goes on gaining long after a model that has only the labels would have overfitted.
    config.epochs = 60.0
    config.aug.erase = 0.5
    if targets == "hard":
        config.distillation.targets = "hard"
        set_vit_fields(config, classifier="token", distillation_token=True)
    return config
