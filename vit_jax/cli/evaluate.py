"""vit-jax eval --model=SOURCE --dataset=DATA [--split=SPLIT] [--json] [--out=DIR]

Scores a model on every image of a split. Classes are matched to the model's by name. --out gets
a confusion matrix and a classifier's worst mistakes, or a detector's results in COCO's JSON.
"""

import json
from collections.abc import Sequence

from absl import flags

from vit_jax.cli.arguments import parse, shared_flags, text_options
from vit_jax.cli.compilation import use_cache
from vit_jax.io.console import columns

# These flags say how to read the data. Each is a field of `Address`.
_DATA_FLAGS = {
    "image_folder": "the folder of the images that a table or a COCO file lists.",
    "class_table": "the file that names the classes of label maps; by default the run's.",
    "image_column": "the table's column of images.",
    "label_column": "the table's column of labels, or several with commas.",
    "split_column": "the table's column of splits.",
    "group_column": "the table's column of groups, which a hold-out never splits.",
}


def run(arguments: Sequence[str]) -> None:
    """Scores the model, and prints its metrics."""
    values = shared_flags(
        *("model", "precision", "merge_tokens", "batch", "json", "skip_unreadable", "overwrite"),
        *("dataset", "split", "tfds_data_dir", "tfds_manual_dir", "classes", "prompt"),
    )
    flags.DEFINE_string("out", None, "a folder for tables and pictures.", flag_values=values)
    flags.DEFINE_string("metrics", None, "registered metrics to add.", flag_values=values)
    meaning = "give each score a 95% interval, as a run with the key intervals always does."
    flags.DEFINE_bool("intervals", False, meaning, flag_values=values)
    meaning = "the label of pixels that have no class; by default the model's."
    flags.DEFINE_integer("ignore_label", None, meaning, lower_bound=0, flag_values=values)
    for name, meaning in _DATA_FLAGS.items():
        flags.DEFINE_string(name, None, meaning, flag_values=values)
    parse(values, arguments, __doc__, required=["model", "dataset"])

    from vit_jax.data.source import Address
    from vit_jax.training.evaluation import format_metrics, format_score
    from vit_jax.training.scoring import score

    use_cache()
    fields = (*_DATA_FLAGS, "tfds_data_dir", "tfds_manual_dir", "ignore_label")
    metrics = score(
        values.model,
        Address(values.dataset, **{name: getattr(values, name) for name in fields}),
        split=values.split,
        batch=values.batch if values["batch"].present else None,
        precision=values.precision,
        skip_unreadable=values.skip_unreadable,
        out=values.out,
        overwrite=values.overwrite,
        merge_tokens=values.merge_tokens,
        metrics=values.metrics,
        intervals=values.intervals,
        **text_options(values),
    )
    print(json.dumps(metrics) if values.json else format_metrics(metrics))
    iou_names = [name for name in metrics if name.startswith("iou/")]
    if iou_names and not values.json:
        rows = [(name.removeprefix("iou/"), format_score(metrics, name)) for name in iou_names]
        print(columns([("Class", "IoU"), *rows]))
