"""vit-jax predict --model=SOURCE [--json|--csv] [--out=DIR] [--attention] FILE_OR_FOLDER...

Prints each image's likeliest classes, its targets' values, its objects, or the classes of its
pixels. With --json, it prints one object a line, and with --csv a table. --out draws a dense
model's boxes, masks and label maps or, with --attention, where a ViT or a PVT looks.
"""

import contextlib
import json
import logging
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from absl import flags

import vit_jax
from vit_jax.cli import printing
from vit_jax.cli.arguments import (
    define_merging_flag,
    define_model_flags,
    define_overwrite_flag,
    parse,
    require_out,
)
from vit_jax.cli.compilation import use_cache
from vit_jax.errors import UserError
from vit_jax.io.outputs import writing_folder
from vit_jax.io.spreadsheets import write_rows
from vit_jax.io.storage import locate

_LOG = logging.getLogger(__name__)

# From an image's result to its pictures, under the endings of their names.
Artist = Callable[[dict[str, Any]], dict[str, Any]]


def run(arguments: Sequence[str]) -> None:
    """Runs on every image that can be read, and fails afterwards if any could not."""
    values = flags.FlagValues()
    define_model_flags(values)
    define_merging_flag(values)
    flags.DEFINE_integer("top_k", 5, "classes for each image.", lower_bound=1, flag_values=values)
    flags.DEFINE_float("min_score", 0.3, "for an object to be shown.", 0, 1, flag_values=values)
    flags.DEFINE_string("out", None, "a folder for pictures.", flag_values=values)
    define_overwrite_flag(values)
    flags.DEFINE_bool("attention", False, "draw attention into --out.", flag_values=values)
    flags.DEFINE_integer("block", -1, "the ViT block whose heads are drawn.", flag_values=values)
    flags.DEFINE_bool("csv", False, "print a table.", flag_values=values)
    inputs = parse(values, arguments, __doc__, required=["model"], positional=True)
    if not inputs:
        raise UserError("No images are named; give files or folders after the flags.")
    require_out(values)
    if values.json and values.csv:
        raise UserError("--json and --csv are two forms of one output; choose one.")
    if values.attention and not values.out:
        raise UserError("--attention draws pictures; name their folder with --out=DIR.")
    if values["block"].present and not values.attention:
        raise UserError("--block chooses what --attention draws; add --attention.")

    from vit_jax.data.layouts.listing import expand
    from vit_jax.models.backbone import predicts
    from vit_jax.models.summary import summary
    from vit_jax.visualize.gallery import Gallery

    use_cache()
    paths = expand(inputs)
    model = vit_jax.load(values.model, precision=values.precision, merge_tokens=values.merge_tokens)
    _LOG.info("%s", summary(model.module, train=False, params=model.variables["params"]))
    kind = model.problem if predicts(model.module) == "classes" else predicts(model.module)
    has_every_class = kind == "regression" or (kind == "multi_label" and values.csv)
    if values["top_k"].present and has_every_class:
        raise UserError("--top_k has no effect, as all this model's outputs are printed. Omit it.")
    for flag, ranked in (("top_k", "classes"), ("min_score", "objects")):
        if values[flag].present and predicts(model.module) != ranked:
            raise UserError(f"--{flag} has no effect, as this model ranks no {ranked}. Omit it.")
    top_k = max(model.module.num_classes, 1) if has_every_class else values.top_k
    unreadable = len(paths)
    with contextlib.ExitStack() as stack:
        if values.out:
            draw, endings = _artist(model, values)
            folder = writing_folder(
                locate(values.out),
                "predict",
                overwrite=values.overwrite,
                inputs=[*map(Path, inputs)],
            )
            gallery = Gallery(stack.enter_context(folder), paths, endings)
        for result in model.predict_each(paths, top_k, _LOG.warning, values.min_score):
            if values.csv and unreadable == len(paths):
                write_rows(sys.stdout, [printing.heading(result, kind)])
            unreadable -= 1
            if values.out:
                gallery.add(result["file"], draw(result))
            result.pop("label_map", None)
            if values.csv:
                write_rows(sys.stdout, printing.rows(result, kind))
            else:
                print(json.dumps(result) if values.json else printing.as_text(result))
            sys.stdout.flush()
    if unreadable and not values.skip_unreadable:
        raise UserError(
            f"{unreadable} of the {len(paths)} images could not be read; "
            "remove them, or pass --skip_unreadable."
        )


def _artist(model: "vit_jax.Model", values: flags.FlagValues) -> tuple[Artist, list[str]]:
    """Returns the function that draws a result, and the endings of its pictures' names."""
    from vit_jax.data.layouts.label_maps.map_coding import first_label
    from vit_jax.models import backbone, inspection
    from vit_jax.visualize import attention, overlays

    if backbone.is_dense(model.module):
        if values.attention:
            raise UserError("--attention is for classifiers; --out alone draws these results.")
        first = first_label(getattr(model.module, "ignore_label", None))
        endings = [".png"] + [".labels.png"] * (backbone.predicts(model.module) == "pixels")
        return lambda x: overlays.draw_result(x, first, model.preprocessing.tones), endings
    if not values.attention:
        raise UserError("For a classifier, --out holds pictures of attention; add --attention.")
    inspection.transformer_of(model.module)
    ending = ".attention.png"
    return lambda x: {ending: attention.draw_attention(model, x["file"], values.block)}, [ending]
