"""`vit-jax finetune`, from a folder to a model, on a tiny backbone."""

import json
import shutil

import numpy as np
import pytest
from PIL import Image

import vit_jax
from tests.samples import colour_folders, flags_of, params_of, read_metrics, read_results
from tests.scenes import coco_folder, instance_folder, label_folder
from vit_jax.errors import StoppedError, UserError
from vit_jax.models.params.tree import flatten
from vit_jax.splits import holdout
from vit_jax.training.loop import Trainer

SMALL_HEAD = {"pp.crop": 32, "head.width": 8, "head.head_channels": 16, "precision": "float32"}


def record_of(workdir):
    return json.loads((workdir / "run.json").read_text())


def assert_same_weights(first, second):
    first, second = params_of(first), params_of(second)
    assert first.keys() == second.keys()
    for name in first:
        np.testing.assert_array_equal(first[name], second[name], name)


def stop_after_saving(monkeypatch):
    report = Trainer._report

    def report_or_stop(self, step, scalars):
        self._saver.wait()
        if self._workdir.saved.steps():
            raise StoppedError
        report(self, step, scalars)

    monkeypatch.setattr(Trainer, "_report", report_or_stop)


def test_a_classifier_needs_only_a_folder_and_resumes_with_its_plan(
    command, backbone, colours, tmp_path, monkeypatch
):
    def finetune(name, *flags):
        return command(
            "finetune", colours, f"--model={backbone}", f"--workdir={tmp_path / name}", *flags
        )

    outcome = finetune("run", "--config.method=linear")
    assert outcome.status == 0, outcome.err
    assert "only a linear probe is fitted" in outcome.err
    assert read_results(tmp_path / "run")["top1"] == 1

    steps = flags_of(total_steps=6)
    outcome = finetune("whole", *steps)
    assert "Images: 39 to train on, 9 to choose the best step on, and 21 to score." in outcome.err
    results, record = read_results(tmp_path / "whole"), record_of(tmp_path / "whole")
    assert results["best_validation_top1"] >= results["start_validation_top1"] == 1
    assert results["intervals"]["top1"] == pytest.approx([0.8454, 1], abs=1e-4)
    assert (record["kind"], record["resolved"]["total_steps"]) == ("classification", 6)
    assert record["command"].startswith("vit-jax finetune ")
    assert record["plan"][0] in (tmp_path / "whole" / "train.log").read_text()

    with monkeypatch.context() as patch:
        stop_after_saving(patch)
        assert finetune("killed", *steps).status == 143
    assert "--minutes was None" in finetune("killed", "--minutes=3").refusal()
    assert "batch was 16 and is now 8" in finetune("killed", "--config.batch=8").refusal()
    assert "Resuming after step 3 of 6" in finetune("killed").err
    assert_same_weights(tmp_path / "whole", tmp_path / "killed")


def test_a_run_that_only_does_harm_ends_with_its_starting_point(backbone, colours, tmp_path):
    keys = {"total_steps": 4, "base_lr": 30.0, "warmup_steps": 0, "head_lr_scale": 1.0}
    results = vit_jax.finetune(colours, tmp_path, keys, model=backbone)
    assert read_metrics(tmp_path)[-1]["validation_top1"] < 1
    assert (results["best_step"], results["top1"]) == (0, 1)
    before, after = (vit_jax.load(x).variables["params"] for x in (backbone, tmp_path))
    np.testing.assert_array_equal(before["embedding"]["kernel"], after["embedding"]["kernel"])


def test_folds_score_every_training_image_once(backbone, tmp_path):
    colour_folders(tmp_path / "data", 10)
    model, keys = vit_jax.load(backbone), {"folds": 3, "method": "linear"}
    results = vit_jax.finetune(tmp_path / "data", tmp_path / "run", keys, model=model)
    folds = [read_results(tmp_path / "run" / "folds" / name) for name in "123"]
    assert [fold["examples"] for fold in folds] == [9, 9, 9]
    crossed = results["cross_validation"]
    assert (crossed["examples"], crossed["top1"], results["examples"]) == (27, 1, 3)
    assert results["intervals"]["top1"][0] < crossed["intervals"]["top1"][0] < 1
    assert vit_jax.finetune(tmp_path / "data", tmp_path / "run", keys, model=model) == results


@pytest.mark.slow
def test_a_segmenter_on_cached_maps_scores_as_its_saved_model_does(command, backbone, tmp_path):
    data = label_folder(tmp_path / "data")
    keys = SMALL_HEAD | {"head.ignore_label": 255, "method": "linear", "total_steps": 60}
    results = vit_jax.finetune(data, tmp_path / "run", keys, model=backbone)
    assert results["pixel_accuracy"] > 0.85
    flags = f"--model={tmp_path}/run", f"--dataset={data}", "--precision=float32", "--json"
    again = command("eval", *flags).json()
    assert again["miou"] == pytest.approx(results["miou"], abs=1e-3)
    assert again["intervals"]["miou"][0] < again["miou"] < again["intervals"]["miou"][1]

    vit_jax.finetune(data, tmp_path / "uncached", keys | {"cache_mb": 0}, model=backbone)
    assert_same_weights(tmp_path / "run", tmp_path / "uncached")


@pytest.mark.slow
def test_masks_train_from_pngs_with_a_hold_out_in_the_given_time(
    command, backbone, tmp_path, monkeypatch
):
    data = instance_folder(tmp_path / "data", 30, "images", "masks")
    keys = SMALL_HEAD | {"pp.crop": 64, "method": "linear", "head.mask_head_channels": 8}
    keys |= {"head.max_detections": 4, "head.head_channels": 32}
    monkeypatch.setattr("vit_jax.finetuning.timing.steps_within", lambda *_: 150)
    flags = f"--model={backbone}", f"--workdir={tmp_path}/run", "--kind=instances", "--minutes=0.2"
    outcome = command("finetune", data, *flags, *flags_of(**keys))
    assert outcome.status == 0, outcome.err
    results = read_results(tmp_path / "run")
    assert record_of(tmp_path / "run")["resolved"]["total_steps"] == 150
    assert results["examples"] == 3
    assert results["mask_ap50"] > 0.8 > results["start_validation_mask_ap"]
    again = command("eval", f"--model={tmp_path}/run", f"--dataset={data}", "--json").json()
    assert again["examples"] == 3


@pytest.mark.slow
def test_a_detector_takes_lora_seeds_and_a_sweep(backbone, tmp_path):
    data = coco_folder(tmp_path / "data")
    keys = SMALL_HEAD | {"method": "lora", "total_steps": 3, "seeds": "0,1", "pp.test": "val"}
    keys |= {"sweep": "base_lr=0.001,0.01", "head.score_threshold": 0.0}
    results = vit_jax.finetune(data, tmp_path / "run", keys, model=backbone, kind="detection")
    assert [test["seed"] for test in results["tests"]] == [0, 1]
    assert results["box_ap"] == np.mean([test["box_ap"] for test in results["tests"]])
    assert [trial["diverged"] for trial in results["trials"]] == [False, False]
    before = vit_jax.load(backbone).variables["params"]["Transformer"]["encoderblock_0"]
    after = vit_jax.load(tmp_path / "run" / "seed0").variables["params"]["backbone"]
    after = after["Transformer"]["encoderblock_0"]
    np.testing.assert_array_equal(before["LayerNorm_0"]["scale"], after["LayerNorm_0"]["scale"])
    before, after = flatten(before), flatten(after)
    assert all((before[x] != after[x]).any() for x in before if x.endswith("query/kernel"))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"kind": "boxes"}, "The kind is classification or"),
        ({"minutes": 0}, "above 0"),
        ({"minutes": float("nan")}, "above 0"),
        ({"minutes": 1, "changes": {"epochs": 2}}, "both set the run's length"),
        ({"changes": {"pretrained": "x"}}, "as --model"),
        ({"changes": {"bacth": 4}}, "batch"),
        ({"changes": {"pp.jitter": True}}, "would have no effect"),
        ({"changes": {"head.name": "detr"}, "kind": "segmentation"}, "is for detection"),
    ],
)
def test_a_mistake_is_refused_before_anything_is_written(
    backbone, colours, tmp_path, arguments, message
):
    with pytest.raises(UserError, match=message):
        vit_jax.finetune(colours, tmp_path / "run", model=backbone, **arguments)
    assert not (tmp_path / "run").exists()


def test_another_run_s_workdir_is_refused(backbone, colours, trained, tmp_path):
    shutil.copytree(trained, tmp_path / "run")
    with pytest.raises(UserError, match="finetune did not start"):
        vit_jax.finetune(colours, tmp_path / "run", model=backbone)


@pytest.mark.parametrize(
    ("problem", "words"),
    [("regression", "regression, with 2 target(s)"), ("multi_label", "multi-label")],
)
def test_a_table_of_values_or_tags_is_planned(command, backbone, tmp_path, problem, words):
    rng, rows = np.random.default_rng(0), ["image,red,green"]
    for n, (red, green) in enumerate(rng.integers(2, size=(70, 2))):
        pixels = rng.integers(40, size=(8, 8, 3)) + 200 * np.array([red, green, 0])
        Image.fromarray(pixels.astype(np.uint8)).save(tmp_path / f"{n}.png")
        rows.append(f"{n}.png,{red},{green}")
    (tmp_path / "labels.csv").write_text("\n".join(rows))
    flags = f"--model={backbone}", f"--config.problem={problem}", "--dry_run"
    plan = command("finetune", tmp_path / "labels.csv", *flags).out
    assert f"Task: {words}" in plan and "Mirroring: on" in plan and "Cropping: on" in plan


def test_images_and_their_masks_are_never_two_classes(command, backbone, tmp_path):
    data = instance_folder(tmp_path / "data", 6, "PNGImages", "PedMasks")
    flags = f"--model={backbone}", "--kind=classification", "--dry_run"
    assert "PedMasks, which can't be classes" in command("finetune", data, *flags).refusal()


def test_each_class_gives_its_share_of_the_validation_split():
    classes = np.random.default_rng(0).permutation([0] * 22 + [1] * 22 + [2] * 11 + [3])
    assert np.bincount(classes[holdout.stratified_part(classes, 10)]).tolist() == [4, 4, 2]
