"""What the readers of transformers' models all ask of a config.json."""

from collections.abc import Mapping
from typing import Any

from vit_jax.errors import UserError

_GELUS = {
    **dict.fromkeys(("gelu", "gelu_python"), "exact"),
    **dict.fromkeys(("gelu_new", "gelu_pytorch_tanh", "gelu_fast", "gelu_accurate"), "tanh"),
    "quick_gelu": "quick",
}
_PROBLEMS = {
    "single_label_classification": "single_label",
    "multi_label_classification": "multi_label",
    "regression": "regression",
}


def gelu_of(activation: str) -> str:
    """Our name for a `hidden_act`."""
    if activation not in _GELUS:
        raise UserError(f"its activation, {activation!r}, is not a form of GELU.")
    return _GELUS[activation]


def problem_of(config: Mapping[str, Any]) -> str:
    """Our name for its `problem_type`."""
    name = str(config.get("problem_type") or "single_label_classification")
    if name not in _PROBLEMS:
        raise UserError(f"its problem_type, {name!r}, is not {' or '.join(_PROBLEMS)}.")
    return _PROBLEMS[name]


def require_values(config: Mapping[str, Any], fixed: Mapping[str, Any]) -> None:
    """Each of these keys must be unset, or have the one value that our model reproduces."""
    if odd := {x: config[x] for x, y in fixed.items() if config.get(x) not in (None, y)}:
        raise UserError(f"its config.json asks for {odd}, which these models can't reproduce.")
