import shutil

import numpy as np
import pytest
from sklearn.linear_model import Ridge
from sklearn.neighbors import KNeighborsClassifier

from tests.samples import flags_of, params_of, read_metrics, read_results
from vit_jax.config.settings import FewshotSettings, Settings
from vit_jax.data.datasets import open_dataset
from vit_jax.tasks.classification.features import Features
from vit_jax.transfer.fewshot import Probe, nearest_classes, ridge_scores


def scikit_learns(support, labels, queries, classes, l2):
    mean, std = support.mean(axis=0), support.std(axis=0) + 1e-5
    x, q = (np.c_[(a - mean) / std, np.full(len(a), 100)] for a in (support, queries))
    return Ridge(l2, fit_intercept=False).fit(x, 2 * np.eye(classes)[labels] - 1).predict(q)


@pytest.mark.parametrize("points", [5, 20, 21, 200])
@pytest.mark.parametrize("l2", [0.1, 1024])
def test_the_ridge_is_scikit_learns_in_both_its_forms(points, l2):
    rng = np.random.default_rng(points)
    support, queries = (rng.normal(3, 2, (n, 20)) for n in (points, 30))
    support[:, 0] = queries[:, 0] = 1  # A feature that never changes.
    given = (support, np.arange(points) % 5, queries, 6, l2)
    np.testing.assert_allclose(ridge_scores(*given), scikit_learns(*given), atol=1e-7)


def test_knn_is_dinos_weighted_vote_and_with_one_neighbour_scikit_learns_plain_one():
    rng = np.random.default_rng(0)
    support, queries, labels = (
        rng.normal(size=(60, 8)),
        rng.normal(size=(200, 8)),
        np.arange(60) % 5,
    )
    units = [x / np.linalg.norm(x, axis=1, keepdims=True) for x in (queries, support)]
    cosines = units[0] @ units[1].T
    is_near = cosines >= np.sort(cosines)[:, -20, None]
    votes = (is_near * np.exp(cosines / 0.07)) @ np.eye(5)[labels]
    assert (nearest_classes(support, labels, queries, 20) == votes.argmax(axis=1)).all()
    plain = KNeighborsClassifier(1).fit(units[1], labels).predict(units[0])
    assert (nearest_classes(support, labels, queries, 1) == plain).all()


def test_the_probe_draws_nested_shots_and_scores_as_scikit_learn_does():
    def pixels(_, split):
        images, labels = zip(*map(split.read, range(split.size)), strict=True)
        values = np.float64(images)[..., 0].reshape(split.size, -1)
        return Features(values, np.array(labels), np.full(split.size, "", object))

    settings = Settings(dataset="digits", fewshot=FewshotSettings(shots="2,10", seeds="4,0"))
    results = Probe(settings, skip_unreadable=False)(pixels, None)
    train, test = (pixels(None, open_dataset("digits").split(x)) for x in ("train", "test"))
    for shots in (2, 10):
        expected = []
        for rng in map(np.random.default_rng, (4, 0)):
            classes = (rng.permutation(np.flatnonzero(train.labels == x)) for x in range(10))
            rows = np.concatenate([images[:shots] for images in classes])
            scores = scikit_learns(train.values[rows], train.labels[rows], test.values, 10, 1024)
            expected.append(np.mean(scores.argmax(axis=1) == test.labels))
        found = results["shots"][str(shots)]
        assert (found["top1"], found["top1_by_seed"]) == (np.mean(expected), expected)
        assert found["knn_top1"] > 0.6
    assert results["examples"] == 360


def test_probing_during_training_gives_the_commands_scores(train, trained, command):
    keys = {"datasets": "digits@train[:200]@test[:50]", "shots": "1,5", "every": 5}
    outcome = train(*flags_of(**{f"fewshot__{key}": value for key, value in keys.items()}))
    assert outcome.status == 0, outcome.err
    name = "fewshot/digits_5shot"
    assert [row["step"] for row in read_metrics(train.workdir) if name in row] == [5, 10, 12]
    np.testing.assert_equal(params_of(train.workdir), params_of(trained))

    flags = ["--dataset=digits", "--train_split=train[:200]", "--split=test[:50]", "--shots=5"]
    scores = command("fewshot", f"--model={trained}", *flags, "--precision=float32", "--json")
    assert scores.json()["shots"]["5"]["top1"] == read_results(train.workdir)[name] > 0.1


def test_the_command_names_what_is_wrong(command, trained, colours, tmp_path):
    data = shutil.copytree(colours, tmp_path / "data")
    (data / "test/red/3.png").write_bytes(b"broken")
    arguments = ["fewshot", f"--model={trained}", f"--dataset={data}"]
    assert "whole numbers from 1 up" in command(*arguments, "--shots=0").refusal()
    assert "red/3.png" in command(*arguments).refusal()
    outcome = command(*arguments, "--skip_unreadable")
    assert "have under 25 images in train (the least is 16)" in outcome.err
    assert outcome.out.startswith("Shots  Top-1 of 20 images")
