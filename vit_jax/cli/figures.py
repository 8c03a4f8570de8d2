"""vit-jax figures --model=SOURCE --out=DIR [FILE_OR_FOLDER...]

Draws the papers' figures for some weights: filters.png, positions.png, compute.png and, measured
on the images that are named, attention_distance.png.
"""

import logging
from collections.abc import Sequence

from absl import flags

import vit_jax
from vit_jax.cli.arguments import define_source_flag, parse
from vit_jax.cli.compilation import use_cache
from vit_jax.files import replacing
from vit_jax.storage import locate

_LOG = logging.getLogger(__name__)

_MOST_IMAGES = 128  # As in the ViT paper.


def run(arguments: Sequence[str]) -> None:
    """Draws each figure that the model has, and says why it lacks the others."""
    values = flags.FlagValues()
    define_source_flag(values)
    flags.DEFINE_string("out", None, "a folder for the figures.", flag_values=values)
    inputs = parse(values, arguments, __doc__, required=["model", "out"], positional=True)

    from vit_jax.data.listing import expand
    from vit_jax.visualize import figures

    use_cache()
    paths, out = expand(inputs), locate(values.out)
    model = vit_jax.load(values.model)
    spread = paths[:: -(-len(paths) // _MOST_IMAGES) or 1]
    images = (model.preprocess(path)[0] for path in spread)
    out.mkdir(parents=True, exist_ok=True)
    for name, draw in {
        "attention_distance.png": lambda model: figures.attention_distance(model, images),
        "filters.png": figures.filters,
        "positions.png": figures.position_similarity,
        "compute.png": figures.compute,
    }.items():
        try:
            with replacing(out / name) as scratch:
                draw(model).savefig(scratch, dpi=110)
            _LOG.info("Wrote %s.", out / name)
        except figures.NoSuchFigureError as reason:
            _LOG.info("No %s: %s", name, reason)
