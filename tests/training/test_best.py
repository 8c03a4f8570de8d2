"""`keep_best`, early stopping, and knowing a run's images again."""

import os
import shutil
import signal

import numpy as np
import pytest
from PIL import Image

import vit_jax
from tests.checkpoints.files import flip_a_value
from tests.samples import colour_folders, params_of, read_metrics, read_results
from vit_jax.checkpoints.saved import SavedRun
from vit_jax.data import sample_hashes
from vit_jax.data.layouts.class_folders.folders import FolderDataset
from vit_jax.splits.holdout import last_part
from vit_jax.splits.owner import SplitOwner
from vit_jax.training import loop
from vit_jax.visualize import examples

pytestmark = pytest.mark.slow

KEEP = ["--config.keep_best=loss", "--config.eval_every=2"]


@pytest.fixture
def data(colours, tmp_path):
    return shutil.copytree(colours, tmp_path / "data")


def swap(first, second):
    first.rename(first.with_name("swapping"))
    second.rename(first)
    first.with_name("swapping").rename(second)


def misleading(data):
    """With a validation split on which learning the training labels makes things worse."""
    colour_folders(data / "val", 7, seed=2)
    swap(data / "val/red", data / "val/blue")
    return f"--config.dataset={data}"


def test_the_best_step_is_chosen_on_validation_whatever_the_test_labels(train, data, command):
    assert train(misleading(data), *KEEP).status == 0
    results, best = read_results(train.workdir), train.workdir / "best"
    scores = {
        x["step"]: x["validation_loss"]
        for x in read_metrics(train.workdir)
        if "validation_loss" in x
    }
    assert [*scores] == [2, 4, 6, 8, 10, 12]
    assert results["best_step"] == min(scores, key=scores.get) < 12
    assert SavedRun(best).steps() == [results["best_step"]]
    flags = ["eval", f"--model={best}", f"--dataset={data}", "--json", "--precision=float32"]
    assert command(*flags).json()["loss"] == pytest.approx(results["best/loss"], abs=1e-5)
    on_validation = command(*flags, "--split=val").json()["loss"]
    assert on_validation == pytest.approx(results["best_validation_loss"], abs=1e-5)

    chosen = params_of(best)
    flip_a_value(best / "checkpoints" / str(results["best_step"]), "params")
    for outcome in (command(*flags), train(f"--config.dataset={data}", *KEEP)):
        assert f"best/checkpoints/{results['best_step']} is damaged" in outcome.refusal()
    shutil.rmtree(train.workdir)
    swap(data / "test/red", data / "test/green")
    assert train(f"--config.dataset={data}", *KEEP).status == 0
    assert read_results(train.workdir)["top1"] < results["top1"]
    assert read_results(train.workdir)["best_step"] == results["best_step"]
    np.testing.assert_equal(params_of(best), chosen)


def test_a_step_replaces_the_start_only_if_it_wins_enough_resamples(train, monkeypatch):
    flags = "--config.keep_best=top1", "--config.restore_best", "--config.validate_every=12"
    chosen = []
    for confidence in (0.75, 0.8):
        start_and_end = iter([[0.5] * 4, [0.6, 0.6, 0.6, 0.4]])
        monkeypatch.setattr(
            "vit_jax.training.best.resampled_scores", lambda _, x=start_and_end: {"top1": next(x)}
        )
        assert train(*flags, f"--config.best_confidence={confidence}").status == 0
        chosen.append(read_results(train.workdir)["best_step"])
        shutil.rmtree(train.workdir)
    assert chosen == [12, 0]


def test_a_run_out_of_patience_ends_and_stays_ended(train, data, monkeypatch):
    flags = [misleading(data), *KEEP, "--config.patience=2"]

    def crash(*_):
        raise OSError("A crash.")

    with monkeypatch.context() as patch:
        patch.setattr(loop.Trainer, "_results", crash)
        assert train(*flags).status == 1
    assert train(*flags).status == 0
    results = read_results(train.workdir)
    assert results["stopped_at_step"] == results["best_step"] + 4 < 12
    assert train(*flags).status == 0
    assert read_results(train.workdir) == results
    assert read_metrics(train.workdir)[-1]["step"] == SavedRun(train.workdir).steps()[-1]


def test_with_no_validation_split_a_part_of_training_is_set_aside(train, command, tmp_path):
    data = colour_folders(tmp_path / "data", 20)
    outcome = train(f"--config.dataset={data}", "--config.keep_best=macro_f1")
    assert "49 images in train, less its last tenth" in outcome.err
    assert "5 images in the last tenth of train" in outcome.err
    scored = [x["step"] for x in read_metrics(train.workdir) if "validation_macro_f1" in x]
    assert scored == [7, 12]  # An epoch, since `eval_every` is past the end.
    flags = [f"--model={train.workdir}/best", f"--dataset={data}", "--json"]
    assert command("eval", *flags).json()["examples"] == 6


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["keep_best=accuracy"], "one of top1"),
        (["keep_best=top1", "pp.validation=test"], "has images of test"),
        (["keep_best=top1", "pp.test=train[:50%]"], "sway the choice"),
        (["patience=2"], "keep_best is not set"),
        (["keep_best=top1", "seeds=0,1"], "keep_best"),
        (["sweep=label_column=a,b"], "can't be swept"),
    ],
)
def test_an_unfair_or_unknown_choice_is_refused_at_once(train, flags, cause):
    assert cause in train(*(f"--config.{x}" for x in flags)).refusal()
    assert not train.workdir.exists()


@pytest.mark.slow
def test_a_run_that_begins_again_forgets_the_best_of_its_first_try(train, data):
    flags = [misleading(data), *KEEP]
    swap(data / "val/red", data / "val/blue")
    assert train(*flags).status == 0
    swap(data / "val/red", data / "val/blue")
    assert "validation images or labels have changed" in train(*flags).refusal()
    shutil.rmtree(train.workdir / "checkpoints")  # As if it was killed before it saved.
    (train.workdir / "results.json").unlink()
    assert train(*flags).status == 0
    results, rows = read_results(train.workdir), read_metrics(train.workdir)
    assert results["best_validation_loss"] == min(x.get("validation_loss", 99) for x in rows)
    assert SavedRun(train.workdir / "best").steps() == [results["best_step"]]


def test_another_run_called_best_is_left_alone(train, trained):
    shutil.copytree(trained, train.workdir / "best")
    assert "holds other work" in train(*KEEP).refusal()
    assert SavedRun(train.workdir / "best").steps() == SavedRun(trained).steps()


def test_two_swapped_classes_of_many_are_seen_when_a_part_is_set_aside(tmp_path):
    colour_folders(tmp_path, 12, colours={x: (30 * n + 20,) * 3 for n, x in enumerate("abcdef")})
    owner = SplitOwner(dataset := FolderDataset(tmp_path))
    train, _ = owner.separate(dataset.split("train"), dataset.split("test"))
    train, validation = owner.set_aside(train, 10)
    for split in (train, validation):
        assert split.class_sizes == tuple(np.bincount(split.labels(), minlength=6))
    marks = sample_hashes.hash_sample(train)
    assert not sample_hashes.has_changed(train, marks)
    swap(tmp_path / "a", tmp_path / "b")
    assert sample_hashes.has_changed(train, marks)


def test_a_group_is_never_on_both_sides_of_validation():
    groups = np.random.default_rng(0).integers(30, size=200)
    aside = last_part(200, 20, groups)
    assert not {*groups[aside]} & {*groups[~aside]}
    assert 20 <= aside.sum() < 35


def test_a_tables_groups_hold_through_slices_and_eval(train, command, tmp_path):
    data = colour_folders(tmp_path / "data", 20)
    files = sorted(data.glob("*/*.png"))
    rows = [f"{x.relative_to(data)},{x.parent.name},{n // 4}\n" for n, x in enumerate(files)]
    (data / "t.csv").write_text("file,colour,owner\n" + "".join(rows))
    flags = [f"--config.dataset={data}/t.csv", "--config.group_column=owner"]
    slices = ["--config.pp.train=train[:50%]", "--config.pp.validation=train[50%:]", *KEEP]
    assert "out of validation" in train(*flags, *slices, "--dry_run").err
    assert train(*flags).status == 0
    scores = command("eval", f"--model={train.workdir}", f"--dataset={data}/t.csv", "--json").json()
    assert scores["examples"] == read_results(train.workdir)["examples"] == 12


@pytest.mark.parametrize("presses", [1, 2])
def test_ctrl_c_saves_and_a_second_stops_at_once(train, trained, monkeypatch, presses):
    report, before = loop.Trainer._report, signal.signal(signal.SIGINT, signal.default_int_handler)

    def press(self, step, scalars):
        report(self, step, scalars)
        for _ in range(presses * (step == 6)):
            os.kill(os.getpid(), signal.SIGINT)

    with monkeypatch.context() as patch:
        patch.setattr(loop.Trainer, "_report", press)
        outcome = train()
    assert signal.signal(signal.SIGINT, before) is signal.default_int_handler
    assert (outcome.status, "Saved step 7" in outcome.err) == (130, presses == 1)
    assert SavedRun(train.workdir).steps()[-1] == (7 if presses == 1 else 4)
    assert train().status == 0
    np.testing.assert_equal(params_of(train.workdir), params_of(trained))


def test_a_resume_sees_swapped_classes_and_allows_a_mended_file(train, data):
    flag = f"--config.dataset={data}"
    assert train(flag).status == 0
    swap(data / "train/red", data / "train/green")
    assert "have changed since it began" in train(flag).refusal()
    swap(data / "train/red", data / "train/green")
    Image.new("RGB", (8, 8), "red").save(data / "train/red/3.png")
    assert train(flag).status == 0


def test_eval_knows_the_training_images_in_a_moved_and_changed_folder(train, command, tmp_path):
    data = colour_folders(tmp_path / "data", 20)
    assert train(f"--config.dataset={data}").status == 0
    moved, model = data.rename(tmp_path / "moved"), f"--model={train.workdir}"
    assert command("eval", model, f"--dataset={moved}", "--json").json()["examples"] == 6
    (moved / "red/0.png").rename(moved / "red/renamed.png")
    shutil.rmtree(moved / "green")
    assert "would flatter the score" in command("eval", model, f"--dataset={moved}").refusal()
    others = colour_folders(data.with_name("others"), 20, seed=5)  # With the same names.
    assert command("eval", model, f"--dataset={others}", "--json").json()["examples"] == 60


def test_the_dry_run_shows_the_counts_the_examples_and_shared_images(train, data, tmp_path):
    shutil.copy(data / "train/red/5.png", data / "test/blue/copy.png")
    outcome = train(f"--config.dataset={data}", "--dry_run", f"--sheet={tmp_path}/sheet.png")
    assert ["blue", "16", "8"] in [line.split() for line in outcome.err.splitlines()]
    assert "left out as copies of scored ones: 1\n" in outcome.out
    assert f"such as {data}/train/red/5.png" in outcome.err
    sheet = np.asarray(Image.open(tmp_path / "sheet.png")).astype(int)
    shares = [(sheet[..., x] - np.delete(sheet, x, -1).max(-1) > 100).mean() for x in range(3)]
    assert min(shares) > 0.1
    assert not train.workdir.exists()


def test_the_sheet_shows_each_objects_mask():
    masks = np.zeros((2, 16, 16), bool)
    masks[0, 4:8, 3:12] = masks[1] = True  # The second slot is padding.
    example = {"image": np.zeros((16, 16, 3), np.uint8), "labels": np.array([1, -1])}
    example |= {"boxes": np.array([[0.0, 0, 15, 15]] * 2), "masks": np.packbits(masks, axis=-1)}
    caption, pixels = examples._scene(example, ["ant", "bee"])
    assert caption == "bee"
    np.testing.assert_array_equal(pixels.any(-1)[1:-1, 1:-1], masks[0, 1:-1, 1:-1])


def test_a_class_name_that_is_not_utf8_is_shown_with_escapes(train, command, data, tmp_path):
    for split in ("train", "test"):
        (data / split / "red").rename(data / split / os.fsdecode(b"r\xe9d"))
    assert train(f"--config.dataset={data}").status == 0
    swap(data / "test/blue", data / "test/green")
    outcome = command(
        "eval", f"--model={train.workdir}", f"--dataset={data}", f"--out={tmp_path}/out"
    )
    assert outcome.status == 0
    assert "r\\udce9d" in (tmp_path / "out/classes.csv").read_text()
    assert os.fsencode(vit_jax.load(train.workdir).labels[2]) == b"r\xe9d"
