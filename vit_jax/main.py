"""What `vit-jax` and `python -m vit_jax.main` run."""

import sys

from vit_jax import cli
from vit_jax.ops import heap


def main() -> None:
    """Runs the command line, and exits with its status."""
    heap.keep_freed_memory()
    sys.exit(cli.run(sys.argv[1:]))


if __name__ == "__main__":
    main()
