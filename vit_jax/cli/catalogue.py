"""vit-jax models [PATTERN]

Lists the published weights that load by name. PATTERN is part of a name, and may have a * in it.
"""

import fnmatch
from collections.abc import Sequence

from absl import flags

from vit_jax.cli.arguments import parse
from vit_jax.errors import UserError
from vit_jax.io.console import columns
from vit_jax.weights.catalogue import CATALOGUE


def run(arguments: Sequence[str]) -> None:
    """Prints the catalogue."""
    pattern = "*".join(parse(flags.FlagValues(), arguments, __doc__, positional=True))
    rows = [
        (name, entry.trained_on, str(entry.image_size), entry.address)
        for name, entry in CATALOGUE.items()
        if fnmatch.fnmatchcase(name.lower(), f"*{pattern.lower()}*")
    ]
    if not rows:
        raise UserError(f"No published model matches {pattern!r}; `vit-jax models` lists them all.")
    print(columns([("Name", "Trained on", "Size", "Address"), *rows]))
