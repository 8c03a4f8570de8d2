"""Names whose modules still exist, and no longer need them."""

import dataclasses

from vit_jax.config.settings import Settings
from vit_jax.tasks.classification import Classification
from vit_jax.tasks.single_label import SingleLabel

HeadOnly, Reviewed = Classification, SingleLabel

_INPUT_KEYS = (
    *("base_lr", "head_lr_scale", "layer_decay", "weight_decay", "weight_decay_by"),
    *("total_steps", "epochs", "warmup_steps", "warmup_epochs", "decay_type", "start_lr", "end_lr"),
    *("backbone_lr_scale", "decay_epochs", "seed", "pp", "dataset", "pretrained", "eval_every"),
)


def shaping(settings: Settings) -> Settings:
    """The settings without those that `Programs` does not depend on."""
    return dataclasses.replace(settings, **{key: getattr(Settings, key) for key in _INPUT_KEYS})
