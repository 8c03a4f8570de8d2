"""vit-jax prepare --dataset=DATA --out=DIR [--resize=SIDE]

Copies class folders, a table or a TFDS data set into ArrayRecord shards, which
--config.dataset=DIR and TFDS can read. If it is interrupted, the same command resumes it.
"""

from collections.abc import Sequence

from absl import flags

from vit_jax.cli.arguments import parse, shared_flags
from vit_jax.io.storage import locate


def run(arguments: Sequence[str]) -> None:
    """Writes the shards."""
    values = shared_flags("tfds_data_dir", "skip_unreadable", "overwrite")
    flags.DEFINE_string("dataset", None, "images with one class each.", flag_values=values)
    flags.DEFINE_string("out", None, "a new or empty folder.", flag_values=values)
    flags.DEFINE_integer("resize", None, "shrink short sides to this.", 1, flag_values=values)
    flags.DEFINE_integer("shard_images", 2048, "images in a shard.", 1, flag_values=values)
    parse(values, arguments, __doc__, required=["dataset", "out"])

    from vit_jax.data.layouts.tfds.prepare import prepare

    prepare(
        values.dataset,
        locate(values.out),
        short_side=values.resize,
        shard_images=values.shard_images,
        skip_unreadable=values.skip_unreadable,
        tfds_data_dir=values.tfds_data_dir,
        overwrite=values.overwrite,
    )
