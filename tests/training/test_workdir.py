"""A project that has moved, and files that are not what they should be."""

import shutil
import zipfile
from pathlib import Path

import pytest

from tests.samples import TINY_RUN, flags_of, model_of, read_results, settings_of, tiny_vit
from vit_jax.errors import UserError
from vit_jax.training.workdir import Workdir
from vit_jax.weights.formats.npz import COMMENT_PREFIX


def without_its_place(workdir):
    """As a release wrote it."""
    for path in workdir.rglob(".place.json"):
        path.unlink()


def opened(folder, **paths):
    keys = {"dataset": "data", "pretrained": "weights/a.npz"} | paths
    keys = {name: folder / path for name, path in keys.items()}
    return Workdir(folder / "runs" / "a", settings_of("--config=finetune", *flags_of(**keys)))


@pytest.fixture(params=["present", "released"])
def project(request, tmp_path):
    for name in ("old/data/a", "old/weights/a.npz", "old/weights/b.npz", "other/data/a"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    workdir = opened(tmp_path / "old")
    with workdir.logging(), workdir.hold():
        pass
    if request.param == "released":
        without_its_place(workdir.path)
    return tmp_path / "old"


@pytest.mark.parametrize("carry", [shutil.move, shutil.copytree])
def test_paths_follow_their_project(project, carry):
    new = Path(carry(project, project.parent / "other" / "deeper"))
    assert opened(new).path == new / "runs" / "a"
    with pytest.raises(UserError, match="pretrained was"):
        opened(new, pretrained="weights/b.npz")


def test_data_may_move_alone_but_not_be_swapped(project):
    with pytest.raises(UserError, match="dataset was"):
        opened(project, dataset="weights")
    (project / "data").rename(project / "images")
    assert opened(project, dataset="images").path.exists()


def test_other_weights_of_the_same_name_are_refused(project):
    (project / "a.npz").touch()
    with pytest.raises(UserError, match="pretrained was"):
        opened(project, pretrained="a.npz")


def test_a_dense_runs_other_paths_follow_too(tmp_path):
    def runs(root):
        labels = flags_of(dataset=root, class_table=root / "classes.csv")
        boxes = flags_of(dataset=root, image_folder=root / "images", pp__test=root / "val.json")
        return [
            Workdir(root / head, settings_of(f"--config={head}:testing", *flags))
            for head, flags in (("semantic_fpn", labels), ("retinanet", boxes))
        ]

    (tmp_path / "old").mkdir()
    (tmp_path / "old" / "classes.csv").touch()
    for workdir in runs(tmp_path / "old"):
        with workdir.logging(), workdir.hold():
            pass
    assert len(runs(shutil.copytree(tmp_path / "old", tmp_path / "new"))) == 2


@pytest.mark.slow
@pytest.mark.parametrize("flags", [[], ["--config.sweep=weight_decay=0.01,0.02"]])
def test_a_moved_project_resumes_unless_its_data_has_changed(command, colours, tmp_path, flags):
    def train(root):
        paths = [f"--config.dataset={root}/data", f"--workdir={root}/run"]
        return command(*TINY_RUN, *paths, *flags)

    old, new = tmp_path / "old", tmp_path / "new"
    shutil.copytree(colours, old / "data")
    assert train(old).status == 0
    without_its_place(old / "run")
    old.rename(new)
    run = new / "run" / ("seed0" if flags else "")
    loss = read_results(run)["loss"]
    (run / "results.json").unlink()
    if not flags:
        shutil.rmtree(run / "checkpoints" / "12")
    assert "Resuming after step" in train(new).err and read_results(run)["loss"] == loss

    (shutil.copytree(new, old) / "data" / "train" / "red" / "0.png").unlink()
    assert "changed" in train(old).refusal()


@pytest.mark.parametrize("depth", [500, 100_000])
@pytest.mark.parametrize("name", ["config.json", "results.json", "metrics.jsonl"])
def test_deep_json_in_a_workdir_is_named(train, trained, name, depth):
    path = shutil.copytree(trained, train.workdir) / name
    deep = '{"a":' * depth + "1" + "}" * depth
    path.write_text(f'{{"step": 1, "pp": {deep}, "trainer": "train"}}\n')
    assert name in train().refusal()


def test_deep_json_with_weights_is_named(command, tmp_path):
    deep = b'{"a":' + b"[" * 30_000 + b"]" * 30_000 + b"}"
    for format in ("timm", "npz"):
        model_of(tiny_vit()).export(tmp_path / f"a.{format}", format)
    (tmp_path / "a.timm" / "config.json").write_bytes(deep)
    with zipfile.ZipFile(tmp_path / "a.npz", "a") as archive:
        archive.comment = COMMENT_PREFIX + deep
    for name in ("a.timm", "a.npz"):
        flags = [f"--model={tmp_path / name}", "--format=npz", f"--out={tmp_path}/b.npz"]
        assert "nested more than 64 deep" in command("export", *flags).refusal()
