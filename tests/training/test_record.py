"""A workdir's run.json."""

import json
import shutil
import subprocess

import numpy as np

from tests.samples import params_of
from vit_jax.config.settings import Settings
from vit_jax.training import record
from vit_jax.weights.sources import pinned


def record_of(workdir):
    return json.loads((workdir / "run.json").read_text())


def test_the_record_alone_repeats_a_run_bit_for_bit(command, trained, tmp_path):
    shutil.copy(trained / "run.json", tmp_path)
    done = command(f"--config=repeat:{tmp_path}/run.json", f"--workdir={tmp_path}/again")
    assert done.status == 0, done.err
    np.testing.assert_equal(params_of(tmp_path / "again"), params_of(trained))
    first, again = record_of(trained), record_of(tmp_path / "again")
    assert first["command"].startswith("vit-jax --config=small_data_plain:testing")
    assert first["data"] == again["data"] and first["data"]["test"]["images"] == 21


def test_a_resume_adds_the_users_commit_and_what_changed(train, trained, tmp_path, monkeypatch):
    shutil.copytree(trained, train.workdir, ignore=shutil.ignore_patterns("12", "results.json"))
    (tmp_path / "mine.py").write_text("")
    git = ["git", "-C", str(tmp_path), "-c", "user.name=a", "-c", "user.email=a@example.org"]
    for arguments in (["init"], ["add", "mine.py"], ["commit", "-m", "Start"]):
        subprocess.run([*git, *arguments], check=True, capture_output=True)
    (tmp_path / "mine.py").write_text("# An edit.")
    monkeypatch.chdir(tmp_path)
    for _ in range(2):  # The second finds that the run has ended.
        assert train("--import=mine.py", "--config.prefetch=1").status == 0
    (resume,) = record_of(train.workdir)["resumes"]
    commit = subprocess.check_output([*git, "rev-parse", "HEAD"], text=True).strip()
    assert resume["code"]["user"]["mine.py"] == {"commit": commit, "modified": True}
    assert (resume["step"], resume["changed"]) == (8, {"prefetch": 1})
    assert record_of(train.workdir)["command"] == record_of(trained)["command"]


def test_it_holds_no_secret(tmp_path, monkeypatch):
    monkeypatch.setattr("sys.argv", ["script.py", "--token=hunter2"])
    address = "https://me:hunter2@example.org/w.npz?key=hunter2"
    for recipe in (None, "finetune"):
        record.write_record(tmp_path, Settings(pretrained=address, recipe=recipe), {}, 0)
    text = (tmp_path / "run.json").read_text()
    assert "example.org/w.npz" in text and "hunter2" not in text


def test_a_source_keeps_its_meaning_when_it_is_pinned_to_a_commit():
    source = "vit_base_patch32_clip_quickgelu_224.openai#registers=0"
    assert pinned(source, "timm/clip", "abc") == "hf://timm/clip@abc#gelu=quick#registers=0"
