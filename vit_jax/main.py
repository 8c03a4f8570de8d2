"""The entry point of `vit-jax` and of `python -m vit_jax.main`."""

import sys

from vit_jax import cli
from vit_jax.io import console


def launch() -> None:
    """Runs the command line, and exits with its status."""
    console.hide_echoes_of_failed_saves()
    sys.exit(cli.run(sys.argv[1:]))


if __name__ == "__main__":
    launch()
