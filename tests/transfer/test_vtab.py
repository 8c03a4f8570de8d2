"""VTAB from the command line."""

import csv
import re
import shutil
import statistics

import numpy as np
import pytest
import tensorflow_datasets as tfds

import vit_jax
from tests import vtab_stand_ins
from tests.samples import flags_of, list_folder, read_results, settings_of
from vit_jax import cli
from vit_jax.config.preprocessing import Preprocessing
from vit_jax.transfer import vtab, vtab_report
from vit_jax.transfer.vtab_sources import open_task
from vit_jax.transfer.vtab_survey import survey
from vit_jax.transfer.vtab_tasks import TASKS

pytestmark = pytest.mark.slow


def arguments(backbone, data, out, method="linear", **keys):
    keys = {"tasks": "cifar100", "batch": 8, "total_steps": 10, "precision": "float32"} | keys
    flags = flags_of(pretrained=backbone, dataset=data, **keys)
    return [f"--config=vtab:{method}", f"--workdir={out}", *flags]


@pytest.fixture
def root(tmp_path):
    return list_folder(tmp_path / "data" / "CIFAR-100").parent


SWEEP = {"sweep": "base_lr=0,0.1", "seeds": "3,1"}


@pytest.fixture(scope="module")
def finished(backbone, tmp_path_factory):
    folder = tmp_path_factory.mktemp("vtab")
    list_folder(folder / "data" / "cifar")
    assert cli.run(arguments(backbone, folder / "data", folder / "run", **SWEEP)) == 0
    return folder / "run"


def test_the_report(finished, backbone, command):
    results = read_results(finished)
    task = results["tasks"]["cifar"]
    assert (task["selected"], task["top1"], task["examples"]) == ({"base_lr": 0.1}, 1, 12)
    assert [x["validation_top1"] for x in task["trials"]] == [pytest.approx(1 / 3), 1]
    assert [x["seed"] for x in task["tests"]] == results["seeds"] == [3, 1]
    assert task["tests"][0]["loss"] != task["tests"][1]["loss"]
    assert [x["images"] for x in task["splits"].values()] == [24, 9, 33, 12]
    assert (results["checkpoint"], task["preprocessing"]["size"]) == (str(backbone), [16, 16])
    assert not (results["complete"] or any(results["means"].values()))
    (row,) = csv.DictReader((finished / "results.csv").read_text().splitlines())
    assert (row["name"], row["top1"], row["official_splits"]) == ("cifar", "1.0", "False")
    assert (finished / "results.png").read_bytes().startswith(b"\x89PNG")

    log = (finished / "train.log").read_text()
    assert log.index("cifar  ready") < log.index("not the official 800") < log.index("Trial 1")
    assert log.count("Prepared the training step") == 1
    counts = [line.split()[-4] for line in log.splitlines() if "Computing the features" in line]
    assert counts == ["24", "9", "12"]
    assert [*finished.glob("**/checkpoints/*")] == [*finished.glob("cifar/seed?/checkpoints/10")]

    flags = [f"--dataset={finished}/../data/cifar", "--precision=float32", "--json"]
    assert f"{finished}/cifar/seed1" in command("eval", f"--model={finished}", *flags).refusal()
    scores = command("eval", f"--model={finished}/cifar/seed3", *flags).json()
    assert scores["loss"] == pytest.approx(task["tests"][0]["loss"], abs=1e-5)


def test_test_labels_change_the_score_and_not_the_choice(finished, backbone, root, command):
    path = root / "CIFAR-100" / "test.txt"
    # Now the untrained head, which always answers 0, would be the best on the test split.
    path.write_text(path.read_text().replace(" 1\n", " 0\n").replace(" 2\n", " 0\n"))
    assert command(*arguments(backbone, root, root.parent / "run", **SWEEP)).status == 0
    ours, clean = (read_results(x)["tasks"]["cifar"] for x in (root.parent / "run", finished))
    assert ours["top1"] == pytest.approx(1 / 3)
    assert (ours["selected"], ours["trials"]) == (clean["selected"], clean["trials"])
    assert [name for name, x in ours["splits"].items() if x != clean["splits"][name]] == ["test"]


def test_a_task_that_fails_loses_no_other(backbone, root, command, tmp_path):
    for name in ("caltech101", "dtd", "svhn", "eurosat"):
        list_folder(root / name)
    (root / "test.txt").write_text("A stray file.")
    (root / "caltech101/images/test set/4.png").write_bytes(b"broken")
    (root / "svhn/images/val200 set/0.png").unlink()
    run = tmp_path / "run"
    (run / "eurosat").mkdir(parents=True)
    (run / "eurosat/results.json").write_text('{"top1": 0.5}')
    keys = {"sweep": "", "keep_models": False}
    tasks = "caltech,cifar,svhn,kitti,eurosat"
    outcome = command(*arguments(backbone, root, run, tasks=tasks, **keys))
    assert "No score for" in outcome.refusal()
    assert outcome.err.index("kitti       missing: put train800.txt") < outcome.err.index("Task ")
    assert outcome.out.endswith("A partial suite: 1 of the 19 tasks.\n")
    failed = read_results(run)["failed"]
    assert failed.keys() == {"caltech101", "svhn", "kitti", "eurosat"}
    assert "holds other work" in failed["eurosat"]
    assert read_results(run / "eurosat") == {"top1": 0.5}
    assert f"line 5 of {root}/caltech101/test.txt" in failed["caltech101"]
    assert f"line 1 of {root}/svhn/val200.txt is missing" in failed["svhn"]
    assert not [*run.glob("**/checkpoints/*")]

    shutil.copy(root / "dtd/images/train800 set/1.png", root / "dtd/images/test set/0.png")
    outcome = command(*arguments(backbone, root, run, tasks="dtd", **keys))
    assert "such as images/train800 set/1" in outcome.err
    assert "dtd: 1 training image(s) are left out" in outcome.out
    assert (outcome.status, [*read_results(run)["tasks"]]) == (0, ["cifar", "dtd"])
    shutil.copy(root / "dtd/images/test set/1.png", root / "dtd/images/test set/0.png")
    outcome = command(*arguments(backbone, root, run, tasks="dtd", **keys))
    assert "'test' changed after" in outcome.refusal()
    assert [*read_results(run)["tasks"]] == ["cifar"]


def test_other_weights_under_the_same_name_are_refused(finished, backbone, root, command, tmp_path):
    source = shutil.copy(backbone, tmp_path / "weights.npz")
    flags = arguments(source, root, tmp_path / "run", sweep="", keep_models=False)
    assert command(*flags).status == 0
    np.savez(source, **{name: 2 * array for name, array in np.load(backbone).items()})
    assert "'weights' changed after" in command(*flags).refusal()


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"tasks": "dtd"}, "No task is ready. dtd is missing: put train800.txt"),
        ({"tasks": "resisc45", "dataset": "tfds"}, "tfds_manual_dir.*--config.download"),
        ({"dataset": "nowhere"}, "There is no folder nowhere"),
        ({"pp__test": "val200"}, "VTAB fixes the splits"),
        ({"pretrained": "nothing.npz"}, "Can't load nothing.npz"),
    ],
)
def test_mistakes_leave_no_workdir(backbone, root, command, tmp_path, keys, message):
    outcome = command(*arguments(backbone, root, tmp_path / "run"), *flags_of(**keys))
    assert re.search(message, outcome.refusal())
    assert not (tmp_path / "run").exists()


def test_the_papers_setting_and_its_limits_for_each_task(backbone, root, command, tmp_path):
    paper = settings_of("--config=vtab:paper")
    assert (paper.base_lr, paper.total_steps, paper.batch, paper.sweep) == (0.01, 2500, 512, None)
    assert (paper.optimizer, paper.pp.crop, paper.pp.augmentation) == ("sgd", 384, "resize_crop")
    fitted = {name: vtab._within_limits(task, paper).pp for name, task in TASKS.items()}
    uncropped = [name for name, pp in fitted.items() if pp.augmentation == "none"]
    assert uncropped == ["clevr_count", "clevr_dist", "dmlab", "dsprites_loc", "kitti"]
    unflipped = [name for name, pp in fitted.items() if not pp.flip]
    assert unflipped == ["dsprites_loc", "dsprites_ori", "smallnorb_azi"]

    list_folder(root / "dmlab")
    small = {"tasks": "dmlab", "pp__crop": 16, "pp__resize": 20, "warmup_steps": 1}
    flags = arguments(backbone, root, tmp_path / "run", "paper", accum_steps=1, **small)
    assert command(*flags, "--dry_run").out.endswith("Tasks: 1 ready, and 0 not\n")
    assert not (tmp_path / "run").exists()
    assert command(*flags).status == 0
    task = read_results(tmp_path / "run")["tasks"]["dmlab"]
    assert (task["trials"], task["selected"], task["preprocessing"]["augment"]) == ([], {}, "none")
    assert vit_jax.load(tmp_path / "run/dmlab/seed0").module.num_classes == 6


def test_all_19_tasks_run_from_tfds(backbone, command, tmp_path, monkeypatch):
    vtab_stand_ins.replace_downloads(monkeypatch, [task.tfds for task in TASKS.values()])
    monkeypatch.setattr(vtab_report, "draw_scores", lambda *given: given[-1].touch())
    keys = {"tasks": "all", "tfds_data_dir": tmp_path / "tfds", "sweep": "", "total_steps": 2}
    keys |= {"keep_models": False, "pp__resize_on_host": True, "batch": 2}
    flags = arguments(backbone, "tfds", tmp_path / "run", **keys)
    outcome = command(*flags, "--config.download")
    assert outcome.status == 0, outcome.err
    assert "the order of oxford_iiit_pet/4.0.0 may differ" in outcome.err
    assert outcome.out.endswith("All 19 tasks, but not on the official splits.\n")
    results = read_results(tmp_path / "run")
    scores = [task["top1"] for task in results["tasks"].values()]
    assert (len(scores), results["means"]["mean_of_19_tasks"]) == (19, statistics.fmean(scores))
    sizes = {
        name: [y["images"] for y in x["splits"].values()] for name, x in results["tasks"].items()
    }
    assert (sizes["dtd"], sizes["cifar"]) == ([20, 6, 26, 8], [18, 2, 20, 8])
    assert (sizes["eurosat"], sizes["smallnorb_ele"]) == ([12, 4, 16, 4], [20, 4, 24, 4])

    def ours_and_tfdss(name):
        task, folder = TASKS[name], keys["tfds_data_dir"]
        splits, _ = survey(task, open_task(task, settings_of(*flags)), decode=False)
        builder = tfds.builder(task.newer or task.tfds, data_dir=folder)
        decoders = {"image": tfds.decode.SkipDecoding()}
        return splits.train, builder.as_data_source("train", decoders=decoders)

    for name in ("clevr_count", "clevr_dist", "kitti", "dsprites_ori", "smallnorb_azi"):
        split, examples = ours_and_tfdss(name)
        task = TASKS[name]
        expected = [task.label_of(examples[index][task.feature]) for index in range(split.size)]
        assert split.labels() == expected
        assert len(set(expected)) > 1
    pixels = (
        ours_and_tfdss("dsprites_loc")[0]
        .with_pixel_options(Preprocessing().pixel_options)
        .read(0)[0]
    )
    assert (pixels.shape, np.unique(pixels).tolist()) == ((64, 64, 3), [0, 255])
