"""Times a small run, and the same run with ten times the images, the steps, or both.

python -m benchmarks.scaling --jpegs=FOLDER
"""

import tempfile
from pathlib import Path

from absl import app, flags

from benchmarks.commands import cost, training
from benchmarks.images import repeated_jpegs

_JPEGS = flags.DEFINE_string("jpegs", None, "A folder with JPEG files under it.", required=True)
_IMAGES, _STEPS = 10_000, 500
# A tiny model, so that the time and the memory are the loader's and the loop's.
_RUN = ["--config=small_data_plain:testing", "--config.batch=16", "--config.pp.augment=inception"]
_RUN += ["--config.leaks=allow"]  # Both splits repeat the same few files.


def main(_: list[str]) -> None:
    """Prints a row for each run."""
    print("| Images | Steps | cache_mb | Seconds | Peak MB |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        for images in (_IMAGES, 10 * _IMAGES):
            repeated_jpegs(Path(_JPEGS.value), images, scratch / str(images))
        for more_images, more_steps, cache_mb in ((1, 1, 0), (10, 1, 0), (1, 10, 0), (10, 10, 512)):
            images, steps = more_images * _IMAGES, more_steps * _STEPS
            keys = {"dataset": scratch / str(images), "total_steps": steps, "cache_mb": cache_mb}
            arguments = [*_RUN, *(f"--config.{key}={value}" for key, value in keys.items())]
            command = training(arguments, scratch / f"run-{images}-{steps}")
            seconds, megabytes = cost(command, {"JAX_ENABLE_COMPILATION_CACHE": "false"})[:2]
            row = f"| {images:,} | {steps:,} | {cache_mb} | {seconds:.0f} | {megabytes:.0f} |"
            print(row, flush=True)


if __name__ == "__main__":
    app.run(main)
