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
from vit_jax.finetuning.altered_images import altered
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


def check_classes(
    train: Split, weights: Weights, features_of: Callable[[Split], Features]
) -> Verdict:
    """Returns whether to crop the training images of a classifier or a regression."""
    count = min(max(10 * weights.module.num_classes, 400), 1000, train.size)
    if count < _FEWEST_IMAGES:
        return Verdict(False, "there are too few images to check it on")
    sample = train.subset("the crop check", choose_examples(train, count, seed=0))
    crops = ImageSettings(min_area=MIN_AREA, flip=False)

    def crop(pixels: np.ndarray, seed: int) -> np.ndarray:
        view = training_view(pixels, weights.preprocessing, crops, np.random.default_rng(seed))
        left, top, right, bottom = map(round, view.box)
        return view.pixels[top:bottom, left:right]

    whole, cropped = features_of(sample), features_of(altered(sample, weights, "crops", crop))
    is_read = whole.failures == ""  # An image that could not be read has a message there.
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
