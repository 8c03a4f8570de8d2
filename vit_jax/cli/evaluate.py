"""vit-jax eval --model=SOURCE --dataset=DATA [--split=SPLIT] [--json] [--out=DIR]

Scores a model on every image of a split. Classes are matched to the model's by name. --out gets
a confusion matrix and a classifier's worst mistakes, or a detector's results in COCO's JSON.
"""

import json
from collections.abc import Sequence

from absl import flags

from vit_jax.cli.arguments import (
    define_data_flags,
    define_merging_flag,
    define_model_flags,
    define_overwrite_flag,
    parse,
    require_out,
)
from vit_jax.cli.compilation import use_cache
from vit_jax.io.console import columns

_OF_THE_DATA = {
    "class_table": "the file that names the classes of label maps.",
    "image_column": "the table's column of images.",
    "label_column": "its column of labels, or several with commas.",
    "split_column": "its column of splits.",
    "group_column": "its column of groups, which a hold-out never splits.",
}


def run(arguments: Sequence[str]) -> None:
    """Prints the model's metrics."""
    values = flags.FlagValues()
    define_model_flags(values)
    define_merging_flag(values)
    define_data_flags(values)
    flags.DEFINE_string("out", None, "a folder for the details.", flag_values=values)
    define_overwrite_flag(values)
    flags.DEFINE_string("image_folder", None, "where the listed images are.", flag_values=values)
    flags.DEFINE_integer(
        "ignore_label",
        None,
        "the label of no class; by default the model's.",
        0,
        flag_values=values,
    )
    flags.DEFINE_string("metrics", None, "registered metrics to add.", flag_values=values)
    for name, meaning in _OF_THE_DATA.items():
        flags.DEFINE_string(name, None, meaning, flag_values=values)
    parse(values, arguments, __doc__, required=["model", "dataset"])
    require_out(values)

    from vit_jax.training.evaluation import describe
    from vit_jax.training.scoring import score

    use_cache()
    metrics = score(
        values.model,
        values.dataset,
        split=values.split,
        batch=values.batch if values["batch"].present else None,
        precision=values.precision,
        skip_unreadable=values.skip_unreadable,
        tfds_data_dir=values.tfds_data_dir,
        tfds_manual_dir=values.tfds_manual_dir,
        image_folder=values.image_folder,
        ignore_label=values.ignore_label,
        out=values.out,
        overwrite=values.overwrite,
        merge_tokens=values.merge_tokens,
        metrics=values.metrics,
        keys={name: values[name].value for name in _OF_THE_DATA},
    )
    print(json.dumps(metrics) if values.json else describe(metrics))
    each = [
        (x.removeprefix("iou/"), f"{y:.4f}") for x, y in metrics.items() if x.startswith("iou/")
    ]
    if each and not values.json:
        print(columns([("Class", "IoU"), *each]))
