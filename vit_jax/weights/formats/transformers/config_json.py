"""Reads the keys of config.json that all of transformers' models share."""

from vit_jax.errors import UserError
from vit_jax.weights.reader import Config

_GELUS = {
    **dict.fromkeys(("gelu", "gelu_python"), "exact"),
    **dict.fromkeys(("gelu_new", "gelu_pytorch_tanh", "gelu_fast", "gelu_accurate"), "tanh"),
    "quick_gelu": "quick",
}
PROBLEMS = {
    "single_label_classification": "single_label",
    "multi_label_classification": "multi_label",
    "regression": "regression",
}


def read_gelu(activation: str) -> str:
    """Returns our name for the form of GELU in a config's `hidden_act`."""
    if activation not in _GELUS:
        raise UserError(f"its activation, {activation!r}, is not a form of GELU.")
    return _GELUS[activation]


def read_problem(config: Config) -> str:
    """Returns our name for a config's `problem_type`."""
    name = str(config.get("problem_type") or "single_label_classification")
    if name not in PROBLEMS:
        raise UserError(f"its problem_type, {name!r}, is not {' or '.join(PROBLEMS)}.")
    return PROBLEMS[name]


def require_values(config: Config, fixed: Config) -> None:
    """Raises unless each key of `fixed` is unset in the config, or has the same value there."""
    if odd := {x: config[x] for x, y in fixed.items() if config.get(x) not in (None, y)}:
        raise UserError(f"its config.json asks for {odd}, which these models can't reproduce.")
