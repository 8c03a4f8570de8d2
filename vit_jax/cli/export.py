"""vit-jax export --model=SOURCE --format=npz|timm|onnx --out=PATH [--image_size=SIDE] [--overwrite]

Writes a classifier for other programs. Whatever the format can't hold is an error or a warning.
"""

import logging
import signal
from collections.abc import Sequence
from pathlib import Path

from absl import flags

import vit_jax
from vit_jax.cli.arguments import define_source_flag, parse

_LOG = logging.getLogger(__name__)


def run(arguments: Sequence[str]) -> None:
    """Writes the whole export, or nothing."""
    values = flags.FlagValues()
    define_source_flag(values)
    flags.DEFINE_string("format", None, "npz, timm or onnx.", flag_values=values)
    flags.DEFINE_string("out", None, "a file, or a folder for timm.", flag_values=values)
    flags.DEFINE_bool("overwrite", False, "replace what is at --out.", flag_values=values)
    flags.DEFINE_integer("image_size", None, "in place of the weights' own.", 1, flag_values=values)
    parse(values, arguments, __doc__, required=["model", "format", "out"])

    from vit_jax.export import check_destination

    format, out = values.format.lower(), Path(values.out).expanduser()
    check_destination(format, out, overwrite=values.overwrite)
    model = vit_jax.load(values.model, image_size=values.image_size)
    # As an exception, SIGTERM lets the unfinished file be removed.
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        model.export(out, format, overwrite=values.overwrite)
    finally:
        signal.signal(signal.SIGTERM, before)
    _LOG.info("Wrote %s.", out)
