"""What `vit-jax` and `python -m vit_jax.main` run."""

import os
import sys

from vit_jax import cli, console
from vit_jax.ops import heap


def main() -> None:
    """Runs the command line, and exits with its status."""
    console.hide_echoes_of_failed_saves()
    sys.exit(cli.run(sys.argv[1:]))


def launch() -> None:
    """`main`, after starting Python again in this process with the allocator tuned."""
    arguments = sys.argv[1:]
    # Under a notebook's %run, the process has another command line, and is not ours to replace.
    is_ours = bool(arguments) and sys.orig_argv[-len(arguments) :] == arguments
    if is_ours and sys.platform == "linux" and (tuned := heap.tuned_environment()):
        os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], os.environ | tuned)
    main()


if __name__ == "__main__":
    launch()
