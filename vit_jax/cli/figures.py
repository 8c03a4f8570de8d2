"""vit-jax figures --model=SOURCE --out=DIR [FILE_OR_FOLDER...]

Draws the papers' figures for some weights: filters.png, positions.png, compute.png and, measured
on the images that are named, attention_distance.png.
"""

import logging
import math
from collections.abc import Sequence
from pathlib import Path

from absl import flags

import vit_jax
from vit_jax.cli.arguments import parse, shared_flags
from vit_jax.cli.compilation import use_cache
from vit_jax.io.outputs import writing_folder
from vit_jax.io.storage import locate

_LOG = logging.getLogger(__name__)

_MOST_IMAGES = 128  # As in the ViT paper.


def run(arguments: Sequence[str]) -> None:
    """Draws each figure that the model has, and says why it lacks the others."""
    values = shared_flags("model", "overwrite")
    flags.DEFINE_string("out", None, "a folder for the figures.", flag_values=values)
    inputs = parse(values, arguments, __doc__, required=["model", "out"], positional=True)

    from vit_jax.data.layouts.listing import expand
    from vit_jax.visualize import figures

    use_cache()
    paths, out = expand(inputs), locate(values.out)
    sample = paths[:: math.ceil(len(paths) / _MOST_IMAGES) or 1]
    drawings = {
        "attention_distance.png": lambda model: figures.attention_distance(
            model, (model.preprocess(path)[0] for path in sample)
        ),
        "filters.png": figures.filters,
        "positions.png": figures.position_similarity,
        "compute.png": figures.compute,
    }
    drawn, input_paths = [], [Path(name) for name in inputs]
    with writing_folder(out, "figures", overwrite=values.overwrite, inputs=input_paths) as folder:
        folder.claim(name for name in drawings if paths or name != "attention_distance.png")
        model = vit_jax.load(values.model)
        for name, draw in drawings.items():
            try:
                draw(model).savefig(folder.scratch / name, dpi=110)
                drawn.append(name)
            except figures.NoSuchFigureError as reason:
                _LOG.info("No %s: %s", name, reason)
    _LOG.info("Wrote %s in %s.", ", ".join(drawn), out)
