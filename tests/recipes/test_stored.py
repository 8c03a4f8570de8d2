"""What a workdir's config.json decides when its run is resumed, and which folders are refused."""

import json
import shutil

import pytest

from tests.samples import TINY_RUN
from vit_jax.cli.train import read_settings
from vit_jax.config.schema import as_dict

FINETUNE = ["--config=finetune", "--config.dataset=digits", "--config.pretrained=x"]


def begun(workdir, flags, without=(), **changes):
    """Makes a workdir look like that of a run which an earlier release began."""
    config = as_dict(read_settings(flags))
    for key, value in changes.items():
        config[key] = config[key] | value if isinstance(value, dict) else value
    workdir.mkdir(exist_ok=True)
    kept = {key: value for key, value in config.items() if key not in without}
    (workdir / "config.json").write_text(json.dumps(kept))
    return f"--workdir={workdir}"


@pytest.mark.parametrize("recipe", ["small_data", "small_data_plain", "distil"])
def test_small_data_recipes_neither_mirror_nor_shift_a_regression(recipe):
    flags = [f"--config={recipe}", "--config.dataset=digits"]
    flags += ["--config.teacher=runs/teacher"] * (recipe == "distil")
    assert not read_settings(flags).pp.flip
    pp = read_settings([*flags, "--config.problem=regression"]).pp
    assert (pp.flip, pp.augmentation) == (False, "none")


def test_finetune_neither_mirrors_nor_crops_unless_it_is_asked_to():
    for recipe in ("finetune", "finetune:lora", "finetune:fast"):
        pp = read_settings([f"--config={recipe}", *FINETUNE[1:]]).pp
        assert (pp.flip, pp.augmentation) == (False, "none")
    assert read_settings([*FINETUNE, "--config.pp.min_area=0.7"]).pp.augmentation == "inception"
    scratch = ["--config=small_data", "--config.dataset=digits"]
    pp = read_settings([*scratch, "--config.problem=regression"]).pp
    assert (pp.flip, pp.augmentation) == (False, "none")
    assert read_settings(["--config=pvt_i1k"]).pp.flip


def test_a_resume_keeps_the_defaults_that_its_run_began_with(tmp_path):
    older = {"pp": {"flip": True, "min_area": 0.7}, "without": ("recipe", "calibrate")}
    settings = read_settings([*FINETUNE, begun(tmp_path, FINETUNE, **older)])
    assert (settings.pp.flip, settings.pp.min_area, settings.calibrate) == (True, 0.7, False)


def test_a_resume_needs_no_flag_again_and_takes_those_that_it_is_given(tmp_path):
    flags = [*FINETUNE, "--config.batch=6", "--config.model.patches.size=(4,4)"]
    workdir = begun(tmp_path, flags)
    assert read_settings(["--config=finetune", workdir]) == read_settings(flags)
    assert read_settings(["--config=finetune", workdir, "--config.batch=8"]).batch == 8


def test_a_run_that_began_with_an_unused_key_goes_on_with_it(tmp_path):
    workdir = begun(tmp_path, FINETUNE, shuffle_buffer=10)
    assert read_settings([*FINETUNE, workdir, "--config.shuffle_buffer=10"]).shuffle_buffer == 10


@pytest.mark.parametrize("names_its_recipe", [True, False])
def test_another_recipe_is_not_taken_for_a_resume(
    command, trained, colours, tmp_path, names_its_recipe
):
    path = shutil.copytree(trained, tmp_path / "run") / "config.json"
    config = json.loads(path.read_text())
    path.write_text(json.dumps(config if names_its_recipe else config | {"recipe": None}))
    recipe = "small_data:testing" if names_its_recipe else "small_data_plain:ViT-Micro_2"
    flags = *TINY_RUN[1:], f"--config.dataset={colours}", f"--workdir={path.parent}"
    assert "holds a different run" in command(f"--config={recipe}", *flags).refusal()


@pytest.mark.parametrize(
    "name", ["classes.csv", "best/checkpoints/1/x", "coco_boxes.json", "results.csv", "seed0/x"]
)
def test_a_folder_with_files_that_a_run_would_replace_is_refused(train, name):
    (path := train.workdir / name).parent.mkdir(parents=True)
    path.write_text("mine")
    assert f"holds other work ({name.split('/')[0]})" in train().refusal()
    assert path.read_text() == "mine"
