"""vit-jax predict --model=SOURCE [--json] [--out=DIR] FILE_OR_FOLDER...

Prints each image's likeliest classes, its objects, or the classes of its pixels. With --json, it
prints one object a line. --out draws a dense model's boxes, masks and label maps.
"""

import json
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from absl import flags

import vit_jax
from vit_jax.cli.arguments import define_model_flags, parse
from vit_jax.cli.compilation import use_cache
from vit_jax.errors import UserError

_LOG = logging.getLogger(__name__)


def run(arguments: Sequence[str]) -> None:
    """Runs on every image that can be read, and fails afterwards if any could not."""
    values = flags.FlagValues()
    define_model_flags(values)
    flags.DEFINE_integer("top_k", 5, "classes for each image.", lower_bound=1, flag_values=values)
    flags.DEFINE_float("min_score", 0.3, "for an object to be shown.", 0, 1, flag_values=values)
    flags.DEFINE_string("out", None, "a folder for pictures.", flag_values=values)
    inputs = parse(values, arguments, __doc__, required=["model"], positional=True)
    if not inputs:
        raise UserError("No images are named; give files or folders after the flags.")

    from vit_jax.data.listing import expand
    from vit_jax.model import summary

    use_cache()
    paths = expand(inputs)
    model = vit_jax.load(values.model, precision=values.precision)
    _LOG.info("%s", summary(model.module, train=False, params=model.variables["params"]))
    gallery = _gallery(values.out, paths, model.module) if values.out else None
    unreadable = len(paths)
    for result in model.predict_each(paths, values.top_k, _LOG.warning, values.min_score):
        unreadable -= 1
        if gallery:
            gallery.add(result)
        result.pop("label_map", None)
        print(json.dumps(result) if values.json else _as_text(result), flush=True)
    if unreadable and not values.skip_unreadable:
        raise UserError(
            f"{unreadable} of the {len(paths)} images could not be read; "
            "remove them, or pass --skip_unreadable."
        )


def _gallery(out: str, paths: Sequence[Path], module: Any) -> Any:
    from vit_jax.data.dense.label_maps import first_label
    from vit_jax.models import DenseModel
    from vit_jax.visualize.overlays import Gallery

    if not isinstance(module, DenseModel):
        raise UserError("--out draws boxes, masks and label maps, and a classifier has none.")
    return Gallery(
        Path(out).expanduser(), paths, first_label(getattr(module, "ignore_label", None))
    )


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
