"""Times the training loader beside torchvision's. Needs the `reference` extra.

python -m benchmarks.loader --jpegs=FOLDER
"""

import contextlib
import os
import statistics
import tempfile
from pathlib import Path

from absl import app, flags

from benchmarks.images import repeated_jpegs
from benchmarks.sides import Ratio, Side, alternate, cpu_name

_JPEGS = flags.DEFINE_string("jpegs", None, "A folder with JPEG files under it.", required=True)
_ROUNDS = flags.DEFINE_integer("rounds", 5, "Timed epochs for each side.", lower_bound=1)


def main(_: list[str]) -> None:
    """Prints a row for each resize filter."""
    images = 1024 * (os.cpu_count() or 1)
    peers = ("pillow", "tensors")
    print(f"{cpu_name()}; epochs of {images} images\n")
    print("| Filter | vit_jax, images/s | DataLoader on Pillow | On tensors |")
    print("|---|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch:
        folder = repeated_jpegs(Path(_JPEGS.value), images, Path(scratch))
        for name in ("bilinear_aliased", "bicubic"):
            with contextlib.ExitStack() as stack:
                sides = {side: stack.enter_context(Side()) for side in peers}
                for peer in peers:
                    sides[peer].prepare("epochs.torchvision_epoch", folder, name, peer)
                sides["ours"] = stack.enter_context(Side())
                sides["ours"].prepare("epochs.our_epoch", folder, name)
                seconds = alternate(sides, _ROUNDS.value)
            speeds = {side: images / statistics.median(turns) for side, turns in seconds.items()}
            cells = [f"{speeds[x]:.0f}: {Ratio.of(seconds['ours'], seconds[x])}" for x in peers]
            print(f"| {name} | {speeds['ours']:.0f} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    app.run(main)
