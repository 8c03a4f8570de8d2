"""vit-jax eval --model=SOURCE --dataset=DATA [--split=SPLIT] [--json]

Scores a model on every image of a split. Classes are matched to the model's by name.
"""

import json
from collections.abc import Sequence

from absl import flags

from vit_jax.cli.arguments import define_data_flags, define_model_flags, parse
from vit_jax.cli.compilation import use_cache


def run(arguments: Sequence[str]) -> None:
    """Prints the model's metrics."""
    values = flags.FlagValues()
    define_model_flags(values)
    define_data_flags(values)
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
