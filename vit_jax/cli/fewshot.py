"""vit-jax fewshot --model=SOURCE --dataset=DATA [--shots=1,5,10,25] [--json]

Fits the ViT paper's ridge probe and k-NN to a few images of each class, and scores both on a split.
"""

import json
import logging
from collections.abc import Sequence

from absl import flags

from vit_jax.cli.arguments import parse, shared_flags
from vit_jax.cli.compilation import use_cache
from vit_jax.config.settings import FewshotSettings, ImageSettings, Settings
from vit_jax.errors import UserError
from vit_jax.io.console import columns

_LOG = logging.getLogger(__name__)


def run(arguments: Sequence[str]) -> None:
    """Prints the accuracy for each number of shots."""
    values = shared_flags(
        *("model", "precision", "batch", "json", "skip_unreadable"),
        *("dataset", "split", "tfds_data_dir", "tfds_manual_dir"),
    )
    default = FewshotSettings()
    for name, value, meaning in (
        ("train_split", "train", "the split or slice that the shots are drawn from."),
        ("shots", default.shots, "the numbers of training images for each class."),
        ("seeds", default.seeds, "the random seeds; each draws other shots."),
    ):
        flags.DEFINE_string(name, value, meaning, flag_values=values)
    flags.DEFINE_float("l2", default.l2, "the ridge penalty.", flag_values=values)
    flags.DEFINE_integer("neighbours", default.neighbours, "k-NN's k.", 1, flag_values=values)
    flags.DEFINE_integer("image_size", None, "by default the weights'.", 1, flag_values=values)
    parse(values, arguments, __doc__, required=["model", "dataset"])
    if not 0 < values.l2 < float("inf"):
        raise UserError(f"--l2 must be finite and above 0, not {values.l2}.")

    from vit_jax.model import in_precision
    from vit_jax.models.summary import summary
    from vit_jax.transfer.fewshot import Probe, extractor_for
    from vit_jax.weights.adapt import with_image_size
    from vit_jax.weights.sources import read_weights

    use_cache()
    settings = Settings(
        dataset=values.dataset,
        batch=values.batch,
        tfds_data_dir=values.tfds_data_dir,
        tfds_manual_dir=values.tfds_manual_dir,
        pp=ImageSettings(values.train_split, values.split),
        fewshot=FewshotSettings(
            None, values.shots, values.seeds, values.l2, neighbours=values.neighbours
        ),
    )
    weights = in_precision(read_weights(values.model, {}), values.precision)
    weights.require_classifier()
    probe = Probe(settings, skip_unreadable=values.skip_unreadable, seen=weights.seen)
    if values.image_size:
        weights = with_image_size(weights, values.image_size)
    size = weights.preprocessing.size
    _LOG.info("%s", summary(weights.module, train=False, params=weights.params, size=size))
    extract = extractor_for(weights, settings)
    results = probe(extract, extract.layout.place(weights.params))

    rows = [("Shots", f"Top-1 of {results['examples']:,} images", "By seed", "k-NN")]
    for shots, scores in results["shots"].items():
        by_seed = " ".join(f"{top1:.4f}" for top1 in scores["top1_by_seed"])
        rows.append((shots, f"{scores['top1']:.4f}", by_seed, f"{scores['knn_top1']:.4f}"))
    print(json.dumps(results) if values.json else columns(rows))
