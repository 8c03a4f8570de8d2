"""Training, scoring and predicting with the dense models, through the command line."""

import json
import shutil
import sys

import numpy as np
import pytest
from PIL import Image

import vit_jax
from tests.integration.test_hosts import two_hosts
from tests.samples import (
    finish,
    flags_of,
    launch,
    params_of,
    read_metrics,
    read_results,
    tiny_resnet,
)
from tests.scenes import TINY_HEADS, coco_folder, edit_json, label_folder, tiny_run
from vit_jax import cli, models
from vit_jax.errors import UserError

pytestmark = pytest.mark.slow

FILES = {"mask_rcnn": ["boxes", "masks"], "detr": ["boxes"]}
SMALL_PATCHES = "--config.model.patches.size=(4, 4)"


def two_annotated_of_sixteen(contents):
    """Four steps of four then have batches with objects, and batches with none."""
    empty = contents["images"][3]
    contents["images"] += [empty | {"id": number} for number in range(100, 111)]
    contents["annotations"] = [x for x in contents["annotations"] if x["image_id"] in (10, 20)]


def sparse_objects(folder):
    data = coco_folder(folder, [(45, 60)] * 5, (1, 2, 2, 0, 1))
    edit_json(data, two_annotated_of_sixteen)
    return data


def assert_same_detections(kind, *folders):
    ours, theirs = (json.loads((x / f"coco_{kind}.json").read_text()) for x in folders)
    assert len(ours) == 25
    for a, b in zip(ours, theirs, strict=True):
        assert a == b | {x: pytest.approx(b[x], abs=1e-3) for x in ("bbox", "score") if x in b}


def train_whole_and_resumed(folder, *flags):
    """In one process, which has the devices."""
    assert cli.run([*flags, f"--workdir={folder}/whole"]) == 0
    shutil.copytree(
        f"{folder}/whole", f"{folder}/resumed", ignore=shutil.ignore_patterns("4", "*s.json")
    )
    assert cli.run([*flags, f"--workdir={folder}/resumed"]) == 0


@pytest.mark.parametrize("head", [x for x in TINY_HEADS if x != "retinanet"])  # It is below.
def test_each_head_on_four_devices(command, tmp_path, head):
    if head == "semantic_fpn":
        data = label_folder(tmp_path / "data")
        flags = [*tiny_run(head, data), "--config.optimizer=sgd", "--config.base_lr=0.05"]
    else:
        data = sparse_objects(tmp_path / "data")
        flags = [*tiny_run(head, data), "--config.pp.keep_empty"]
    flags += ["--config.sharding=fsdp"] * (head == "detr")
    script = ("-m", "tests.integration.test_dense_training")
    log = finish(launch(tmp_path, *flags, devices=4, python=script))
    assert "Devices: 4 x cpu" in log and "Resuming after step 2" in log
    whole, resumed = tmp_path / "whole", tmp_path / "resumed"
    np.testing.assert_equal(params_of(whole), params_of(resumed))
    assert len({row["train_loss"] for row in read_metrics(whole)}) == 4

    out = [f"--out={tmp_path}"] * (head in FILES)
    alone = command(
        "eval", f"--model={whole}", f"--dataset={data}", "--json", "--precision=float32", *out
    ).json()
    assert alone == pytest.approx({name: read_results(whole)[name] for name in alone}, abs=1e-4)
    for kind in FILES.get(head, []):
        assert_same_detections(kind, tmp_path, whole)

    if head == "semantic_fpn":  # Only shared statistics make one image a device equal to four.
        expected = params_of(whole)
        assert command(*flags, f"--workdir={tmp_path}/one").status == 0
        for name, array in params_of(tmp_path / "one").items():
            np.testing.assert_allclose(array, expected[name], atol=1e-4, err_msg=name)


def test_a_detector_split_within_each_of_two_hosts_ends_as_on_one_device(command, tmp_path):
    flags = tiny_run("retinanet", sparse_objects(tmp_path / "data"))
    flags += flags_of(pp__keep_empty=True, optimizer="sgd", base_lr=0.01)
    one, two = tmp_path / "one", tmp_path / "two"
    for host in two_hosts(*flags, f"--workdir={two}", "--config.sharding=hsdp"):
        finish(host)
    assert command(*flags, f"--workdir={one}").status == 0
    losses = [[row["train_loss"] for row in read_metrics(x)] for x in (one, two)]
    np.testing.assert_allclose(*losses, rtol=1e-4)
    assert len({*losses[0]}) == 4
    expected = params_of(one)
    for name, array in params_of(two).items():
        np.testing.assert_allclose(array, expected[name], atol=1e-5, err_msg=name)
    assert_same_detections("boxes", one, two)
    assert read_results(two)["examples"] == 5


@pytest.fixture(scope="module")
def segmenter(tmp_path_factory):
    root = tmp_path_factory.mktemp("segmenter")
    data = label_folder(root / "data")
    (data / "classes.txt").write_text("blue\ngreen\nred\ngrey\n")
    flags = flags_of(total_steps=200, base_lr=0.03, checkpoint_every=0, progress_every=0)
    flags += [SMALL_PATCHES, *flags_of(pp__jitter=False, pp__min_scale=1, pp__max_scale=1)]
    assert cli.run([*tiny_run("semantic_fpn", data), *flags, f"--workdir={root}/run"]) == 0
    return root


def test_a_segmenter_learns_and_its_maps_line_up(segmenter, command, tmp_path):
    results = read_results(segmenter / "run")
    assert results["miou"] > 0.6 and results["examples"] == 6
    assert read_metrics(segmenter / "run")[-1]["miou"] == results["miou"]
    image = segmenter / "data/images/validation/0.png"
    found = command(
        "predict", f"--model={segmenter}/run", "--json", f"--out={tmp_path}", image
    ).json()
    assert found["classes"][0]["label"] == "grey"
    truth = np.asarray(Image.open(segmenter / "data/annotations/validation/0.png"))
    assert (np.asarray(Image.open(tmp_path / "0.png.labels.png")) == truth).mean() > 0.8
    assert Image.open(tmp_path / "0.png.png").size == (60, 45)

    flags = [f"--model={segmenter}/run", f"--dataset={segmenter}/data", f"--out={tmp_path}"]
    accuracy = command("eval", *flags, "--json").json()["pixel_accuracy"]
    counts = np.genfromtxt(tmp_path / "confusion.csv", delimiter=",")[1:, 1:]
    assert counts.trace() / counts.sum() == pytest.approx(accuracy)


def test_mistakes_with_a_segmenter(segmenter, command, train):
    model, data = f"--model={segmenter}/run", f"--dataset={segmenter}/data"
    assert "has the label 255" in command("eval", model, data, "--ignore_label=9").refusal()
    assert "is for detectors" in command("eval", model, data, "--image_folder=x").refusal()
    folder = segmenter / "data/images/validation"
    assert "holds the images" in command("predict", model, f"--out={folder}", folder).refusal()
    assert "needs a classifier's" in train(f"--config.pretrained={segmenter}/run").refusal()
    with pytest.raises(UserError, match="not a detector"):
        vit_jax.load(segmenter / "run").detect(np.zeros((1, 32, 32, 3), np.float32))


def test_a_segmenters_dry_run(segmenter, command):
    outcome = command(*tiny_run("semantic_fpn", segmenter / "data"), SMALL_PATCHES, "--dry_run")
    assert outcome.status == 0 and "Memory for each of 1 device" in outcome.out


def test_a_detector_trained_on_one_file_is_scored_on_its_hold_out(command, tmp_path):
    data = coco_folder(tmp_path / "data") / "annotations/instances_train2017.json"
    flags = flags_of(pp__train="train[:4]", pp__test="train[4:]", head__max_detections=1, epochs=99)
    log = command(*tiny_run("detr", data), *flags, f"--workdir={tmp_path}/run").err
    assert "1 image(s) of train[4:] have more than 1 objects" in log and "That is early" in log
    metrics = command("eval", f"--model={tmp_path}/run", f"--dataset={data}", "--json").json()
    assert metrics["examples"] == 2


def test_too_many_objects_are_refused_before_training(command, tmp_path):
    flags = [*tiny_run("retinanet", coco_folder(tmp_path / "data")), f"--workdir={tmp_path}/run"]
    assert "1.png has 2" in command(*flags, "--config.pp.max_objects=1").refusal()
    assert "head.width would have no effect" in command(*flags, "--config.head.width=8").refusal()
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
def test_a_resnet_classifies_and_keeps_its_statistics(train, monkeypatch):
    monkeypatch.setitem(models.VARIANTS, "testing", tiny_resnet(width=8))
    assert "LoRA adapts Transformer blocks" in train("--config.method=lora").refusal()
    flags = ["--config.total_steps=60", "--config.checkpoint_every=0", "--config.accum_steps=2"]
    assert (
        train(
            *flags, "--config.base_lr=0.01", "--config.remat", f"--workdir={train.workdir}2"
        ).status
        == 0
    )
    assert read_results(train.workdir.with_name("run2"))["top1"] > 0.9
    statistics = vit_jax.load(f"{train.workdir}2").variables["batch_stats"]
    assert abs(statistics["stem_norm"]["var"] - 1).min() > 0.1


def test_a_segmenter_keeps_its_best_step(command, tmp_path):
    flags = [
        *tiny_run("semantic_fpn", label_folder(tmp_path / "data")),
        f"--workdir={tmp_path}/run",
    ]
    assert "one of miou" in command(*flags, "--config.keep_best=top1").refusal()
    outcome = command(*flags, "--config.keep_best=miou", "--config.eval_every=2")
    assert "in the last tenth of train" in outcome.err
    scores = [
        x["validation_miou"] for x in read_metrics(tmp_path / "run") if "validation_miou" in x
    ]
    assert len(scores) == 2
    assert read_results(tmp_path / "run")["best_validation_miou"] == max(scores)
    assert vit_jax.load(tmp_path / "run/best").labels == vit_jax.load(tmp_path / "run").labels


if __name__ == "__main__":
    train_whole_and_resumed(*sys.argv[1:])
