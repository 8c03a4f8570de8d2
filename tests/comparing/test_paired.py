"""The paired interval, in seeded simulations of classifiers that get some images right."""

import numpy as np
import pytest

from vit_jax.comparing.paired import Scores, paired_difference

IMAGES = 300
DRAWS = np.random.default_rng(0).multinomial(IMAGES, [1 / IMAGES] * IMAGES, 200) / IMAGES


def simulate(rng, ease, seeds, seed_effect, stores_resamples=True):
    """`ease` is each image's logit of being right, which each seed shifts."""
    logits = ease + seed_effect * rng.normal(size=(seeds, 1))
    right = logits + rng.logistic(size=logits.shape) > 0
    return Scores(right.mean(axis=1), right @ DRAWS.T if stores_resamples else None)


@pytest.mark.parametrize(
    ("seeds", "seed_effect", "stores_resamples"),
    [
        ((3, 3), 0.0, True),
        ((3, 3), 0.3, True),
        ((5, 5), 0.1, True),
        ((3, 3), 0.3, False),
        ((1, 1), 0.0, True),
    ],
)
def test_two_sets_of_seeds_of_one_setting_differ_one_time_in_twenty(
    seeds, seed_effect, stores_resamples
):
    rng, covered = np.random.default_rng(1), []
    for _ in range(500):
        ease = rng.normal(2, 2, IMAGES)
        sides = (simulate(rng, ease, count, seed_effect, stores_resamples) for count in seeds)
        difference = paired_difference(*sides)
        covered.append(abs(difference.value) <= difference.margin)
    assert 0.925 <= np.mean(covered) <= 0.98


def test_settings_that_are_good_at_other_images_are_not_told_apart_by_a_lucky_test_split():
    rng, covered = np.random.default_rng(2), []
    for _ in range(300):
        difference = paired_difference(
            *(simulate(rng, x, 5, 0) for x in rng.normal(2, 6, (2, IMAGES)))
        )
        covered.append(abs(difference.value) <= difference.margin)
    assert 0.92 <= np.mean(covered) <= 0.98
