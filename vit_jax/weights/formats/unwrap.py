"""Finds the model in a training checkpoint, among nested dictionaries and behind name prefixes.

By default it takes the averaged (EMA) weights, if there are any. A `part`, which follows `#` in a
source, chooses otherwise: `raw` asks for the weights that the optimizer updated, and anything else
names keys or prefixes in the file, such as `student` or `model.backbone`.
"""

import logging
import re
from collections.abc import Collection, Mapping
from typing import Any

from vit_jax.errors import UserError, abridged

_LOG = logging.getLogger(__name__)

State = Mapping[Any, Any]

# The usual keys of a model's averaged and trained weights, each in order of preference.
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
_DINO_HEAD = ("head.mlp.", "head.last_layer.")
# What DistributedDataParallel, torch.compile, FSDP and gradient checkpointing put into names.
_WRAPPERS = re.compile(
    r"^(module\.|_orig_mod\.)+|(?<=\.)_orig_mod\.|_(fsdp|checkpoint)_wrapped_module\."
)
# Each model that some reader knows has one of these at the start of an array's name.
_MODEL_ROOTS = {
    *("cls_token", "class_token", "pos_embed", "patch_embed", "patch_embed1", "layer1"),
    *("embeddings", "vit", "deit", "dinov2", "dinov2_with_registers", "pvt", "pvt_v2"),
    *("vision_model", "class_labels_classifier", "neck", "bbox_head", "decode_head"),
}
_TOP = "the top level"
_MAX_DEPTH = 4  # A pickle's dictionaries may hold themselves.


def unwrap(saved: State, array_type: type, part: str | None = None) -> dict[str, Any]:
    """Returns the model's arrays, which are of `array_type`, under the model's own names."""
    search = _Search(array_type, part)
    arrays = search.strip_prefixes(search.enter_dictionaries(saved))
    if search.wanted:
        raise UserError(
            f"it has no part called {search.wanted[0]}; its parts are {abridged(search.seen, 12)}."
        )
    for note in search.notes:
        _LOG.info("%s", note)
    return arrays


def suggest_part(names: Collection[str]) -> str:
    """Returns a sentence on how to load a known model that is only a part of the arrays, or ""."""
    paths = [name.split(".") for name in names]
    parts = [".".join(x[:n]) for x in paths for n in (1, 2) if n < len(x) and x[n] in _MODEL_ROOTS]
    return f" For one part alone, end the source with #{min(parts)}." if parts else ""


class _Search:
    """Steps down towards the model, by the user's next key or else by the usual one."""

    def __init__(self, array_type: type, part: str | None) -> None:
        self.array_type, self.has_part, self.wants_raw = array_type, bool(part), part == "raw"
        self.wanted = part.split(".") if part and not self.wants_raw else []  # Not yet found.
        self.seen: list[str] = []  # The keys that the user could have named.
        self.notes: list[str] = []  # The choices made, for the log.

    def enter_dictionaries(self, state: State) -> dict[str, Any]:
        """Returns the arrays of the nested dictionary that holds the model."""
        for _ in range(_MAX_DEPTH):
            if not self.has_part:
                self._refuse_unreadable_average(state)
            inner = {key: self._names_in(x) for key, x in state.items() if isinstance(key, str)}
            inner = {key: names for key, names in inner.items() if names}
            models = {key: inner[key] for key in inner if not _TRAINING_ONLY.fullmatch(key)}
            key = self._named_key(inner) or self._usual_key(models, self._moved_raw_key(state))
            if key is None:
                if not models or any("." in name for name in self._arrays_in(state)):
                    break
                if len(models) > 1:
                    raise _ambiguous([*models])
                (key,) = models
            if left := [x for x in models if x not in (key, *_TRAINED) and not _is_average(x)]:
                self.notes.append(f"Took the file's {key}, and left out its {abridged(left)}.")
            state = state[key]
        return {_WRAPPERS.sub("", name): array for name, array in self._arrays_in(state).items()}

    def strip_prefixes(self, arrays: dict[str, Any]) -> dict[str, Any]:
        """Removes the prefixes that the user named, and any others in front of a known model."""
        fallback, fallback_notes = arrays, [*self.notes]
        while arrays:
            prefixes = [*dict.fromkeys(name.partition(".")[0] for name in arrays)]
            dropped = [x for x in prefixes if _TRAINING_ONLY.fullmatch(x)]
            if "backbone" in prefixes and any(name.startswith(_DINO_HEAD) for name in arrays):
                dropped.append("head")
            prefixes = [x for x in prefixes if x not in dropped]
            models = {x: [name for name in arrays if name.startswith(f"{x}.")] for x in prefixes}
            averages = {x: names for x, names in models.items() if names and _is_average(x)}

            key = named = self._named_key(prefixes)
            if key is None and len(prefixes) > 1 and _MODEL_ROOTS.intersection(prefixes):
                # The model is at the top, and may hold its own average.
                key = self._usual_key(averages | {_TOP: []})
                if key in (None, _TOP):
                    kept = set(prefixes) - averages.keys()
                    return {x: array for x, array in arrays.items() if x.partition(".")[0] in kept}
            are_copies = set(prefixes) <= {*averages, *_TRAINED} or (averages and len(models) == 2)
            if key is None and are_copies:
                key = self._usual_key(models)
            if key is None and len(prefixes) != 1:
                break
            if dropped:
                self.notes.append(f"Left out {abridged(dropped)}, which only training needs.")
            names = models[key or prefixes[0]]
            arrays = {_WRAPPERS.sub("", name.partition(".")[2]): arrays[name] for name in names}
            if named:
                fallback, fallback_notes = arrays, [*self.notes]
        self.notes = fallback_notes
        return fallback

    def _named_key(self, keys: Collection[str]) -> str | None:
        """Returns the next key of the user's `part`, if it is among these."""
        self.seen += [key for key in keys if key not in self.seen]
        return self.wanted.pop(0) if self.wanted and self.wanted[0] in keys else None

    def _usual_key(self, models: Mapping[str, list[str]], raw_key: str | None = None) -> str | None:
        """Chooses between averaged and trained weights. `models` has each key's array names."""
        layered = [key for key, names in models.items() if any("." in name for name in names)]
        averages = [key for key in _AVERAGED if key in layered] or [*filter(_is_average, layered)]
        others = [key for key in models if not _is_average(key)]
        averaged = averages[0] if averages else None
        only_other = others[0] if averaged and len(others) == 1 else None
        trained = next((key for key in _TRAINED if key in models), only_other)
        if averaged == "teacher" and trained:  # It may be another model, distilled into this one.
            if trained in ("state_dict", "model"):
                self.notes.append(f"Took the file's {trained}, and left out its teacher.")
                return trained
            if not self.wants_raw and any(map(_CLASSIFIER.fullmatch, models["teacher"])):
                raise _ambiguous([trained, "teacher"])
        if not self.wants_raw and len(averages) > 1 and averaged not in _AVERAGED:
            raise _ambiguous(averages)
        if raw_key:
            averaged, trained = "state_dict", raw_key
        if averaged and self.wants_raw and not trained:
            raise UserError(f"it has only averaged weights, in {averaged}; leave out #raw.")
        if averaged and trained:
            self.notes.append(
                f"Took the raw weights, in {trained}, and not the average in {averaged}."
                if self.wants_raw
                else f"Took the averaged (EMA) weights, in {averaged}; end the source with #raw "
                f"for those in {trained}."
            )
        return trained if self.wants_raw else averaged or trained

    def _moved_raw_key(self, state: State) -> str | None:
        """Returns where Lightning or mmengine put the raw weights, if `state_dict` is averaged."""
        average = state.get("ema_state_dict")
        is_mmengine = "meta" in state and isinstance(average, dict) and "steps" in average
        key = "ema_state_dict" if is_mmengine else "current_model_state"
        return key if "state_dict" in state and self._names_in(state.get(key)) else None

    def _refuse_unreadable_average(self, state: State) -> None:
        """Raises if the only averaged weights are a list of arrays, or are inside a callback."""
        averages = {key: x for key, x in state.items() if isinstance(key, str) and _is_average(key)}
        if self._moved_raw_key(state) or any("." in name for name in self._names_in(averages)):
            return
        found = [key for key, value in averages.items() if self._holds_list(value)]
        callbacks = state["callbacks"] if isinstance(state.get("callbacks"), dict) else {}
        for key, value in callbacks.items():
            if _is_average(str(key)) and (self._names_in(value) or self._holds_list(value)):
                found.append(f"callback {key}")
        if found:
            raise UserError(
                f"its {found[0]} seems to hold averaged (EMA) weights, in a form that can't be "
                "read; save the averaged model's state_dict(), or end the source with #raw for "
                "the weights that the optimizer updated."
            )

    def _holds_list(self, value: Any) -> bool:
        """Returns whether a value is a list of arrays, or holds one as torch-ema's state does."""
        candidates = value.values() if isinstance(value, dict) else [value]
        return any(type(x) in (list, tuple) and self.array_type in map(type, x) for x in candidates)

    def _arrays_in(self, state: State) -> dict[str, Any]:
        named = {name: value for name, value in state.items() if isinstance(name, str)}
        return {name: value for name, value in named.items() if isinstance(value, self.array_type)}

    def _names_in(self, state: Any, depth: int = _MAX_DEPTH) -> list[str]:
        """Returns the names of the arrays in a dictionary, at any level."""
        if not isinstance(state, dict) or not depth:
            return []
        inner = [self._names_in(x, depth - 1) for key, x in state.items() if isinstance(key, str)]
        return [*self._arrays_in(state), *(name for names in inner for name in names)]


def _is_average(key: str) -> bool:
    return key in _AVERAGED or bool(_AVERAGE_WORD.search(key) and not _TRAINING_ONLY.fullmatch(key))


def _ambiguous(keys: list[str]) -> UserError:
    return UserError(
        f"it holds several state dicts ({abridged(keys)}); end the source with the one that you "
        f"mean, as in #{keys[0]}."
    )
