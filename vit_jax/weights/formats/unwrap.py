"""Finding the model in what a training run saved: under which key, and behind which prefix.

A `part` is what follows `#` in a source. `raw` asks for the weights that the optimizer updated,
and anything else names a key or a prefix of the file, such as `student` or `model.backbone`.
"""

import logging
import re
from collections.abc import Collection, Mapping
from typing import Any

from vit_jax.errors import UserError, abridged

_LOG = logging.getLogger(__name__)

RAW = "raw"

# Copies of one model, in order of preference. timm's order is the first two of each.
_AVERAGED = (
    *("state_dict_ema", "model_ema", "ema_state_dict", "model_ema_state_dict", "ema_model"),
    *("model_state_dict_ema", "ema_model_state_dict", "ema", "teacher"),
)
_TRAINED = (
    *("state_dict", "model", "model_state_dict", "model_state", "module", "net", "network"),
    *("weights", "params", "online_model", "student"),
)
_AVERAGE_WORD = re.compile(r"(?i:(?<![a-z])(ema|swa|averaged)(?![a-z]))|(?<![A-Z])EMA(?![A-Z]{2})")
_CLASSIFIER = re.compile(r"(.*\.)?(heads?|fc|classifier)\.weight")
# What else a run keeps arrays for: its optimizer, its loss, its counters and DINO's projections.
_TRAINING_ONLY = re.compile(
    r"(.*_)?(optim\w*|opt|scheduler\w*|scaler|criterion|loss\w*|rng\w*|callbacks|loops|metrics?)"
    r"|n_averaged|initted|steps?|(dino|ibot)_head"
)
# What DistributedDataParallel, torch.compile, FSDP and checkpointing put into names.
_TRANSPARENT = re.compile(
    r"^(module\.|_orig_mod\.)+|(?<=\.)_orig_mod\.|_(fsdp|checkpoint)_wrapped_module\."
)
# Names at the top of a model that some reader knows.
_LANDMARKS = {
    *("cls_token", "class_token", "pos_embed", "patch_embed", "patch_embed1", "layer1"),
    *("embeddings", "vit", "deit", "dinov2", "dinov2_with_registers", "pvt", "pvt_v2"),
    *("vision_model", "class_labels_classifier", "neck", "bbox_head", "decode_head"),
}
_TOP = "the top level"
_DEEPEST = 4  # A pickle's dictionaries may hold themselves.


def unwrap(saved: Mapping[Any, Any], leaf: type, part: str | None = None) -> dict[str, Any]:
    """The model's arrays, which are of type `leaf`, under the model's own names."""
    search = _Search(part)
    state = search.in_dictionaries(saved, leaf)
    arrays = search.behind_prefixes(
        {_TRANSPARENT.sub("", x): y for x, y in state.items() if _is_named(x, y, leaf)}
    )
    if search.wanted:
        raise UserError(
            f"it has no part called {search.wanted[0]}; its parts are {abridged(search.seen, 12)}."
        )
    for note in search.notes:
        _LOG.info("%s", note)
    return arrays


class _Search:
    """Each step down takes the next name that the user gave, or else the usual one."""

    def __init__(self, part: str | None) -> None:
        self.has_part, self.is_raw = bool(part), part == RAW
        self.wanted = part.split(".") if part and not self.is_raw else []
        self.seen: list[str] = []
        self.notes: list[str] = []

    def in_dictionaries(self, state: Mapping[Any, Any], leaf: type) -> Mapping[Any, Any]:
        for _ in range(_DEEPEST):
            keys = [x for x, y in state.items() if isinstance(x, str) and _holds(y, leaf)]
            if not self.has_part and (unread := _unread_averages(state, leaf)):
                raise UserError(
                    f"its {unread[0]} seems to hold averaged (EMA) weights, in a form that can't "
                    "be read; save the averaged model's state_dict(), or end the source with "
                    f"#{RAW} for the weights that the optimizer updated."
                )
            others = [x for x in keys if not _TRAINING_ONLY.fullmatch(x)]
            key = self._named(keys) or self._usual(
                {x: _names(state[x], leaf) for x in others}, _swapped(state, leaf)
            )
            if key is None and (not others or _has_layers(state, leaf)):
                break
            if key is None and len(others) > 1:
                raise UserError(_ambiguous(others))
            key = key or others[0]
            if left := [x for x in others if x not in (key, *_TRAINED) and not _is_average(x)]:
                self.notes.append(f"Took the file's {key}, and left out its {abridged(left)}.")
            state = state[key]
        return state

    def behind_prefixes(self, arrays: dict[str, Any]) -> dict[str, Any]:
        """A prefix that nobody named is removed only if a known model lies behind it."""
        certain, notes = arrays, len(self.notes)
        while arrays:
            tops = [*dict.fromkeys(name.partition(".")[0] for name in arrays)]
            dropped = [x for x in tops if _TRAINING_ONLY.fullmatch(x)]
            if "backbone" in tops and _is_projection(arrays):
                dropped.append("head")
            tops = [x for x in tops if x not in dropped]
            key = named = self._named(tops)
            copies = {top: [x for x in arrays if x.startswith(f"{top}.")] for top in tops}
            averages = {x: y for x, y in copies.items() if y and _is_average(x)}
            if key is None and len(tops) > 1 and _LANDMARKS.intersection(tops):
                # The model is at the top, and may hold its own average.
                key = self._usual(averages | {_TOP: []}, {})
                if key in (None, _TOP):
                    kept = [x for x in tops if x not in averages]
                    return {x: y for x, y in arrays.items() if x.partition(".")[0] in kept}
            if key is None and (
                set(tops) <= {*averages, *_TRAINED} or (averages and len(tops) == 2)
            ):
                key = self._usual(copies, {})
            if key is None and len(tops) != 1:
                break
            key = key or tops[0]
            if dropped:
                self.notes.append(f"Left out {abridged(dropped)}, which only training needs.")
            inner = {x.partition(".")[2]: y for x, y in arrays.items() if x.startswith(f"{key}.")}
            arrays = {_TRANSPARENT.sub("", name): array for name, array in inner.items()}
            if named:
                certain, notes = arrays, len(self.notes)
        del self.notes[notes:]
        return certain

    def _named(self, keys: Collection[str]) -> str | None:
        self.seen += [key for key in keys if key not in self.seen]
        return self.wanted.pop(0) if self.wanted and self.wanted[0] in keys else None

    def _usual(self, copies: Mapping[str, list[str]], swapped: Mapping[str, str]) -> str | None:
        """`copies` has the names of the arrays under each key."""
        layered = [x for x, names in copies.items() if any("." in name for name in names)]
        averages = [x for x in _AVERAGED if x in layered] or [*filter(_is_average, layered)]
        rest = [x for x in copies if not _is_average(x)]
        averaged = averages[0] if averages else None
        only = rest[0] if averaged and len(rest) == 1 else None
        trained = next((x for x in _TRAINED if x in copies), only)
        # A teacher may be another model, which was distilled into this one.
        if averaged == "teacher" and trained in ("state_dict", "model"):
            self.notes.append(f"Took the file's {trained}, and left out its teacher.")
            return trained
        taught = averaged == "teacher" and any(map(_CLASSIFIER.fullmatch, copies["teacher"]))
        if not self.is_raw and trained and taught:
            raise UserError(_ambiguous([trained, "teacher"]))
        if not self.is_raw and len(averages) > 1 and averaged not in _AVERAGED:
            raise UserError(_ambiguous(averages))
        averaged, trained = next(iter(swapped.items()), (averaged, trained))
        if averaged and self.is_raw and not trained:
            raise UserError(f"it has only averaged weights, in {averaged}; leave out #{RAW}.")
        if averaged and trained:
            self.notes.append(
                f"Took the raw weights, in {trained}, and not the average in {averaged}."
                if self.is_raw
                else f"Took the averaged (EMA) weights, in {averaged}; end the source with "
                f"#{RAW} for those in {trained}."
            )
        return trained if self.is_raw else averaged or trained


def hint(arrays: Collection[str]) -> str:
    """For arrays that no reader knows: how to ask for a known model that is only a part of them."""
    splits = (name.split(".") for name in arrays)
    roots = {".".join(x[:n]) for x in splits for n in (1, 2) if n < len(x) and x[n] in _LANDMARKS}
    return f" For one part alone, end the source with #{min(roots)}." if roots else ""


def _swapped(state: Mapping[Any, Any], leaf: type) -> dict[str, str]:
    """Lightning and mmengine put the average in `state_dict`, and the raw weights elsewhere."""
    average = state.get("ema_state_dict")
    is_mmengine = "meta" in state and isinstance(average, dict) and "steps" in average
    raw = "ema_state_dict" if is_mmengine else "current_model_state"
    return {"state_dict": raw} if "state_dict" in state and _holds(state.get(raw), leaf) else {}


def _is_average(key: str) -> bool:
    return key in _AVERAGED or bool(_AVERAGE_WORD.search(key) and not _TRAINING_ONLY.fullmatch(key))


def _unread_averages(state: Mapping[Any, Any], leaf: type) -> list[str]:
    """Returns the averages that are a list of arrays or in a callback, unless one can be read."""
    averages = {x: y for x, y in state.items() if isinstance(x, str) and _is_average(x)}
    if _swapped(state, leaf) or any("." in "".join(_names(x, leaf)) for x in averages.values()):
        return []
    found = [x for x, y in averages.items() if _holds_list(y, leaf)]
    callbacks = state["callbacks"] if isinstance(state.get("callbacks"), dict) else {}
    kept = [x for x, y in callbacks.items() if _is_average(str(x))]
    kept = [x for x in kept if _holds(callbacks[x], leaf) or _holds_list(callbacks[x], leaf)]
    return found + [f"callback {x}" for x in kept]


def _holds_list(value: Any, leaf: type) -> bool:
    """Returns whether it is a list of arrays, or a dictionary with one, as torch-ema saves."""
    candidates = value.values() if isinstance(value, dict) else [value]
    return any(type(x) in (list, tuple) and leaf in map(type, x) for x in candidates)


def _names(state: Any, leaf: type, depth: int = _DEEPEST) -> list[str]:
    """Of its arrays, at any level."""
    if not isinstance(state, dict) or not depth:
        return []
    inner = [name for x in state.values() for name in _names(x, leaf, depth - 1)]
    return [name for name, x in state.items() if _is_named(name, x, leaf)] + inner


def _is_projection(arrays: Collection[str]) -> bool:
    return any(name.startswith(("head.mlp.", "head.last_layer.")) for name in arrays)


def _is_named(name: Any, value: Any, leaf: type) -> bool:
    return isinstance(name, str) and isinstance(value, leaf)


def _has_layers(state: Mapping[Any, Any], leaf: type) -> bool:
    return any(_is_named(name, value, leaf) and "." in name for name, value in state.items())


def _holds(value: Any, leaf: type, depth: int = _DEEPEST) -> bool:
    if not isinstance(value, dict) or not depth:
        return False
    named = [x for name, x in value.items() if isinstance(name, str)]
    return any(isinstance(x, leaf) or _holds(x, leaf, depth - 1) for x in named)


def _ambiguous(keys: list[str]) -> str:
    return (
        f"it holds several state dicts ({abridged(keys)}); end the source with the one that you "
        f"mean, as in #{keys[0]}."
    )
