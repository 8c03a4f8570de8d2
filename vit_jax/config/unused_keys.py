"""Refuses config keys that would have no effect, so that no setting is silently ignored.

Every such key ends in `report_unused`. `RULES` lists the keys that other keys switch off, and each
task lists the keys that it reads in `Task.config_keys`. A key whose effect depends on the weights
is reported by the code that finds that out.
"""

import logging
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from vit_jax.config.schema import as_dict, flatten
from vit_jax.config.settings import BUILT_IN_OPTIMIZERS, Settings
from vit_jax.errors import UserError
from vit_jax.io.storage import is_bucket

_LOG = logging.getLogger(__name__)

_DEFAULTS = flatten(as_dict(Settings()))


class Rule(NamedTuple):
    """Says when some keys have no effect. A key that ends in a dot stands for a whole section."""

    keys: str
    reason: str
    applies: Callable[[Settings], object]


def _names_local_data(run: Settings) -> bool:
    name = run.dataset or ""
    is_path = is_bucket(name) or Path(name).expanduser().exists()
    return is_path and not (run.fewshot.datasets or run.tasks)


def _crops_no_random_area(run: Settings) -> bool:
    kind = run.pp.augment or ("resize_crop" if run.pp.resize else "inception")
    return kind not in ("inception", "resized_crop") or run.method == "linear"


def _counts_only_steps(run: Settings) -> bool:
    warms_up_by_epoch = run.warmup_steps is None and run.warmup_epochs
    decays_by_epoch = run.decay_type in ("cosine_by_epoch", "steps")
    return bool(run.total_steps) and not (warms_up_by_epoch or decays_by_epoch)


def _has_no_warmup(run: Settings) -> bool:
    return (run.warmup_epochs if run.warmup_steps is None else run.warmup_steps) == 0


RULES = (
    # The starting weights.
    Rule("pretrained_dir model_or_filename", "pretrained is set", lambda run: run.pretrained),
    Rule("model_or_filename", "pretrained_dir is not set", lambda run: not run.pretrained_dir),
    Rule(
        "reset_head", "no weights are named", lambda run: not (run.pretrained or run.pretrained_dir)
    ),
    # The data.
    Rule("tfds_data_dir tfds_manual_dir", "the data is named by its path", _names_local_data),
    Rule("shuffle_buffer", "the data is shuffled whole, or by stream_window", lambda _: True),
    Rule("cache_mb", "a stream keeps no decoded images", lambda run: run.stream_window),
    Rule("pp.min_area", "only inception and resized_crop draw an area", _crops_no_random_area),
    Rule(
        "aug.magnitude aug.layers",
        "aug.randaugment is none",
        lambda run: run.aug.randaugment == "none",
    ),
    Rule("pp.unlabelled", "unlabelled is not set", lambda run: not run.unlabelled),
    # The loss.
    Rule(
        "loss label_smoothing",
        "a regression uses the squared error",
        lambda run: run.problem == "regression",
    ),
    Rule(
        "loss", "multi-label data always uses the sigmoid", lambda run: run.problem == "multi_label"
    ),
    Rule(
        "distillation.temperature",
        "the targets are hard",
        lambda run: run.distillation.targets == "hard",
    ),
    # The optimizer and the schedule.
    Rule(
        "adam_b2", "the optimizer is not Adam", lambda run: run.optimizer not in ("adamw", "muon")
    ),
    Rule(
        "optim_dtype",
        "a registered optimizer keeps its own state",
        lambda run: run.optimizer not in BUILT_IN_OPTIMIZERS,
    ),
    Rule("weight_decay_on weight_decay_by", "weight_decay is 0", lambda run: not run.weight_decay),
    Rule("epochs", "total_steps is set", _counts_only_steps),
    Rule("warmup_epochs", "warmup_steps is set", lambda run: run.warmup_steps is not None),
    Rule("start_lr", "there is no warm-up", _has_no_warmup),
    Rule("end_lr", "it is above base_lr", lambda run: (run.end_lr or 0) > run.base_lr),
    # The method.
    Rule("lora.", "method is not lora", lambda run: run.method != "lora"),
    Rule("head_shots", "probe_images is set", lambda run: run.probe_images),
    Rule("merged_at", "merged_share is 0", lambda run: not run.merged_share),
    Rule(
        "layer_decay frozen_share backbone_lr_scale resolution_schedule remat "
        "stream_window model.patch_drop_rate model.drop_path_rate model.frozen_statistics "
        "model.dropout_rate model.transformer.dropout_rate model.attention_dropout_rate "
        "model.transformer.attention_dropout_rate",
        "method=linear runs the backbone only once, as in evaluation",
        lambda run: run.method == "linear",
    ),
    Rule(
        "cache_mb",
        "method=linear keeps all of a classifier's features",
        lambda run: run.method == "linear" and not run.head.name,
    ),
    Rule(
        "cache_mb",
        "a dense model caches only a frozen backbone's maps, with no augmentation but flips",
        lambda run: run.head.name and not (run.method == "linear" and run.pp.has_few_views),
    ),
    # Choosing and reporting.
    Rule("fewshot.", "fewshot.datasets is not set", lambda run: not run.fewshot.datasets),
    Rule(
        "patience restore_best validate_every",
        "keep_best is not set",
        lambda run: not run.keep_best,
    ),
    Rule("best_confidence", "restore_best is not set", lambda run: not run.restore_best),
    Rule(
        "pp.validation",
        "it needs sweep, keep_best or calibrate",
        lambda run: not (run.sweep or run.keep_best or run.calibrate),
    ),
    Rule("ablate_share", "ablate is not set", lambda run: not run.ablate),
    Rule("keep_models", "it needs sweep, seeds or tasks", lambda run: run.is_one_run),
    Rule(
        "download",
        "it needs tasks with dataset=tfds",
        lambda run: not run.tasks or run.dataset != "tfds",
    ),
)


def changed_keys(runs: Sequence[Settings]) -> Iterator[tuple[str, Any]]:
    """Yields each key and value with which one of the runs departs from the defaults."""
    for run in runs:
        for key, value in flatten(as_dict(run)).items():
            if value not in (_DEFAULTS.get(key), ""):
                yield key, value


def matches(key: str, pattern: str) -> bool:
    """Returns whether a key is the given one, or lies in the given section, such as `aug.`."""
    return key.startswith(pattern) if pattern.endswith(".") else key == pattern


def switched_off(runs: Sequence[Settings]) -> dict[str, str]:
    """Returns the keys that `RULES` leave with no effect in every run, each with the reason."""
    rules = [rule for rule in RULES if all(map(rule.applies, runs))]
    return {
        key: rule.reason
        for key, value in changed_keys(runs)
        for rule in rules
        if value or _DEFAULTS.get(key) is True  # A zero only turns something off.
        if any(matches(key, pattern) for pattern in rule.keys.split())
    }


def unused_key_error(key: str, reason: str) -> UserError:
    """Returns the error for a key that the user set, and that nothing would read."""
    return UserError(f"{key} would have no effect, because {reason}; leave it out.")


def report_unused(settings: Settings, key: str, reason: str, level: int = logging.INFO) -> None:
    """Refuses a key that has no effect. If the user didn't choose its value, it is only logged."""
    if key not in settings.inherited_keys:
        raise unused_key_error(key, reason)
    _LOG.log(level, "%s does not apply to this run, because %s.", key, reason)
