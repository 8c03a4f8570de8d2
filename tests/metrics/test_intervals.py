"""The scores' intervals."""

import dataclasses

import numpy as np
import pytest
from scipy import stats

from tests.scenes import coco_folder, open_objects
from vit_jax.metrics import intervals
from vit_jax.metrics.average_precision import AveragePrecision
from vit_jax.tasks.classification.regression import RegressionScorer
from vit_jax.training.evaluation import format_metrics


@pytest.mark.parametrize(("right", "count"), [(0, 5), (17, 20), (20, 20), (700, 1000)])
def test_wilson_s_interval_is_scipy_s(right, count):
    theirs = stats.binomtest(right, count).proportion_ci(method="wilson")
    assert intervals.wilson(right / count, count) == pytest.approx(list(theirs), abs=1e-6)


def test_a_bootstrap_interval_has_the_width_that_theory_gives():
    errors, scorer = np.random.default_rng(0).normal(size=(400, 1)), RegressionScorer(["x"])
    labels = np.arange(400.0)[:, None]
    scorer.add({"label": labels}, {"logits": labels + errors}, range(400))
    metrics = scorer.metrics([scorer.totals()], 400) | {"examples": 400}
    low, high = intervals.intervals_of(intervals.resampled_scores(scorer), metrics)["mae"]
    assert low < metrics["mae"] < high
    assert high - low == pytest.approx(2 * 1.96 * abs(errors).std() / 20, rel=0.15)


def test_a_resample_s_ap_is_that_of_pycocotools_on_the_repeated_images(tmp_path):
    split = open_objects(str(coco_folder(tmp_path)), None, None, None).split("val")

    def scored(indices):
        part = dataclasses.replace(split, scenes=[split.scenes[n] for n in indices])
        scorer = AveragePrecision(part, split.category_ids, with_masks=False)
        for row, index in enumerate(indices):
            rng, objects = np.random.default_rng(index), 3 * [*split.scenes[index].objects]
            boxes = np.array([x["bbox"] for x in objects], float).reshape(-1, 4)
            boxes[:, 2:] += boxes[:, :2]
            labels = np.array([split.category_ids.index(x["category_id"]) for x in objects], int)
            found = {"boxes": boxes + rng.normal(0, 3, boxes.shape), "labels": labels}
            found["scores"] = np.sort(rng.random(len(boxes)))[::-1]
            batch = {"index": [row], "size": [(45, 60)]}
            scorer.add(batch, {name: x[None] for name, x in found.items()}, [0])
        return scorer, scorer.metrics([scorer.totals()], len(indices))

    resample = np.array([0, 1, 1, 1, 4, 5])
    expected = scored(resample)[1]
    assert 0 < expected["box_ap"] < 1
    assert scored(range(6))[0].resampler().score(resample) == pytest.approx(expected)


def test_the_summary_has_each_score_with_its_interval_and_nothing_else():
    results = {"examples": 9, "skipped": 0, "cross_entropy": 0.5, "start_validation_top1": 0.1}
    results |= {"intervals": {"cross_entropy": [0.25, 0.75]}, "cross_validation": {}}
    assert format_metrics(results) == "cross_entropy 0.5000 [0.250, 0.750] on 9 images"
