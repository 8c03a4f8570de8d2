"""vit-jax predict --model=SOURCE [--json] FILE_OR_FOLDER...

Prints each image's likeliest classes. With --json, it prints one object a line.
"""

import json
import logging
from collections.abc import Sequence

from absl import flags

import vit_jax
from vit_jax.cli.arguments import define_model_flags, parse
from vit_jax.cli.compilation import use_cache
from vit_jax.errors import UserError

_LOG = logging.getLogger(__name__)


def run(arguments: Sequence[str]) -> None:
    """Classifies every image that can be read, and fails afterwards if any could not."""
    values = flags.FlagValues()
    define_model_flags(values)
    flags.DEFINE_integer("top_k", 5, "classes for each image.", lower_bound=1, flag_values=values)
    inputs = parse(values, arguments, __doc__, required=["model"], positional=True)
    if not inputs:
        raise UserError("No images are named; give files or folders after the flags.")

    from vit_jax.data.listing import expand
    from vit_jax.model import summary

    use_cache()
    paths = expand(inputs)
    model = vit_jax.load(values.model, precision=values.precision)
    _LOG.info("%s", summary(model.module, train=False, params=model.variables["params"]))
    unreadable = len(paths)
    for result in model.predict_each(paths, values.top_k, _LOG.warning):
        unreadable -= 1
        if values.json:
            print(json.dumps(result), flush=True)
            continue
        print(result["file"].encode(errors="backslashreplace").decode())
        for prediction in result["predictions"]:
            print(f"  {prediction['probability']:6.1%}  {prediction['label']}")
    if unreadable and not values.skip_unreadable:
        raise UserError(
            f"{unreadable} of the {len(paths)} images could not be read; "
            "remove them, or pass --skip_unreadable."
        )
