"""The keys that other keys leave with no effect, beyond those that `schema` always refuses."""

import contextlib
import contextvars
import logging
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path

from vit_jax.config.schema import as_dict, flatten
from vit_jax.config.settings import BUILT_IN_OPTIMIZERS, Settings
from vit_jax.errors import UserError
from vit_jax.io.storage import is_bucket

_LOG = logging.getLogger(__name__)

_DEFAULTS = flatten(as_dict(Settings()))
_EXCUSED = contextvars.ContextVar[Collection[str]]("excused", default=())
_NOISE = ("dropout_rate", "attention_dropout_rate")
_BY_EPOCH = ("cosine_by_epoch", "steps")


def _is_local(run: Settings) -> bool:
    name = run.dataset or ""
    is_path = is_bucket(name) or Path(name).expanduser().exists()
    return is_path and not (run.fewshot.datasets or run.tasks)


def _draws_an_area(run: Settings) -> bool:
    kind = run.pp.augment or ("resize_crop" if run.pp.resize else "inception")
    return kind in ("inception", "resized_crop") and run.method != "linear"


def _has_warmup_epochs(run: Settings) -> bool:
    return run.warmup_steps is None and bool(run.warmup_epochs)


# Some keys, when they have no effect, and why.
_IDLE: tuple[tuple[tuple[str, ...], Callable[[Settings], object], str], ...] = (
    (
        ("aug.magnitude", "aug.layers"),
        lambda x: x.aug.randaugment == "none",
        "aug.randaugment is none",
    ),
    (
        ("pp.min_area",),
        lambda x: not _draws_an_area(x),
        "only pp.augment=inception and resized_crop draw an area",
    ),
    (("pp.resize_on_host",), lambda x: x.head.name, "a dense model's images always are"),
    (
        ("label_smoothing", "loss"),
        lambda x: x.problem == "regression",
        "a regression has the squared error",
    ),
    (("loss",), lambda x: x.problem == "multi_label", "many labels always have the sigmoid"),
    (("calibrate",), lambda x: x.head.name, "it is for classifiers"),
    (("adam_b2",), lambda x: x.optimizer not in ("adamw", "muon"), "the optimizer is not Adam"),
    (("shuffle_buffer",), lambda _: True, "every source is shuffled whole, or by stream_window"),
    (("cache_mb",), lambda x: x.stream_window, "a stream keeps no decoded images"),
    (("tfds_data_dir", "tfds_manual_dir"), _is_local, "the data is named by its own path"),
    (("download",), lambda x: x.dataset != "tfds", "the tasks are read from a folder"),
    (
        ("epochs",),
        lambda x: x.total_steps and not (_has_warmup_epochs(x) or x.decay_type in _BY_EPOCH),
        "total_steps is set, and wins",
    ),
    (("warmup_epochs",), lambda x: x.warmup_steps is not None, "warmup_steps is set, and wins"),
    (
        ("start_lr",),
        lambda x: (x.warmup_epochs if x.warmup_steps is None else x.warmup_steps) == 0,
        "there is no warm-up",
    ),
    (("end_lr",), lambda x: (x.end_lr or 0) > x.base_lr, "the rate never ends above base_lr"),
    (("weight_decay_on", "weight_decay_by"), lambda x: not x.weight_decay, "weight_decay is 0"),
    (
        ("optim_dtype",),
        lambda x: x.optimizer not in BUILT_IN_OPTIMIZERS,
        "a registered optimizer keeps its own state",
    ),
    (
        ("pretrained_dir", "model_or_filename"),
        lambda x: x.pretrained,
        "pretrained is set, and wins",
    ),
    (("merged_at",), lambda x: not x.merged_share, "merged_share is 0"),
    (("reset_head",), lambda x: not (x.pretrained or x.pretrained_dir), "no weights are named"),
    (("model_or_filename",), lambda x: not x.pretrained_dir, "it names a file in pretrained_dir"),
    (
        (
            *("remat", "cache_mb", "model.drop_path_rate", "model.frozen_statistics"),
            *("backbone_lr_scale", "stream_window"),
            *(f"model.{place}{rate}" for rate in _NOISE for place in ("", "transformer.")),
        ),
        lambda x: x.method == "linear",
        "method=linear runs the model once, as in evaluation",
    ),
)


def idle_keys(keys: Collection[str], runs: Sequence[Settings]) -> dict[str, str]:
    """Those of some keys that ask for something, and that none of the runs would heed, with why."""
    values = [flatten(as_dict(run)) for run in runs]
    asking = {key for key in keys for x in values if x.get(key) and x[key] != _DEFAULTS.get(key)}
    return {
        key: reason
        for group, is_idle, reason in _IDLE
        for key in group
        if key in asking and all(map(is_idle, runs))
    }


def unused_key_error(key: str, reason: str) -> UserError:
    """Returns the error for a key that the user set, and that nothing would read."""
    return UserError(f"{key} would have no effect, because {reason}; leave it out.")


def report_unused(key: str, reason: str) -> None:
    """Refuses a key that turns out to have no effect, unless `excusing` names it."""
    if not is_excused(key):
        raise unused_key_error(key, reason)
    _LOG.info("%s does not apply to this run, because %s.", key, reason)


def is_excused(key: str) -> bool:
    """Whether a key may go unused, because `excusing` names it."""
    return key in _EXCUSED.get()


@contextlib.contextmanager
def excusing(keys: Collection[str]) -> Iterator[None]:
    """Names the keys that are not the user's choice, such as those that a shipped recipe sets."""
    token = _EXCUSED.set(keys)
    try:
        yield
    finally:
        _EXCUSED.reset(token)
