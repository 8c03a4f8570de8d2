"""vit-jax models [PATTERN]

Lists the published weights that load by name, and the families on the Hugging Face hub that load.
PATTERN is part of a name, and may have a * in it. With one, timm's names are searched too.
"""

import fnmatch
from collections.abc import Sequence

from absl import flags

from vit_jax.cli.arguments import parse
from vit_jax.errors import UserError
from vit_jax.io.console import columns
from vit_jax.weights.catalogue import CATALOGUE, HUB_FAMILIES


def run(arguments: Sequence[str]) -> None:
    """Prints a table for each kind of source that has a match."""
    pattern = "*".join(parse(flags.FlagValues(), arguments, __doc__, positional=True))

    def matches(text: str) -> bool:
        return fnmatch.fnmatchcase(_loosely(text), f"*{_loosely(pattern)}*")

    named = [
        (name, entry.trained_on, str(entry.image_size), entry.address)
        for name, entry in CATALOGUE.items()
        if matches(name)
    ]
    families = [
        (family, use, f"hf://{example}")
        for family, (use, example) in HUB_FAMILIES.items()
        if any(map(matches, (family, use, example)))
    ]
    tables: dict[tuple[str, ...], Sequence[tuple[str, ...]]] = {
        ("Name", "Trained on", "Size", "Address"): named,
        ("Family on the hub", "For", "One to copy into --model"): families,
        ("Name in timm",): [(name,) for name in _timm_names() if matches(name)] if pattern else [],
    }
    if not any(tables.values()):
        raise UserError(f"No published model matches {pattern!r}; `vit-jax models` lists them all.")
    print("\n\n".join(columns([heading, *rows]) for heading, rows in tables.items() if rows))


def _loosely(text: str) -> str:
    """Returns a name in which case, hyphens and underscores make no difference."""
    return text.lower().replace("-", "").replace("_", "")


def _timm_names() -> list[str]:
    from vit_jax.weights.formats.timm.architectures import default_tags

    return [f"{name}.{tag}" for name, tag in default_tags().items()]
