"""What the pretraining recipes of one source have in common."""

import functools
import logging
from collections.abc import Mapping
from typing import Any

from ml_collections import ConfigDict

from vit_jax.config.schema import default_config
from vit_jax.config.settings import MODEL_ALIASES
from vit_jax.errors import UserError
from vit_jax.models import fields_of, get_model

_LOG = logging.getLogger(__name__)

# AugReg's levels, as RandAugment's magnitude and mixup's alpha.
AUGREG_LEVELS = {
    "none": (None, 0.0),
    "light1": (0.0, 0.0),
    "light2": (10.0, 0.2),
    "medium1": (15.0, 0.2),
    "medium2": (15.0, 0.5),
    "strong1": (20.0, 0.5),
    "strong2": (20.0, 0.8),
}


def set_vit_fields(config: ConfigDict, *, pre_logits: bool = False, **fields: Any) -> None:
    """Sets those of a ViT's fields that the config's model has, so that a recipe takes any model.

    `pre_logits` adds that layer, as wide as its input.
    """
    module = get_model(config.model.model_name)
    # Another's module may mean something else by the same names.
    known = fields_of(module) if hasattr(module, "head_inputs") else {}
    if pre_logits:
        fields["representation_size"] = getattr(module, "head_inputs", None)
    for name, value in fields.items():
        *sections, key = MODEL_ALIASES.get(name, name).split(".")
        if name in known:
            functools.reduce(getattr, sections, config.model)[key] = value
        else:
            _LOG.info("The recipe's %s is left out, since it is a field of ViT's.", name)


def google_config(model: str) -> ConfigDict:
    """Returns the ViT paper's config: Adam, 300 epochs at batch size 4096, and a sigmoid loss."""
    config = default_config()
    config.model.model_name = model
    config.pp.crop = 224
    config.batch = 4096
    config.epochs = 300.0
    config.loss = "sigmoid"
    config.optimizer = "adamw"
    config.base_lr = 1e-3
    config.warmup_steps = 10_000
    config.progress_every = 50
    config.eval_every = 2500
    return config


def big_vision_config(model: str, level: str) -> ConfigDict:
    """Returns big_vision's config at an AugReg level.

    Its weight decay follows the schedule, and doesn't grow with the peak learning rate.
    """
    if level not in AUGREG_LEVELS:
        raise UserError(f"The AugReg level must be {', '.join(AUGREG_LEVELS)}, not {level!r}.")
    config = google_config(model)
    set_vit_fields(config, dropout_rate=0.0)
    config.pp.crop_fraction = 0.875
    config.weight_decay = 1e-4
    config.weight_decay_by = "schedule"
    magnitude, config.aug.mixup = AUGREG_LEVELS[level]
    if magnitude is not None:
        config.aug.randaugment = "big_vision"
        config.aug.magnitude = magnitude
    return config


def augreg_config(model_and_level: str, levels: Mapping[str, str]) -> ConfigDict:
    """Returns AugReg's config for `MODEL[,LEVEL]`. The level defaults to `levels`, or medium2."""
    model, _, level = model_and_level.partition(",")
    return big_vision_config(model, level or levels.get(model, "medium2"))


def small_data_config(model: str) -> ConfigDict:
    """Returns a config for 10 epochs at batch size 128 and 32 px, with small random shifts."""
    config = default_config()
    config.model.model_name = model
    config.pp.crop = 32
    config.pp.augment = "shift"
    config.pp.flip = False  # Mirroring changes labels such as a digit or a direction.
    config.pp.squash_eval = True
    config.batch = 128
    config.epochs = 10.0
    config.progress_every = 50
    config.eval_every = 500
    config.checkpoint_every = 500
    return config
