"""Many labels, regression, the scores of each, class balance and calibration."""

import csv
import itertools
import json
import shutil

import numpy as np
import pytest
from PIL import Image
from scipy import special
from sklearn import metrics

import vit_jax
import vit_jax.cli
from tests.integration.test_hosts import two_hosts
from tests.samples import (
    TINY_RUN,
    colour_folders,
    finish,
    launch,
    params_of,
    read_metrics,
    read_results,
    tiny_vit,
)
from tests.splits.test_owner import MEMORISING, write
from vit_jax.config.preprocessing import Preprocessing
from vit_jax.config.settings import AugmentSettings, ImageSettings
from vit_jax.data.pipeline.loader import Loader
from vit_jax.data.source import Split
from vit_jax.errors import UserError
from vit_jax.models.head import Scaling
from vit_jax.tasks.classification.calibration import images_to_set_aside, never_drawn
from vit_jax.tasks.classification.multi_label import MultiLabel
from vit_jax.tasks.classification.regression import Regression
from vit_jax.tasks.classification.single_label import SingleLabel
from vit_jax.tasks.classification.task import balanced

TARGETS = {"multi_label": ["red", "green", "=blue"], "regression": ["price", "tiny"]}
PROBE = ["--config=finetune:linear", "--config.batch=8", "--config.total_steps=40"]


def write_table(root, problem):
    """Each image's channels are on or off. Prices lie near 300,000, and `tiny` near -0.001."""
    rng, rows = np.random.default_rng(0), [["file", "split", *TARGETS[problem]]]
    for index in range(85):
        on = rng.random(3) < (0.5, 0.3, 0.2)
        pixels = 40 + 170 * on + rng.integers(-30, 30, (8, 8, 3))
        Image.fromarray(pixels.astype(np.uint8)).save(root / f"{index}.png")
        values = [3e5 + 5e4 * on[0] - 2e4 * on[2], -1e-3 + 1e-4 * on[1]]
        labels = on.astype(int).tolist() if problem == "multi_label" else values
        rows.append([f"{index}.png", "train" if index < 64 else "test", *labels])
    with (root / "labels.csv").open("w", newline="") as stream:
        csv.writer(stream).writerows(rows)
    keys = [f"problem={problem}", f"label_column={','.join(TARGETS[problem])}"]
    return [f"--config.{key}" for key in (*keys, f"dataset={root}/labels.csv")]


def read_table(path):
    with path.open(newline="") as stream:
        return list(csv.DictReader(stream))


def calibration_error(probabilities, outcomes):
    edges = np.linspace(0, 1, 16)
    bins = [
        (low < probabilities) & (probabilities <= high) for low, high in itertools.pairwise(edges)
    ]
    return sum(
        x.mean() * abs(probabilities[x].mean() - outcomes[x].mean()) for x in bins if x.any()
    )


def peers_scores(problem, folder):
    """scikit-learn's, of the saved predictions."""
    rows = read_table(folder / "predictions.csv")
    if problem == "single_label":
        truth, found = (np.array([x[key] for x in rows]) for key in ("label", "predicted"))
        sure = np.array([float(x["predicted_probability"]) for x in rows])
        return {
            "top1": metrics.accuracy_score(truth, found),
            "balanced_accuracy": metrics.balanced_accuracy_score(truth, found),
            "macro_f1": metrics.f1_score(truth, found, average="macro"),
            "calibration_error": calibration_error(sure, truth == found),
        }
    truth, found = (
        np.array([[float(x[f"{kind}/{name}"]) for name in TARGETS[problem]] for x in rows])
        for kind in ("label", "predicted")
    )
    if problem == "regression":
        errors = {"r2": metrics.r2_score, "rmse": metrics.root_mean_squared_error}
        errors |= {"mae": metrics.mean_absolute_error, "loss": metrics.mean_squared_error}
        return {name: score(truth, found) for name, score in errors.items()}
    return {
        "mean_ap": metrics.average_precision_score(truth, found),
        "macro_auroc": metrics.roc_auc_score(truth, found),
        "macro_f1": metrics.f1_score(truth, found > 0.5, average="macro"),
        "loss": 3 * metrics.log_loss(truth.ravel(), found.ravel()),
        "calibration_error": calibration_error(found.ravel(), truth.ravel()),
    }


def muddled(root):
    """Unequal classes, some images in the wrong one, and a class that is only ever predicted."""
    colour_folders(root / "test", 9, seed=3)
    for index in range(3):
        (root / f"test/green/{index}.png").rename(root / f"test/red/green{index}.png")
        (root / f"test/blue/{index}.png").rename(root / f"test/green/blue{index}.png")
    shutil.rmtree(root / "test/blue")
    return root


def scrambled(root, problem):
    """The table, with labels that are partly another image's, so that no score is perfect."""
    write_table(root, problem)
    for index in range(64, 70):
        shutil.copy(root / f"{index - 60}.png", root / f"{index}.png")
    return root / "labels.csv"


@pytest.fixture(scope="module")
def runs(made_once, trained):
    def make(root):
        for problem in TARGETS:
            (root / problem).mkdir()
            flags = [*write_table(root / problem, problem), "--config.total_steps=60"]
            assert (
                vit_jax.cli.run(
                    [*TINY_RUN, *flags, "--config.base_lr=0.01", f"--workdir={root}/{problem}_run"]
                )
                == 0
            )

    root = made_once("targets", make)
    return {"single_label": trained} | {x: root / f"{x}_run" for x in TARGETS}


@pytest.mark.filterwarnings("ignore:y_pred contains classes")
@pytest.mark.parametrize("devices", [1, pytest.param(4, marks=pytest.mark.slow)])
@pytest.mark.parametrize("problem", ["single_label", *TARGETS])
def test_each_score_is_scikit_learns(command, runs, tmp_path, problem, devices):
    data = scrambled(tmp_path, problem) if problem in TARGETS else muddled(tmp_path / "data")
    flags = ["eval", f"--model={runs[problem]}", f"--dataset={data}", "--json", "--batch=8"]
    flags += [f"--out={tmp_path}/out", "--precision=float32", "--split=test"]
    if devices == 1:
        scores = command(*flags).json()
    else:
        scores = json.loads(finish(launch(*flags, devices=devices)).splitlines()[-1])
    expected = peers_scores(problem, tmp_path / "out")
    assert {name: scores[name] for name in expected} == pytest.approx(expected, rel=1e-6)
    assert scores["examples"] == len(read_table(tmp_path / "out/predictions.csv")) == 21
    assert 0 < next(iter(expected.values())) < 1
    table = read_table(tmp_path / "out/classes.csv")
    column, mean = ("r2", "r2") if problem == "regression" else ("f1", "macro_f1")
    assert np.mean([float(x[column]) for x in table]) == pytest.approx(expected[mean])


@pytest.mark.parametrize(("problem", "score"), [("multi_label", "mean_ap"), ("regression", "r2")])
def test_a_run_learns_and_its_model_gives_what_was_scored(command, runs, problem, score):
    results, data = read_results(runs[problem]), runs[problem].with_name(problem)
    assert results[score] > 0.9
    flags = [f"--model={runs[problem]}", f"--dataset={data}/labels.csv", "--precision=float32"]
    again = command("eval", *flags, "--json").json()
    assert again == pytest.approx({name: results[name] for name in again}, rel=1e-3)
    model = vit_jax.load(runs[problem])
    assert (model.problem, model.labels) == (problem, tuple(TARGETS[problem]))
    if problem == "regression":
        row = read_table(data / "labels.csv")[-1]
        price, tiny = np.asarray(model(model.preprocess(data / row["file"])))[0]
        assert price == pytest.approx(float(row["price"]), abs=2e4)
        assert tiny == pytest.approx(float(row["tiny"]), abs=4e-5)


@pytest.mark.slow
def test_two_hosts_choose_calibrate_and_score_as_eval_does(command, backbone, tmp_path):
    keys = [f"pretrained={backbone}", "keep_best=mean_ap", "sharding=fsdp", "precision=float32"]
    flags = [*PROBE, *write_table(tmp_path, "multi_label"), *(f"--config.{x}" for x in keys)]
    for host in two_hosts(*flags, f"--workdir={tmp_path}/run"):
        finish(host)
    flags = [f"--dataset={tmp_path}/labels.csv", "--json", "--precision=float32"]
    results = read_results(tmp_path / "run")
    for model, prefix in (("run", ""), ("run/best", "best/")):
        again = command("eval", f"--model={tmp_path / model}", *flags).json()
        for name in MultiLabel.score_names:
            assert again[name] == pytest.approx(results[prefix + name], abs=1e-4)


def test_a_regression_resumes_bit_for_bit(command, runs, tmp_path):
    stored = runs["regression"]
    workdir = shutil.copytree(stored, tmp_path / "run")
    shutil.rmtree(workdir / "checkpoints/60")
    (workdir / "results.json").unlink()
    keys = json.loads((workdir / "config.json").read_text())
    flags = [
        f"--config.{x}={keys[x]}"
        for x in ("dataset", "problem", "label_column", "total_steps", "base_lr")
    ]
    assert "after step 56" in command(*TINY_RUN, *flags, f"--workdir={workdir}").err
    np.testing.assert_equal(params_of(workdir), params_of(stored))


def test_a_model_is_not_scored_on_another_problem(command, runs, colours):
    outcome = command("eval", f"--model={runs['multi_label']}", f"--dataset={colours}")
    assert "multi_label" in outcome.refusal()


@pytest.mark.parametrize(
    ("flag", "cause"),
    [
        ("problem=regression", "needs a table"),
        ("label_column=x", "label_column would have no effect"),
    ],
)
def test_class_folders_refuse_a_tables_keys(train, flag, cause):
    assert cause in train(f"--config.{flag}").refusal()


def test_a_sweep_of_a_regression_compares_r2(command, backbone, tmp_path):
    flags = [*write_table(tmp_path, "regression"), f"--config.pretrained={backbone}"]
    outcome = command(
        *PROBE, *flags, "--config.sweep=base_lr=1e-9,3e-2", f"--workdir={tmp_path}/run"
    )
    results = read_results(tmp_path / "run")
    assert results["selected"] == {"base_lr": 0.03}
    assert results["trials"][0]["validation_r2"] < 0.01 < results["trials"][1]["validation_r2"]
    assert f"Test r2 {results['r2']:.4f}" in outcome.out


def test_sequences_may_have_rows_as_labels(backbone, tmp_path):
    rng = np.random.default_rng(0)
    on = rng.integers(2, size=(60, 3))
    pairs = [((200 * x + rng.integers(40, size=(8, 8, 3))).astype(np.uint8), x) for x in on]
    keys = {"pretrained": str(backbone), "batch": 8, "total_steps": 40, "base_lr": 0.03}
    results = vit_jax.train("finetune:linear", tmp_path / "a", keys, data={"train": pairs})
    assert results["mean_ap"] > 0.9
    for label, cause in [([0, 0.5, 1], "problem=regression"), ([0, 1], "one length")]:
        with pytest.raises(UserError, match=cause):
            data = {"train": [*pairs, (pairs[0][0], label)]}
            vit_jax.train("finetune:linear", tmp_path / "b", keys, data=data)


def split_of(labels, groups=None):
    def read(index):
        return np.zeros((4, 4, 3), np.uint8), labels[index]

    return Split("train", len(labels), read, "", read_label=labels.__getitem__, groups=groups)


def task_of(kind, classes):
    return kind(tiny_vit(num_classes=classes), Preprocessing((4, 4)), range(classes))


def test_class_weights_are_scikit_learns_and_weigh_the_loss():
    from sklearn.utils.class_weight import compute_class_weight

    labels = np.array([0] * 12 + [1] * 3 + [2])
    task, chances = balanced(task_of(SingleLabel, 3), split_of(labels), "weights")
    expected = compute_class_weight("balanced", classes=np.arange(3), y=labels)
    assert chances is None
    logits = np.random.default_rng(0).normal(size=(16, 3))
    plain = -special.log_softmax(logits, axis=1)[np.arange(16), labels]
    np.testing.assert_allclose(
        task._losses(logits, np.eye(3)[labels]), plain * expected[labels], 1e-5
    )


def test_logit_adjustment_leaves_a_blind_model_with_no_favourite_class(backbone, tmp_path):
    rng = np.random.default_rng(0)
    noise = [rng.integers(256, size=(8, 8, 3), dtype=np.uint8) for _ in range(220)]
    pairs = [(image, int(n % 10 == 0)) for n, image in enumerate(noise)]
    keys = {"pretrained": str(backbone), "batch": 50, "total_steps": 20, "base_lr": 0.01}
    keys |= {"probe_images": 200, "class_balance": "logits", "calibrate": False}
    vit_jax.train("finetune:linear", tmp_path, keys, data={"train": pairs[20:], "test": pairs[:20]})
    model = vit_jax.load(tmp_path)
    logits = np.asarray(model(model.preprocess(noise)))
    assert abs(np.mean(logits[:, 0] - logits[:, 1])) < 0.3  # The sizes alone would give 2.2.
    with pytest.raises(UserError, match="one label for each image"):
        balanced(task_of(MultiLabel, 2), split_of(np.eye(2)), "logits")


def test_balanced_sampling_draws_each_class_alike_and_resumes():
    split = split_of(np.array([0] * 90 + [1] * 9 + [2]))
    _, chances = balanced(task_of(SingleLabel, 3), split, "sampling")
    loader = Loader(split, Preprocessing((4, 4)), chances=chances)

    def labels(steps):
        batches = loader.training(100, ImageSettings(augment="none"), 0, steps)
        return np.concatenate([batch.arrays["label"] for batch in batches])

    whole = labels(range(9))
    np.testing.assert_allclose(np.bincount(whole), 300, atol=45)
    np.testing.assert_array_equal(labels(range(4, 9)), whole[400:])
    drawn = [*loader.drawn(100, 0, range(9), AugmentSettings())]
    np.testing.assert_array_equal(np.array(split.labels())[drawn], whole)


def test_a_rare_label_is_weighed_up_and_a_regression_has_no_balance():
    labels = np.float32([[1, 0]] * 8 + [[1, 1], [0, 0]])
    weights, chances = task_of(MultiLabel, 2).balancing(labels)
    np.testing.assert_allclose(weights, [1 / 9, 9])
    np.testing.assert_allclose(chances, [1 / 9] * 8 + [1, 1 / 9])
    with pytest.raises(UserError, match="no classes"):
        balanced(task_of(Regression, 2), split_of(labels), "sampling")


@pytest.mark.parametrize("kind", [SingleLabel, MultiLabel, Regression])
def test_calibration_finds_the_honest_outputs_again(kind):
    rng = np.random.default_rng(0)
    honest = rng.normal(0, 2, (20_000, 3)) + (kind is not SingleLabel) * np.array([-3, -1, 0])
    labels = {
        SingleLabel: (honest + rng.gumbel(size=honest.shape)).argmax(axis=1),
        MultiLabel: 1.0 * (rng.random(honest.shape) < special.expit(honest)),
        Regression: honest + rng.normal(size=honest.shape),
    }[kind]
    timid = (honest - honest.mean(axis=0)) / 4 + honest.mean(axis=0) * (kind is not SingleLabel)
    scaling = task_of(kind, 3).calibrated(timid, labels, 0)
    assert np.abs(scaling.applied(timid) - honest).mean() < 0.06
    both = Scaling.of([1, 2, 3], 5).then(scaling)
    np.testing.assert_allclose(
        both.applied(timid), scaling.applied(timid * [1, 2, 3] + 5), atol=1e-4
    )


def test_calibration_sets_aside_a_tenth_or_what_a_small_set_can_spare():
    sizes = (39, 40, 100, 1000, 10**6)
    assert [*map(images_to_set_aside, sizes)] == [0, 8, 16, 100, 512]


def test_a_model_that_knows_its_training_images_by_heart_is_not_made_surer(command, tmp_path):
    """The labels are random, so the best that any temperature gives is the loss of guessing."""
    data, run = write(tmp_path / "data", range(400)), tmp_path / "run"
    flags = f"--config.dataset={data}", f"--workdir={run}", "--config.calibrate"
    assert command(*MEMORISING, *flags).status == 0
    assert read_metrics(run)[-1]["train_loss"] < np.log(4) / 2
    assert read_results(run)["loss"] < 1.1 * np.log(4)


def test_a_target_that_float32_cannot_hold_is_refused():
    labels = np.float32([[n, 1.7e9 + 10 * n] for n in range(20)])
    with pytest.raises(UserError, match="Target number 2 is constant, or"):
        task_of(Regression, 2).fitted(split_of(labels), can_scale=True)


def test_the_outputs_of_hosts_are_joined_even_if_one_has_none():
    scorer, rows = task_of(Regression, 1).scorer(["age"]), [[1.0], [2.0], [4.0]]
    totals = [[rows[:1], rows[:1]], [[], []], [rows[1:], [[2.0], [1.0]]]]
    assert scorer.metrics(totals, 3)["mae"] == 1


def test_eval_reads_an_objectives_table_as_its_run_did(command, tmp_path):
    class Priced(vit_jax.Objective):
        def outputs(self, classes):
            return ("guess",)

        def losses(self, model, batch, key):
            return {"size": (model(batch.images)[:, 0] - 1) ** 2}

        def scores(self, model, batch):
            return {"price": batch.labels[:, 0]}

    vit_jax.register("priced", Priced())
    flags = [*write_table(tmp_path, "regression"), "--config.task=priced", "--config.total_steps=2"]
    assert command(*TINY_RUN, *flags, f"--workdir={tmp_path}/run").status == 0
    again = command("eval", f"--model={tmp_path}/run", f"--dataset={tmp_path}/labels.csv", "--json")
    assert again.json()["price"] == read_results(tmp_path / "run")["price"] > 2e5


def test_calibration_keeps_clear_of_the_images_and_groups_that_were_drawn():
    train = split_of(np.arange(1000), groups=np.arange(1000) // 10)
    assert never_drawn(train, range(5, 600, 10)).labels() == [*range(600, 1000)]


def test_calibration_changes_the_probabilities_alone(train, backbone, colours, command, tmp_path):
    colours = shutil.copytree(colours, tmp_path / "data")
    colour_folders(colours / "val", 20, seed=2)

    keys = f"--config.pretrained={backbone}", f"--config.dataset={colours}"

    def fit(name, *flags):
        shutil.rmtree(train.workdir, ignore_errors=True)
        assert train(*keys, *flags, recipe=PROBE).status == 0
        return train.workdir.rename(tmp_path / name)

    plain, tuned = fit("plain", "--noconfig.calibrate"), fit("tuned")
    assert "calibrated on 60 images of validation" in (tuned / "train.log").read_text()
    before, after = read_results(plain), read_results(tuned)
    assert after["top1"] == before["top1"] == 1
    assert after["calibration_error"] < 0.05 < 0.2 < before["calibration_error"]
    again = command("eval", f"--model={tuned}", f"--dataset={colours}", "--json").json()
    assert again["loss"] == pytest.approx(after["loss"], abs=5e-3)

    plain.rename(train.workdir)  # As a run that began before its recipe had the key.
    assert train(*keys, recipe=PROBE).status == 0
    assert read_results(train.workdir) == before
