import fcntl
import json
import shutil

import numpy as np
import pytest
from PIL import Image

import vit_jax
from tests.samples import (
    TINY_RUN,
    colour_folders,
    finish,
    google_arrays,
    launch,
    params_of,
    read_metrics,
    read_results,
    save_npz,
    tiny_vit,
)
from vit_jax import models
from vit_jax.checkpoints.saved import SavedRun
from vit_jax.training import loop


def test_the_workdir(trained, colours, command):
    results, rows = read_results(trained), read_metrics(trained)
    assert (results["examples"], results["top1"]) == (21, 1)
    assert results["train_images_per_second"] > 0
    evaluated = command(
        "eval", f"--model={trained}", f"--dataset={colours}", "--json", "--precision=float32"
    ).json()
    assert evaluated == pytest.approx({name: results[name] for name in evaluated}, abs=1e-5)

    assert [row["step"] for row in rows] == [1, 2, 4, 6, 8, 10, 12]
    assert rows[0]["train_loss"] == pytest.approx(np.log(3))
    upstream = {"train_loss", "accuracy_test", "lr", "img_sec_core_train", "img_sec_core_test"}
    assert upstream <= rows[-1].keys()
    assert 0 < results["train_data_wait_fraction"] < 1
    assert rows[-1]["images_per_second"] > 0 < rows[-1]["data_wait_fraction"]
    assert "waiting for data" in (trained / "train.log").read_text()
    assert json.loads((trained / "config.json").read_text())["pp"]["crop"] == 16
    assert "Precision: float32. Attention kernel: xla." in (trained / "train.log").read_text()
    assert b"accuracy_test" in next(trained.glob("events.out.tfevents.*")).read_bytes()
    assert Image.open(trained / "curves.png").width > 500
    assert SavedRun(trained).steps() == [8, 12]


@pytest.mark.parametrize("interrupted_at", [8, 10, 12])
def test_an_interrupted_run_ends_as_an_unbroken_one(train, trained, monkeypatch, interrupted_at):
    report = loop.Trainer._report

    def interrupt(self, step, scalars):
        if step == interrupted_at:
            raise KeyboardInterrupt
        report(self, step, scalars)

    with monkeypatch.context() as patch:
        patch.setattr(loop.Trainer, "_report", interrupt)
        assert train().status == 130
    with (train.workdir / "metrics.jsonl").open("a") as metrics:
        metrics.write('{"step": 1')
    assert "Resuming after step" in train("--config.prefetch=0").err

    np.testing.assert_equal(params_of(train.workdir), params_of(trained))
    ours, theirs = (
        [(row["step"], row["train_loss"]) for row in read_metrics(path)]
        for path in (train.workdir, trained)
    )
    assert ours == theirs
    assert read_results(train.workdir)["loss"] == read_results(trained)["loss"]


@pytest.mark.slow
def test_a_run_resumes_with_other_speed_settings(train, trained):
    shutil.copytree(trained, train.workdir)
    shutil.rmtree(train.workdir / "checkpoints" / "12")
    keys = ["remat=True", "scan_layers=True", "cache_mb=0", "profile_steps=2", "pp.full_decode"]
    assert "Resuming after step 8" in train(*(f"--config.{key}" for key in keys)).err
    assert read_results(train.workdir)["loss"] == pytest.approx(read_results(trained)["loss"], 1e-3)
    assert vit_jax.load(train.workdir).module == vit_jax.load(trained).module
    assert any(train.workdir.glob("plugins/profile/*/*.xplane.pb"))


def test_a_finished_run_is_left_alone_and_another_is_refused(train, trained):
    shutil.copytree(trained, train.workdir)
    assert "top1 1.0000" in train().err
    assert "base_lr was 0.03 and is now 0.1" in train("--config.base_lr=0.1").refusal()
    for name in ("config.json", "metrics.jsonl", "results.json"):
        assert (train.workdir / name).read_text() == (trained / name).read_text()
    (train.workdir / "results.json").unlink()
    assert train().status == 0
    assert read_results(train.workdir) == read_results(trained)
    assert read_metrics(train.workdir) == read_metrics(trained)


@pytest.mark.parametrize("name", ["config.json", "checkpoint_100"])
def test_a_folder_of_other_work_is_refused(train, name):
    train.workdir.mkdir()
    (train.workdir / name).write_text("{}")
    assert "holds other work" in train().refusal()
    assert [path.name for path in train.workdir.iterdir()] == [name]


def test_unreadable_images_are_skipped_and_changed_data_is_refused(train, colours, tmp_path):
    data = shutil.copytree(colours, tmp_path / "data")
    for split in ("train", "test"):
        (data / split / "red" / "empty.jpg").touch()
    outcome = train(f"--config.dataset={data}")
    assert outcome.err.count(f"{data}/train/red/empty.jpg") == 1
    results = read_results(train.workdir)
    assert (results["train_images_skipped"], results["skipped"], results["examples"]) == (1, 1, 21)

    (data / "train" / "red" / "0.png").unlink()
    assert "have changed" in train(f"--config.dataset={data}").refusal()


def test_a_split_with_no_readable_image_is_refused(train, colours, tmp_path):
    data = shutil.copytree(colours, tmp_path / "data")
    for path in (data / "train").glob("*/*"):
        path.write_text("Not an image")
    assert "None of the first 16 images in train" in train(f"--config.dataset={data}").refusal()


def test_a_batch_with_no_readable_image_has_no_loss(train, tmp_path):
    data = colour_folders(tmp_path / "data", 1)
    (data / "red" / "0.png").write_bytes(b"")
    flags = ["--config.batch=1", "--config.progress_every=1", "--config.total_steps=3"]
    outcome = train(f"--config.dataset={data}", "--config.pp.test=all", *flags)
    assert "the model was trained on 3 of them" in outcome.err
    assert sum("train_loss" in row for row in read_metrics(train.workdir)) == 2


def test_a_second_process_is_refused(train):
    train.workdir.mkdir()
    with (train.workdir / ".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        assert "Another process" in train().refusal()
    assert not (train.workdir / "config.json").exists()


def test_divergence_keeps_the_last_good_checkpoint(train):
    outcome = train("--config.base_lr=1e30", "--config.checkpoint_every=1")
    assert "not finite" in outcome.refusal()
    assert "checkpoint of step 1 is kept" in outcome.refusal()
    assert np.isfinite(vit_jax.load(train.workdir)(np.ones((1, 16, 16, 3), np.float32))).all()
    assert not (train.workdir / "results.json").exists()


@pytest.mark.slow
def test_one_device_and_four_agree_and_count_each_image_once(train, tmp_path):
    data = colour_folders(tmp_path / "data" / "train", 9).parent
    (data / "train" / "red" / "empty.png").touch()
    colour_folders(data / "test", 334, seed=1)
    shutil.copy(data / "test" / "red" / "0.png", data / "test" / "blue" / "mislabelled.png")
    flags = [
        f"--config.dataset={data}",
        "--config.optimizer=sgd",
        "--config.optim_dtype=float32",
        "--config.model.transformer.dropout_rate=0",
        "--config.batch_eval=50",
    ]
    assert train(*flags).status == 0

    arguments = [*TINY_RUN, *flags, f"--workdir={tmp_path}/four"]
    refusal = finish(launch(*arguments, "--config.batch=6", devices=4), status=1)
    assert refusal.startswith("Error: A batch of 6 can't be shared among 4")
    assert "Devices: 4 x cpu" in finish(launch(*arguments, "--config.accum_steps=2", devices=4))

    one, four = params_of(train.workdir), params_of(tmp_path / "four")
    for name, array in one.items():
        np.testing.assert_allclose(four[name], array, atol=1e-6)
    for workdir in (train.workdir, tmp_path / "four"):
        results = read_results(workdir)
        assert (results["examples"], results["top1"]) == (1003, 1002 / 1003)


@pytest.mark.slow
def test_pretrained_replaces_a_recipes_model_and_keeps_its_meaning(train, tmp_path):
    module = tiny_vit(representation_size=5, num_classes=21)
    arrays = google_arrays(module) | {"head/kernel": np.zeros((5, 21))}
    path = save_npz(tmp_path / "w.npz", arrays)
    recipe = ["--config=vit:l16,imagenet2012", "--config.batch=8", "--config.total_steps=30"]
    flags = [f"--config.pretrained={path}", "--config.pp.crop=24", "--config.warmup_steps=2"]
    assert train(*flags, "--config.precision=bfloat16", recipe=recipe).status == 0

    model = vit_jax.load(train.workdir)
    assert model.module == tiny_vit(image_size=24)
    assert model.labels == ("blue", "green", "red")
    assert model.preprocessing == vit_jax.load(path, image_size=24).preprocessing
    log = (train.workdir / "train.log").read_text()
    for line in ("from 2x2 to 3x3", "Dropped pre_logits", "Precision: bfloat16", "48 images"):
        assert line in log
    rows = read_metrics(train.workdir)
    assert rows[-1]["train_loss"] < rows[0]["train_loss"]


def test_fine_tuning_keeps_a_head_that_has_the_datas_classes(train, trained, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(trained, "first")
    recipe = ["--config=finetune", "--config.batch=8", "--config.epochs=0.4"]
    assert "Kept the head" in train("--config.pretrained=first", recipe=recipe).err
    shutil.rmtree("first")  # Resuming does not need it.
    assert train("--config.pretrained=first", recipe=recipe).status == 0
    rows = read_metrics(train.workdir)
    assert rows[0]["train_loss"] < 0.5
    assert rows[-1]["step"] == 3


def test_augreg_finds_its_file_and_checks_the_architecture(train, tmp_path):
    save_npz(tmp_path / "Ti_16-mine.npz", google_arrays(tiny_vit()))
    recipe = ["--config=augreg:Ti_16-mine", f"--config.pretrained_dir={tmp_path}"]
    assert "Ti_16-mine.npz: its arrays do not fit" in train(recipe=recipe).refusal()


def test_upstreams_recipe_finds_its_file_by_the_models_name(train, tmp_path):
    save_npz(tmp_path / "testing.npz", google_arrays(models.get_model("testing", image_size=32)))
    recipe = ["--config=vit:testing,cifar10", f"--config.pretrained_dir={tmp_path}"]
    flags = ["--config.batch=8", "--config.total_steps=2", "--config.pp.crop=16"]
    assert train(*flags, "--config.pp.resize=20", recipe=recipe).status == 0
    model = vit_jax.load(train.workdir)
    assert (model.module.dropout_rate, model.preprocessing.crop_fraction) == (0.1, 1)


@pytest.mark.slow
def test_the_demo_learns(command, tmp_path):
    assert command("--config=demo", f"--workdir={tmp_path}", "--config.epochs=6").status == 0
    assert read_results(tmp_path)["top1"] > 0.6
