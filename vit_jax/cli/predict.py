"""vit-jax predict --model=SOURCE [--json|--csv] [--out=DIR] [--attention] FILE_OR_FOLDER...

Prints each image's likeliest classes, its targets' values, its objects, or the classes of its
pixels. With --json, it prints one object a line, and with --csv a table. --out draws a dense
model's boxes, masks and label maps or, with --attention, where a ViT or a PVT looks.
"""

import contextlib
import json
import logging
import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from absl import flags

import vit_jax
from vit_jax.cli import printing
from vit_jax.cli.arguments import parse, shared_flags, text_options
from vit_jax.cli.compilation import use_cache
from vit_jax.errors import UserError
from vit_jax.io.outputs import OutputFolder, writing_folder
from vit_jax.io.spreadsheets import write_rows
from vit_jax.io.storage import locate

_LOG = logging.getLogger(__name__)


def run(arguments: Sequence[str]) -> None:
    """Predicts for every image that can be read, and fails afterwards if any could not."""
    values, inputs = _parse(arguments)

    from vit_jax.data.layouts.listing import expand
    from vit_jax.models.backbone import predicts
    from vit_jax.models.summary import summary

    use_cache()
    paths = expand(inputs)
    options = {"merge_tokens": values.merge_tokens, **text_options(values)}
    model = vit_jax.load(values.model, precision=values.precision, **options)
    params, size = model.variables["params"], model.preprocessing.size
    _LOG.info("%s", summary(model.module, train=False, params=params, size=size))
    target = predicts(model.module)
    kind = model.problem if target == "classes" else target
    prints_every_class = kind == "regression" or (kind == "multi_label" and values.csv)
    if values["top_k"].present and prints_every_class:
        raise UserError("--top_k has no effect, as all this model's outputs are printed. Omit it.")
    for flag, ranked in (("top_k", "classes"), ("min_score", "objects")):
        if values[flag].present and target != ranked:
            raise UserError(f"--{flag} has no effect, as this model ranks no {ranked}. Omit it.")
    if values.tile and target == "classes":
        raise UserError(
            "--tile is for detectors and segmenters, and this is a classifier. Omit it."
        )
    top_k = max(model.module.num_classes, 1) if prints_every_class else values.top_k

    done = 0
    with contextlib.ExitStack() as stack:
        if values.out:
            out, input_paths = locate(values.out), [Path(name) for name in inputs]
            draw, endings = _choose_drawing(model, values)
            folder = writing_folder(out, "predict", overwrite=values.overwrite, inputs=input_paths)
            gallery = _Gallery(stack.enter_context(folder), paths, endings)
        for result in model.predict_each(paths, top_k, _LOG.warning, values.min_score, values.tile):
            if values.out:
                gallery.add(result["file"], draw(result))
            result.pop("label_map", None)
            if values.csv:
                heading = [] if done else [printing.format_heading(result, kind)]
                write_rows(sys.stdout, [*heading, *printing.format_rows(result, kind)])
            else:
                print(json.dumps(result) if values.json else printing.format_text(result))
            sys.stdout.flush()
            done += 1
    if done < len(paths) and not values.skip_unreadable:
        raise UserError(
            f"{len(paths) - done} of the {len(paths)} images could not be read; "
            "remove them, or pass --skip_unreadable."
        )


def _parse(arguments: Sequence[str]) -> tuple[flags.FlagValues, list[str]]:
    """Returns the flags, and the files and folders that follow them."""
    values = shared_flags(
        "model",
        "precision",
        "merge_tokens",
        "json",
        "skip_unreadable",
        "overwrite",
        "classes",
        "prompt",
    )
    flags.DEFINE_integer("top_k", 5, "classes for each image.", lower_bound=1, flag_values=values)
    flags.DEFINE_float("min_score", 0.3, "an object's least score.", 0, 1, flag_values=values)
    meaning = "work in overlapping squares with this side, for images much larger than in training."
    flags.DEFINE_integer("tile", None, meaning, lower_bound=32, flag_values=values)
    flags.DEFINE_string("out", None, "a folder for pictures.", flag_values=values)
    flags.DEFINE_bool("attention", False, "draw attention into --out.", flag_values=values)
    flags.DEFINE_integer("block", -1, "the ViT block whose heads are drawn.", flag_values=values)
    flags.DEFINE_bool("csv", False, "print a table.", flag_values=values)
    inputs = parse(values, arguments, __doc__, required=["model"], positional=True)
    if not inputs:
        raise UserError("No images are named; give files or folders after the flags.")
    if values.json and values.csv:
        raise UserError("--json and --csv are two forms of one output; choose one.")
    if values.attention and not values.out:
        raise UserError("--attention draws pictures; name their folder with --out=DIR.")
    if values["block"].present and not values.attention:
        raise UserError("--block chooses what --attention draws; add --attention.")
    return values, inputs


def _choose_drawing(
    model: "vit_jax.Model", values: flags.FlagValues
) -> tuple[Callable[[dict[str, Any]], dict[str, Any]], list[str]]:
    """Returns a function from a result to its pictures by file ending, and those endings."""
    from vit_jax.data.layouts.label_maps.map_coding import first_label
    from vit_jax.models import backbone, inspection
    from vit_jax.visualize import attention, overlays

    if backbone.is_dense(model.module):
        if values.attention:
            raise UserError("--attention is for classifiers; --out alone draws these results.")
        first = first_label(getattr(model.module, "ignore_label", None))
        segments = backbone.predicts(model.module) == "pixels"
        endings = [".png", ".labels.png"] if segments else [".png"]
        return lambda x: overlays.draw_result(x, first, model.preprocessing.pixel_options), endings
    if not values.attention:
        raise UserError("For a classifier, --out holds pictures of attention; add --attention.")
    inspection.transformer_of(model.module)  # Raises if the model has no attention.
    ending = ".attention.png"
    return lambda x: {ending: attention.draw_attention(model, x["file"], values.block)}, [ending]


class _Gallery:
    """The pictures in `--out`. Each is named after its image, in the same subfolders."""

    def __init__(self, output: OutputFolder, images: Sequence[Path], endings: list[str]) -> None:
        places = {str(path): Path(os.path.abspath(path)) for path in images}  # noqa: PTH100
        top = os.path.commonpath([place.parent for place in places.values()])
        self._stems = {name: place.relative_to(top).as_posix() for name, place in places.items()}
        self._output, self._added, self._published = output, 0, 0
        output.claim(stem + ending for stem in self._stems.values() for ending in endings)

    def add(self, file: str, pictures: dict[str, Any]) -> None:
        """Saves one image's pictures. The keys are the endings of their names."""
        stem = self._output.scratch / self._stems[file]
        stem.parent.mkdir(parents=True, exist_ok=True)
        for ending, picture in pictures.items():
            picture.save(stem.with_name(stem.name + ending))
        self._added += 1
        # Publishing rewrites the folder's record, so it is done less often as that grows.
        if self._added > self._published * 1.05:
            self._output.publish()
            self._published = self._added
