import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import vit_jax
from tests.paths import ROOT
from tests.samples import TINY_RUN, colour_folders, google_arrays, read_results, save_npz, tiny_vit
from tests.scenes import label_folder, tiny_run


def test_predict(command, trained, colours):
    first = colours / "test" / "red" / "3.png"
    outcome = command("predict", f"--model={trained}", "--json", first, colours / "train")
    results = [json.loads(line) for line in outcome.out.splitlines()]
    assert (len(results), results[0]["file"]) == (49, str(first))
    for result in results:
        best, *_ = predictions = result["predictions"]
        assert best["label"] == Path(result["file"]).parent.name
        assert best["label"] == ["blue", "green", "red"][best["index"]]
        probabilities = [prediction["probability"] for prediction in predictions]
        assert probabilities == sorted(probabilities, reverse=True)
        assert sum(probabilities) == pytest.approx(1)
    assert vit_jax.load(trained).predict(first, top_k=1)[0]["predictions"][0]["label"] == "red"


def test_names_are_printed_as_they_are(command, trained, colours, tmp_path):
    path = shutil.copy(colours / "test" / "red" / "3.png", tmp_path / "[bold]%s :smile: é.png")
    (tmp_path / "[red]%d.png").touch()
    outcome = command("predict", f"--model={trained}", tmp_path)
    assert outcome.out.splitlines()[0] == str(path)
    assert outcome.out.splitlines()[1].endswith("%  red")
    assert "[red]%d.png" in outcome.err


def test_eval_matches_classes_by_name(command, trained, tmp_path):
    colour_folders(tmp_path, 5, colours={"RED": (220, 20, 20), "Green": (20, 220, 20)})
    arguments = ["eval", f"--model={trained}", f"--dataset={tmp_path}", "--json"]
    metrics = command(*arguments).json()
    assert (metrics["examples"], metrics["top1"]) == (10, 1)
    colour_folders(tmp_path, 1, colours={"mauve": (150, 20, 150)})
    assert "no class called mauve" in command(*arguments).refusal()


def test_eval_leaves_out_the_images_that_a_model_was_trained_on(command, tmp_path):
    data = colour_folders(tmp_path / "data", 10)
    splits = ["--config.pp.train=all[:80%]", "--config.pp.test=all[80%:]"]
    command(*TINY_RUN, *splits, f"--config.dataset={data}", f"--workdir={tmp_path}/run")
    evaluate = ["eval", f"--model={tmp_path}/run", "--json"]
    copy = shutil.copytree(data, tmp_path / "copy")
    assert command(*evaluate, f"--dataset={copy}").json()["examples"] == 6

    shutil.copytree(copy / "red", data / "red" / "more")
    assert command(*evaluate, f"--dataset={data}").json()["examples"] == 6
    assert command(*evaluate, f"--dataset={data}", "--split=all").json()["examples"] == 40


@pytest.mark.slow
def test_eval_reads_label_maps_with_the_runs_class_table(command, tmp_path):
    data, run = label_folder(tmp_path / "data"), tmp_path / "run"
    # The data's own table names the classes in another order.
    (table := tmp_path / "mine.csv").write_text("Pixel Value,Class\n0,a\n1,b\n2,c\n3,d\n")
    (data / "classes.txt").write_text("d\nc\nb\na\n")
    flags = [*tiny_run("semantic_fpn", data), f"--config.class_table={table}"]
    assert command(*flags, "--config.total_steps=1", f"--workdir={run}").status == 0
    copy = shutil.copytree(data, tmp_path / "copy")
    evaluate = ["eval", f"--model={run}", f"--dataset={copy}", "--precision=float32", "--json"]
    assert command(*evaluate).json()["miou"] == pytest.approx(read_results(run)["miou"])
    table.unlink()
    assert "Name it with --class_table" in command(*evaluate).refusal()


def test_an_empty_image_fails_unless_it_is_to_be_skipped(command, trained, colours, tmp_path):
    data = shutil.copytree(colours, tmp_path / "data")
    (empty := data / "test" / "red" / "empty.jpg").touch()
    evaluate = ["eval", f"--model={trained}", f"--dataset={data}", "--json"]
    assert f"{empty}: the file is empty" in command(*evaluate).refusal()
    metrics = command(*evaluate, "--skip_unreadable").json()
    assert (metrics["examples"], metrics["skipped"]) == (21, 1)

    for flags, status in (([], 1), (["--skip_unreadable"], 0)):
        outcome = command("predict", f"--model={trained}", "--json", *flags, data / "test")
        assert (outcome.status, len(outcome.out.splitlines())) == (status, 21)
        assert str(empty) in outcome.err


@pytest.mark.parametrize("head", ["zeroed", "absent"])
def test_a_head_that_cannot_classify(command, colours, tmp_path, head):
    arrays = google_arrays(tiny_vit(num_classes=0))
    if head == "zeroed":
        arrays |= {"head/kernel": np.zeros((16, 3)), "head/bias": np.full(3, -10.0)}
    model = f"--model={save_npz(tmp_path / 'w.npz', arrays)}"
    assert "fine-tune them first" in command("predict", model, colours).refusal()
    assert "fine-tune them first" in command("eval", model, f"--dataset={colours}").refusal()


def test_a_cut_off_checkpoint(command, colours, tmp_path):
    path = save_npz(tmp_path / "w.npz", google_arrays(tiny_vit()))
    path.write_bytes(path.read_bytes()[:20_000])
    assert "w.npz is cut off" in command("predict", f"--model={path}", colours).refusal()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["predic"], "Did you mean predict?"),
        (["predict", "x.png"], "--model is required"),
        (["predict", "--model=pvt_tiny"], "No images"),
        (["predict", "--model=pvt_tiny", "nowhere.png"], "no file or folder nowhere.png"),
        (["eval", "--model=pvt_tini", "--dataset=digits"], "Did you mean pvt_tiny?"),
        (["models", "convnext"], "No published model"),
    ],
)
def test_mistakes(command, arguments, message):
    assert message in command(*arguments).refusal()


def test_the_catalogue(command):
    ours, of_timm = command("models", "PVT_v2_b2*li").out.split("\n\n")
    _, *rows = ours.splitlines()
    assert "pvt_v2_b2_li.in1k" in of_timm and "RF-DETR" in command("models", "rfdetr").out
    address = "https://github.com/whai362/PVT/releases/download/v2/pvt_v2_b2_li.pth"
    assert [(row.split()[0], row.split()[-1]) for row in rows] == [("pvt_v2_b2_li", address)]
    assert "--imagenet2012-steps_20k-lr_0.03-res_384.npz" in command("models", "augreg/B_16").out


@pytest.mark.parametrize(
    "name", ["train", "eval", "predict", "embed", "export", "figures", "curves", "models"]
)
def test_help(command, name):
    outcome = command(name, "--help")
    assert (outcome.status, outcome.out[:8]) == (0, "vit-jax ")


def test_the_three_entry_points_are_one_program():
    programs = [
        [sys.executable, ROOT / "main.py"],
        [sys.executable, "-m", "vit_jax.main"],
        [Path(sys.executable).with_name("vit-jax")],
    ]
    (output,) = {subprocess.check_output([*program, "models"]) for program in programs}
    assert b"imagenet21k/ViT-B_16" in output
