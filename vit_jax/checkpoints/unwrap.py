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
        self.is_raw = part == RAW
        self.wanted = part.split(".") if part and not self.is_raw else []
        self.seen: list[str] = []
        self.notes: list[str] = []

    def in_dictionaries(self, state: Mapping[Any, Any], leaf: type) -> Mapping[Any, Any]:
        for _ in range(_DEEPEST):
            keys = [x for x, y in state.items() if isinstance(x, str) and _holds(y, leaf)]
            unread = [x for x in _AVERAGED if x not in keys and isinstance(state.get(x), dict)]
            if unread and not self.is_raw:
                _LOG.warning("The file's %s is no state dict, and is passed over.", unread[0])
            others = [x for x in keys if not _TRAINING_ONLY.fullmatch(x)]
            key = self._named(keys) or self._usual(keys, _swapped(state, leaf))
            if key is None and (not others or _has_layers(state, leaf)):
                break
            if key is None and len(others) > 1:
                raise UserError(_ambiguous(others))
            key = key or others[0]
            if left := [x for x in others if x not in (key, *_AVERAGED, *_TRAINED)]:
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
            if key is None and len(tops) > 1 and _LANDMARKS.intersection(tops):
                return {x: y for x, y in arrays.items() if x.partition(".")[0] in tops}
            if key is None and set(tops) <= {*_AVERAGED, *_TRAINED}:
                key = self._usual(tops, {})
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

    def _usual(self, keys: Collection[str], swapped: Mapping[str, str]) -> str | None:
        averaged = next((x for x in _AVERAGED if x in keys), None)
        trained = next((x for x in _TRAINED if x in keys), None)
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
    raw = "ema_state_dict" if "meta" in state else "current_model_state"
    return {"state_dict": raw} if "state_dict" in state and _holds(state.get(raw), leaf) else {}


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
