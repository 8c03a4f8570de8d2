"""The MAE paper's fine-tuning of `--config.pretrained`: `mae_finetune.py:SIZE`, for B, L or H."""

from ml_collections import ConfigDict

from vit_jax.config.schema import default_config
from vit_jax.errors import UserError

# The epochs, and stochastic depth.
_SIZES = {"B": (100.0, 0.1), "L": (50.0, 0.1), "H": (50.0, 0.2)}


def get_config(size: str = "B") -> ConfigDict:
    """Returns the recipe."""
    if size not in _SIZES:
        raise UserError(f"mae_finetune.py takes {' or '.join(_SIZES)}, not {size!r}.")
    config = default_config()
    config.epochs, config.model.drop_path_rate = _SIZES[size]
    config.pp.update(augment="resized_crop", min_area=0.08)
    config.aug.update(randaugment="timm", magnitude=9.0, mixup=0.8, cutmix=1.0)
    config.update(batch=1024, warmup_epochs=5.0, label_smoothing=0.1, layer_decay=0.75)
    config.update(optimizer="adamw", base_lr=1e-3 * 1024 / 256, weight_decay=0.05)
    config.update(grad_norm_clip=0.0, progress_every=50, eval_every=1000)
    return config
