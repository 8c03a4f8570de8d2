"""Fine-tunes `--config.pretrained=SOURCE` on `--config.dataset=DATA`.

`finetune.py:lora` and `finetune.py:linear` train less of the model, at their own learning rates.
`finetune.py:fast` gives up some accuracy for time: it is LoRA above the lowest blocks, from a head
that starts as a ridge probe, in a model whose upper half merges tokens.
docs/training.md shows how the defaults were chosen.
"""

from ml_collections import ConfigDict

from vit_jax.config.schema import default_config
from vit_jax.errors import UserError

# The peak learning rate, the head's multiple of it, and the epochs.
_METHODS = {"full": (1e-4, 10.0, 5.0), "lora": (3e-3, 1.0, 5.0), "linear": (3e-3, 1.0, 50.0)}
_METHODS["fast"] = (2e-3, 0.8, 5.0)


def get_config(method: str = "full") -> ConfigDict:
    """Returns the recipe."""
    if method not in _METHODS:
        raise UserError(f"finetune.py takes {' or '.join(_METHODS)}, not {method!r}.")
    config = default_config()
    config.method = "lora" if method == "fast" else method
    config.base_lr, config.head_lr_scale, config.epochs = _METHODS[method]
    if method == "full":
        config.backbone_lr_scale = None  # What suits the weights.
    if method == "fast":
        config.lora.rank = 16
        config.lora.targets = "query,value,out,mlp"
        config.frozen_share = 0.25
        config.merged_share = 0.75
        config.merged_at = "0.5,0.85"
        config.head_shots = 10
    # A flip or a crop can change a label, such as a direction, a position or a count.
    config.pp.flip = False
    config.pp.min_area = 1.0
    config.batch = 64
    config.optimizer = "adamw"
    config.weight_decay = 0.05
    config.calibrate = True
    config.eval_every = 500
    config.checkpoint_every = 500
    return config
