"""What `vit-jax` and `python -m vit_jax.main` run."""

import sys

from vit_jax import cli
from vit_jax.io import console


def main() -> None:
    """Runs the command line, and exits with its status."""
    console.hide_echoes_of_failed_saves()
    sys.exit(cli.run(sys.argv[1:]))


def launch() -> None:
    """`main`, under the name that installed scripts call."""
    main()


if __name__ == "__main__":
    main()
