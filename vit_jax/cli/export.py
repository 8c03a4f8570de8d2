"""vit-jax export --model=SOURCE --format=npz|timm|transformers|onnx --out=PATH [--image_size=SIZE]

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
from vit_jax.cli.arguments import parse, shared_flags, text_options
from vit_jax.errors import UserError
from vit_jax.io.storage import Location, locate

_LOG = logging.getLogger(__name__)


def run(arguments: Sequence[str]) -> None:
    """Exports the model, whole or not at all."""
    values = shared_flags("model", "merge_tokens", "overwrite", "split", "classes", "prompt")
    for name, default, meaning in (
        ("format", None, "npz, timm, transformers or onnx."),
        ("out", None, "a file, or a folder for timm or transformers."),
        ("image_size", None, "SIDE or HEIGHTxWIDTH: for a dense model, the short side or canvas."),
        ("filter", None, "bilinear or bicubic, if timm or transformers lacks the model's own."),
        ("int8", None, "the data set to calibrate and score an int8 model on."),
        ("calibration_split", "train", "the split that --int8 calibrates on."),
    ):
        flags.DEFINE_string(name, default, meaning, flag_values=values)
    meaning = "how much --int8 may lower the main score."
    flags.DEFINE_float("max_score_drop", 0.01, meaning, lower_bound=0, flag_values=values)
    parse(values, arguments, __doc__, required=["model", "format", "out"])

    import jax

    if not values.int8:  # Starting an accelerator would take memory from any job that runs on it.
        jax.config.update("jax_platforms", "cpu")

    from vit_jax.export import check_destination

    format, out = values.format.lower(), locate(values.out)
    check_destination(format, out, values.model, overwrite=values.overwrite)
    if values.int8 is not None and (format != "onnx" or not values.int8):
        raise UserError("--int8 takes the name of a data set, and needs --format=onnx.")
    if values.int8 and values.filter:
        raise UserError("--filter has no effect with --int8; leave it out.")
    for name in ("split", "calibration_split", "max_score_drop"):
        if values[name].present and not values.int8:
            raise UserError(f"--{name} has no effect; it needs --int8.")
    size = None if values.image_size is None else _parse_size(values.image_size)
    model = vit_jax.load(
        values.model, image_size=size, merge_tokens=values.merge_tokens, **text_options(values)
    )
    if isinstance(size, tuple):  # Loading puts a dense model's short side first.
        model.preprocessing = dataclasses.replace(model.preprocessing, size=size)
    # SIGTERM is turned into an exception, so that the unfinished file is removed.
    previous_handler = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        if values.int8:
            _export_int8(values, model, out)
        else:
            model.export(out, format, overwrite=values.overwrite, filter=values.filter)
    finally:
        signal.signal(signal.SIGTERM, previous_handler)
    _LOG.info("Wrote %s.", out)


def _export_int8(values: flags.FlagValues, model: "vit_jax.Model", out: Location) -> None:
    from vit_jax.training.evaluation import format_metrics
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
        print(f"{precision}: {format_metrics(metrics)}")


def _parse_size(text: str) -> int | tuple[int, int]:
    if not (sides := re.fullmatch(r"\s*([1-9]\d{0,4})(?:[x,]([1-9]\d{0,4}))?\s*", text.lower())):
        raise UserError(f"--image_size is a positive SIDE or HEIGHTxWIDTH, not {text!r}.")
    return (int(sides[1]), int(sides[2])) if sides[2] else int(sides[1])
