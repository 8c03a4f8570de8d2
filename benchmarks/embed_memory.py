"""The peak memory of `vit-jax embed` with a tiny model, on some images and on ten times as many.

python -m benchmarks.embed_memory --images=FOLDER_OF_JPEGS
"""

import statistics
import tempfile
from pathlib import Path

from absl import app, flags

from benchmarks.commands import cost
from benchmarks.images import repeated_jpegs

_IMAGES = flags.DEFINE_string("images", None, "A folder with some JPEG files.", required=True)
_COUNT = flags.DEFINE_integer("count", 1024, "Images in the smaller run.", lower_bound=1)
_ROUNDS = flags.DEFINE_integer("rounds", 3, "Runs of each size.", lower_bound=1)
_MAKE = (
    "import sys, vit_jax; vit_jax.create('ViT-B_32', 0, num_layers=1, mlp_dim=64, image_size=64)"
    ".export(sys.argv[1], 'npz')"
)


def main(_: list[str]) -> None:
    """Prints each size's median peak and range, beside the size of its output."""
    with tempfile.TemporaryDirectory() as scratch:
        model, out = Path(scratch, "model.npz"), Path(scratch, "out.npz")
        cost(["-c", _MAKE, str(model)], {})  # A child's peak starts at this process's own.
        for count in (_COUNT.value, 10 * _COUNT.value):
            data = repeated_jpegs(Path(_IMAGES.value), count, Path(scratch, str(count))) / "train"
            command = ["-m", "vit_jax.main", "embed", f"--model={model}", f"--out={out}", str(data)]
            peaks = [cost(command, {}).megabytes for _ in range(_ROUNDS.value)]
            print(
                f"{count} images: {statistics.median(peaks):.0f} MB ({min(peaks):.0f} to "
                f"{max(peaks):.0f}), for an output of {out.stat().st_size / 1e6:.1f} MB"
            )


if __name__ == "__main__":
    app.run(main)
