"""Checks whether a random crop of an image keeps its label.

A crop of a cat still shows a cat, but it can change a count, a size or a position. So we fit a
ridge regression from the pretrained features of whole images to their labels, and score it on
other images twice: whole, and cropped. Crops are used only if the second score is nearly as good.
"""

from collections.abc import Callable

import numpy as np
from jaxtyping import Float

from vit_jax.config.settings import ImageSettings
from vit_jax.data.augment.crops import training_view
from vit_jax.data.source import Split
from vit_jax.finetuning.choices import Verdict
from vit_jax.tasks.classification.features import Features
from vit_jax.tasks.classification.probe_head_init import choose_examples
from vit_jax.weights.weights import Weights

MIN_AREA = 0.7  # The least share of an image that a crop keeps.

# The share of its score that the regression must keep. Photographs and Fashion-MNIST kept over
# 0.85, and drawings that were labelled by a count, a size or a position kept under 0.6.
_KEPT_SHARE = 0.8
_LEAST_SCORE = 0.1  # Features that explain less of the labels' variance can't tell either way.
_FEWEST_IMAGES, _FOLDS = 40, 5

Rows = Float[np.ndarray, "images columns"]


def sample_size(classes: int, images: int) -> int:
    """Returns the number of cropped images whose features the check computes."""
    return min(max(10 * classes, 400), 1000, images)


def check_classes(
    train: Split, weights: Weights, features_of: Callable[[Split], Features]
) -> Verdict:
    """Returns whether to crop a classifier's training images."""
    count = sample_size(weights.module.num_classes, train.size)
    if count < _FEWEST_IMAGES:
        return Verdict(False, "there are too few images to check it on")
    sample = train.subset("the crop check", choose_examples(train, count, seed=0))
    readable = sample.with_pixel_options(weights.preprocessing.pixel_options)
    crops = ImageSettings(min_area=MIN_AREA, flip=False)

    def read_cropped(index: int) -> tuple[np.ndarray, int]:
        pixels, label = readable.read(index)
        view = training_view(pixels, weights.preprocessing, crops, np.random.default_rng(index))
        left, top, right, bottom = map(round, view.box)
        return view.pixels[top:bottom, left:right].copy(), label

    whole = features_of(sample)
    cropped = features_of(Split("its crops", count, read_cropped, f"{sample.fingerprint} crops"))
    is_read = whole.failures == ""
    targets = whole.labels[is_read]
    if weights.problem == "single_label":
        targets = targets[:, None] == np.unique(targets)
    scores = _held_out_scores(whole.values[is_read], cropped.values[is_read], targets.astype(float))
    if scores[0] < _LEAST_SCORE:
        return Verdict(False, "the pretrained features say too little to check it with")
    if scores[1] < _KEPT_SHARE * scores[0]:
        return Verdict(False, "cropped images are much harder to label")
    return Verdict(True, "cropped images are about as easy to label")


def _held_out_scores(whole: Rows, cropped: Rows, targets: Rows) -> tuple[float, float]:
    """Returns the cross-validated R² of a fit to whole images, on whole ones and on their crops."""
    from sklearn import linear_model, metrics, pipeline, preprocessing  # It is slow to import.

    predicted, folds = np.empty((2, *targets.shape)), np.arange(len(targets)) % _FOLDS
    for held in (folds == fold for fold in range(_FOLDS)):
        ridge = linear_model.RidgeCV(alphas=np.geomspace(10, 10_000, 5))
        model = pipeline.make_pipeline(preprocessing.StandardScaler(), ridge)
        model.fit(whole[~held].astype(float), targets[~held])
        for outputs, features in zip(predicted, (whole, cropped), strict=True):
            outputs[held] = model.predict(features[held]).reshape(held.sum(), -1)
    on_whole, on_crops = (
        metrics.r2_score(targets, outputs, multioutput="variance_weighted") for outputs in predicted
    )
    return on_whole, on_crops
