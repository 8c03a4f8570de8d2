"""vit-jax eval --model=SOURCE --dataset=DATA [--split=SPLIT] [--json]

Scores a model on every image of a split. Classes are matched to the model's by name.
"""

import json
from collections.abc import Sequence

from absl import flags

from vit_jax.cli.arguments import define_model_flags, parse
from vit_jax.cli.compilation import use_cache


def run(arguments: Sequence[str]) -> None:
    """Prints the model's metrics."""
    values = flags.FlagValues()
    define_model_flags(values)
    for name, meaning in {
        "dataset": "a folder of class folders, or a TFDS name.",
        "split": "a split or a slice; by default the labelled evaluation split.",
        "tfds_data_dir": "where TFDS keeps its data.",
        "tfds_manual_dir": "where TFDS finds files that were downloaded by hand.",
    }.items():
        flags.DEFINE_string(name, None, meaning, flag_values=values)
    flags.DEFINE_integer("batch", 64, "images at a time.", lower_bound=1, flag_values=values)
    parse(values, arguments, __doc__, required=["model", "dataset"])

    from vit_jax.training.evaluation import describe
    from vit_jax.training.scoring import score

    use_cache()
    metrics = score(
        values.model,
        values.dataset,
        split=values.split,
        batch=values.batch,
        precision=values.precision,
        skip_unreadable=values.skip_unreadable,
        tfds_data_dir=values.tfds_data_dir,
        tfds_manual_dir=values.tfds_manual_dir,
    )
    print(json.dumps(metrics) if values.json else describe(metrics))
