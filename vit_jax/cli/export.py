"""vit-jax export --model=SOURCE --format=npz|timm|onnx --out=PATH [--image_size=SIZE] [--overwrite]

Writes a model for other programs, unless the format can't hold it or would change its outputs.
With --int8=DATA, an ONNX classifier is quantised on some training images of DATA, and its scores
on the evaluation split are printed beside those in float32.
"""

import dataclasses
import logging
import re
import signal
from collections.abc import Sequence

from absl import flags

import vit_jax
from vit_jax.cli.arguments import (
    define_merging_flag,
    define_overwrite_flag,
    define_source_flag,
    parse,
)
from vit_jax.errors import UserError
from vit_jax.io.storage import Location, locate

_LOG = logging.getLogger(__name__)


def run(arguments: Sequence[str]) -> None:
    """Writes the whole export, or nothing."""
    values = flags.FlagValues()
    define_source_flag(values)
    define_merging_flag(values)
    flags.DEFINE_string("format", None, "npz, timm or onnx.", flag_values=values)
    flags.DEFINE_string("out", None, "a file, or a folder for timm.", flag_values=values)
    define_overwrite_flag(values)
    flags.DEFINE_string(
        "image_size",
        None,
        "SIDE or HEIGHTxWIDTH, in place of the weights' own. For a dense model, SIDE is the short "
        "one, and HEIGHTxWIDTH is the canvas.",
        flag_values=values,
    )
    flags.DEFINE_string("int8", None, "the data to calibrate and score on.", flag_values=values)
    flags.DEFINE_string("split", None, "the split that --int8 scores.", flag_values=values)
    flags.DEFINE_string(
        "calibration_split", "train", "the one that it calibrates on.", flag_values=values
    )
    flags.DEFINE_float(
        "max_score_drop", 0.01, "how much --int8 may lower the main score.", 0, flag_values=values
    )
    parse(values, arguments, __doc__, required=["model", "format", "out"])

    from vit_jax.export import check_destination

    format, out = values.format.lower(), locate(values.out)
    check_destination(format, out, values.model, overwrite=values.overwrite)
    if values.int8 is not None and (format != "onnx" or not values.int8):
        raise UserError("--int8 takes the name of some data, and needs --format=onnx.")
    for name in ("split", "calibration_split", "max_score_drop"):
        if values[name].present and not values.int8:
            raise UserError(f"Nothing would read --{name}; it needs --int8.")
    size = None if values.image_size is None else _size(values.image_size)
    model = vit_jax.load(values.model, image_size=size, merge_tokens=values.merge_tokens)
    if isinstance(size, tuple):  # Loading puts a dense model's short side first.
        model.preprocessing = dataclasses.replace(model.preprocessing, size=size)
    # As an exception, SIGTERM lets the unfinished file be removed.
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        if values.int8:
            _export_int8(values, model, out)
        else:
            model.export(out, format, overwrite=values.overwrite)
    finally:
        signal.signal(signal.SIGTERM, before)
    _LOG.info("Wrote %s.", out)


def _export_int8(values: flags.FlagValues, model: "vit_jax.Model", out: Location) -> None:
    from vit_jax.training.evaluation import describe
    from vit_jax.training.quantising import export_int8

    scores = export_int8(
        values.model,
        model.to_weights(),
        values.int8,
        out,
        split=values.split,
        calibration=values.calibration_split,
        max_score_drop=values.max_score_drop,
        overwrite=values.overwrite,
    )
    for precision, metrics in scores.items():
        print(f"{precision}: {describe(metrics)}")


def _size(text: str) -> int | tuple[int, int]:
    if not (sides := re.fullmatch(r"\s*([1-9]\d{0,4})(?:[x,]([1-9]\d{0,4}))?\s*", text.lower())):
        raise UserError(f"--image_size is a positive SIDE or HEIGHTxWIDTH, not {text!r}.")
    return (int(sides[1]), int(sides[2])) if sides[2] else int(sides[1])
