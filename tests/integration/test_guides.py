"""The commands and programs of the guides and the README, on small data and for a few steps."""

import re
import shlex
import shutil

import pytest

from tests import scenes
from tests.paths import FIXTURES, ROOT
from tests.samples import colour_folders, flags_of, read_results

pytestmark = pytest.mark.slow

SMALL = {"total_steps": 2, "warmup_steps": 0, "batch": 4}
# What each recipe needs besides, to start from tiny weights in place of published ones.
SMALLER = {
    "small_data": {},
    "demo": {"seeds": "0", "model__num_layers": 1},
}


@pytest.fixture
def files(tmp_path, monkeypatch):
    """Makes small stand-ins for the files that the guides name, in the current folder."""
    monkeypatch.chdir(tmp_path)
    shutil.copy(ROOT / "docs/attention.jpg", "photo.jpg")
    colour_folders(tmp_path / "flowers", 20)
    colour_folders(tmp_path / "cifar10/train", 4)
    colour_folders(tmp_path / "cifar10/test", 2, seed=1)
    scenes.label_folder(tmp_path / "camvid")
    boxes = scenes.open_objects(str(scenes.coco_folder(tmp_path / "coco")), None, None, None)
    for name in ("train", "val"):
        scenes.as_voc(scenes.checked_split(boxes, name), tmp_path / "bccd", name)
    return tmp_path


def made_small(arguments):
    if arguments[0] == "finetune":
        keys = SMALL | {"pp__crop": 8 if arguments[1] == "flowers/" else 32}
        arguments = [x.replace("label=11", "label=255") for x in arguments if "minutes" not in x]
        return [*arguments, f"--model={FIXTURES / 'export_timm'}", *flags_of(**keys)]
    recipe = re.search(r"--config=(\w+)", " ".join(arguments))
    if not recipe:
        return arguments
    return [*arguments, *flags_of(**SMALL, **SMALLER[recipe[1]])]


@pytest.mark.parametrize(
    "page", [ROOT / "README.md", *sorted(ROOT.glob("docs/guides/*.md"))], ids=lambda x: x.stem
)
def test_a_pages_commands_run_without_a_warning(page, files, command, caplog):
    for language, block in re.findall(r"```(\w+)\n(.*?)```", page.read_text(), re.DOTALL):
        if name := re.match(r"# (\w+\.py)\n", block):
            (files / name[1]).write_text(block)
        elif language == "python":
            exec(block, {})
        for line in re.findall(r"^\$ vit-jax (.*)", block.replace("\\\n", ""), re.MULTILINE):
            outcome = command(*made_small(shlex.split(line, comments=True)))
            assert outcome.status == 0, outcome.err
            assert "warning" not in (outcome.err + caplog.text).lower()
    workdirs = re.findall(r"--workdir=(\S+)", page.read_text())
    assert workdirs and all(read_results(files / name)["examples"] for name in workdirs)
