"""VTAB-1k: `vtab.py:full`, `vtab.py:linear`, `vtab.py:lora` or `vtab.py:paper`.

It needs `--config.pretrained=SOURCE`, and `--config.dataset=FOLDER` unless the data is in TFDS.
`paper` is the ViT paper's one setting, for which it reports 72.72 with ViT-L/16 from ImageNet-21k.
That was not rerun here. docs/vtab.md has the protocol.
"""

from ml_collections import ConfigDict

from vit_jax.config.schema import default_config
from vit_jax.errors import UserError

# Each method's sweep, and its rate for when a flag gives a sweep of other keys.
_SWEEPS = {
    "full": ("base_lr=3e-5,1e-4,3e-4", 1e-4),
    "linear": ("base_lr=1e-3,1e-2; weight_decay=0,0.1", 3e-3),
    "lora": ("base_lr=1e-3,3e-3,1e-2", 3e-3),
}


def get_config(method: str = "full") -> ConfigDict:
    """Returns the recipe."""
    config = default_config()
    config.dataset = "tfds"
    config.tasks = "all"
    config.reset_head = True
    config.pp.squash_eval = True
    config.progress_every = 100
    config.eval_every = 0
    config.checkpoint_every = 0 if method == "linear" else 500
    if method == "paper":
        config.pp.crop, config.pp.resize = 384, 448
        config.base_lr = 0.01
        config.total_steps, config.warmup_steps = 2500, 200
        config.accum_steps = 8
        return config
    if method not in _SWEEPS:
        raise UserError(f"vtab.py takes {', '.join(_SWEEPS)} or paper, not {method!r}.")
    config.method = method
    config.sweep, config.base_lr = _SWEEPS[method]
    config.pp.augment = "none"
    config.pp.flip = False
    config.batch = 64
    config.epochs = 100.0
    config.optimizer = "adamw"
    config.weight_decay = 0.05
    config.head_lr_scale = 10.0 if method == "full" else 1.0
    return config
