"""vit-jax predict --model=SOURCE [--json] [--out=DIR] [--attention] FILE_OR_FOLDER...

Prints each image's likeliest classes, its objects, or the classes of its pixels. With --json, it
prints one object a line. --out draws a dense model's boxes, masks and label maps or, with
--attention, where a ViT or a PVT looks.
"""

import json
import logging
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from absl import flags

import vit_jax
from vit_jax.cli.arguments import define_model_flags, parse
from vit_jax.cli.compilation import use_cache
from vit_jax.errors import UserError

_LOG = logging.getLogger(__name__)

# From an image's result to its pictures, under the endings of their names.
Artist = Callable[[dict[str, Any]], dict[str, Any]]


def run(arguments: Sequence[str]) -> None:
    """Runs on every image that can be read, and fails afterwards if any could not."""
    values = flags.FlagValues()
    define_model_flags(values)
    flags.DEFINE_integer("top_k", 5, "classes for each image.", lower_bound=1, flag_values=values)
    flags.DEFINE_float("min_score", 0.3, "for an object to be shown.", 0, 1, flag_values=values)
    flags.DEFINE_string("out", None, "a folder for pictures.", flag_values=values)
    flags.DEFINE_bool("attention", False, "draw attention into --out.", flag_values=values)
    flags.DEFINE_integer("block", -1, "the ViT block whose heads are drawn.", flag_values=values)
    inputs = parse(values, arguments, __doc__, required=["model"], positional=True)
    if not inputs:
        raise UserError("No images are named; give files or folders after the flags.")
    if values.attention and not values.out:
        raise UserError("--attention draws pictures; name their folder with --out=DIR.")
    if values["block"].present and not values.attention:
        raise UserError("--block chooses what --attention draws; add --attention.")

    from vit_jax.data.listing import expand
    from vit_jax.model import summary
    from vit_jax.models.backbone import predicts
    from vit_jax.visualize.gallery import Gallery

    use_cache()
    paths = expand(inputs)
    gallery = Gallery(Path(values.out).expanduser(), paths) if values.out else None
    model = vit_jax.load(values.model, precision=values.precision)
    _LOG.info("%s", summary(model.module, train=False, params=model.variables["params"]))
    for flag, output in (("top_k", "classes"), ("min_score", "objects")):
        if values[flag].present and predicts(model.module) != output:
            _LOG.warning("--%s has no effect, since this model does not rank %s.", flag, output)
    draw = _artist(model, values) if gallery else None
    unreadable = len(paths)
    for result in model.predict_each(paths, values.top_k, _LOG.warning, values.min_score):
        unreadable -= 1
        if gallery and draw:
            gallery.add(result["file"], draw(result))
        result.pop("label_map", None)
        print(json.dumps(result) if values.json else _as_text(result), flush=True)
    if unreadable and not values.skip_unreadable:
        raise UserError(
            f"{unreadable} of the {len(paths)} images could not be read; "
            "remove them, or pass --skip_unreadable."
        )


def _artist(model: "vit_jax.Model", values: flags.FlagValues) -> Artist:
    from vit_jax.data.dense.label_maps import first_label
    from vit_jax.models import backbone, inspection
    from vit_jax.visualize import attention, overlays

    if backbone.is_dense(model.module):
        if values.attention:
            raise UserError("--attention is for classifiers; --out alone draws these results.")
        first = first_label(getattr(model.module, "ignore_label", None))
        return lambda result: overlays.draw_result(result, first)
    if not values.attention:
        raise UserError("For a classifier, --out holds pictures of attention; add --attention.")
    inspection.transformer_of(model.module)
    return lambda result: {
        ".attention.png": attention.draw_attention(model, result["file"], values.block)
    }


def _as_text(result: dict[str, Any]) -> str:
    lines = [result["file"].encode(errors="backslashreplace").decode()]
    for kind, share in (
        ("predictions", "probability"),
        ("detections", "score"),
        ("classes", "fraction"),
    ):
        for found in result.get(kind, ()):
            box = f"  {[round(x) for x in found['box']]}" if "box" in found else ""
            lines.append(f"  {found[share]:6.1%}  {found['label']}{box}")
    return "\n".join(lines)
