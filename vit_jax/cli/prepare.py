"""vit-jax prepare --dataset=DATA --out=DIR [--resize=SIDE]

Copies class folders, a table or a TFDS set into shards of ArrayRecord, for --config.dataset=DIR or
for TFDS. If it is interrupted, the same command goes on from there.
"""

from collections.abc import Sequence

from absl import flags

from vit_jax.cli.arguments import define_overwrite_flag, parse
from vit_jax.io.storage import locate


def run(arguments: Sequence[str]) -> None:
    """Writes the shards."""
    values = flags.FlagValues()
    flags.DEFINE_string("dataset", None, "images with one class each.", flag_values=values)
    flags.DEFINE_string("out", None, "a new or empty folder.", flag_values=values)
    flags.DEFINE_integer("resize", None, "shrink short sides to this.", 1, flag_values=values)
    flags.DEFINE_integer("shard_images", 2048, "images in a shard.", 1, flag_values=values)
    flags.DEFINE_string("tfds_data_dir", None, "where TFDS keeps its sets.", flag_values=values)
    flags.DEFINE_bool(
        "skip_unreadable", False, "leave out images that can't be read.", flag_values=values
    )
    define_overwrite_flag(values)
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
