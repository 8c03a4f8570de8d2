"""Reads `--config.KEY=VALUE` flags for which ml_collections has no config to define them."""

import re
from collections.abc import Callable, Sequence
from typing import Any

from vit_jax.config.schema import kind_of, parse_field_value


def split_off_keys(
    arguments: Sequence[str], is_wanted: Callable[[str], bool] = lambda _: True
) -> tuple[list[str], dict[str, Any]]:
    """Returns the other arguments, and the values of the config keys that `is_wanted` accepts."""
    rest, values, queue = [], dict[str, Any](), list(arguments)
    while queue:
        argument = queue.pop(0)
        flag = re.fullmatch(r"--(no)?config\.([^=]*)(?:=(.*))?", argument, re.DOTALL)
        if not (flag and is_wanted(flag[2])):
            rest.append(argument)
            continue
        negated, key, text = flag.groups()
        kind = kind_of(key)
        takes_next = not negated and kind is not bool and queue and not queue[0].startswith("--")
        if text is None and takes_next:
            text = queue.pop(0)
        if text is None:
            values[key] = not negated
        else:
            value = text if kind is str else parse_field_value(text)
            values[key] = bool(value) if kind is bool and value in (0, 1) else value
    return rest, values
