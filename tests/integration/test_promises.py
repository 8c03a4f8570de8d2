"""Programs that were written against a release keep working, and what it stored still opens.

The fixtures are never written again. A new format gets a new one.
"""

import inspect
import re
import shutil

import numpy as np
import pytest

import vit_jax
from tests.paths import FIXTURES
from tests.samples import params_of, read_results
from vit_jax import checkpoint, cli, models
from vit_jax.checkpoints.saved import SavedRun
from vit_jax.config.preprocessing import Preprocessing
from vit_jax.config.schema import default_config, flatten
from vit_jax.transfer.run import train
from vit_jax.visualize import figures
from vit_jax.visualize.attention import draw_attention
from vit_jax.weights.description import FORMAT_VERSION

CALLS = [
    *(
        vit_jax.register,
        vit_jax.train,
        vit_jax.finetune,
        vit_jax.Objective.losses,
        vit_jax.Objective.scores,
    ),
    *(vit_jax.load, vit_jax.create, checkpoint.load, models.get_model, cli.run, train),
    *(figures.filters, figures.position_similarity, figures.attention_distance, figures.compute),
    *(draw_attention, default_config, Preprocessing, *models.HEADS.values()),
    *(models.VisionTransformer, models.PyramidVisionTransformer, models.ResNet),
    *(x for name, x in vars(vit_jax.Model).items() if name == "__call__" or name[0] != "_"),
]


def interface(command):
    """Each line's heading, and its words in order."""
    lines = {
        "variants": [*models.VARIANTS],
        "recipes": sorted(x.stem for x in (FIXTURES.parents[1] / "configs").glob("*.py")),
    }
    for key in flatten(default_config().to_dict()):
        lines.setdefault(f"keys {key.rpartition('.')[0]}".strip(), []).append(key.split(".")[-1])
    for name in re.findall(r"^  vit-jax \[?(\w+)", command("--help").out, re.MULTILINE):
        flags = re.findall(r"^  --(\w+):", command(name, "--help").out, re.MULTILINE)
        lines[f"vit-jax {name}"] = flags
    for call in CALLS:
        parameters = inspect.signature(call).parameters.values()
        lines[f"{'vit_jax.' * (call is vit_jax.train)}{call.__qualname__}()"] = [
            x.name if x.default is x.empty else f"{x.name}={x.default!r}".replace(" ", "")
            for x in parameters
            if x.name not in ("self", "parent", "name") or inspect.isfunction(call)
        ]
    return lines


def test_the_interface_is_pinned(command):
    rows = (x.partition(":") for x in (FIXTURES / "interface.txt").read_text().splitlines())
    pinned, present = {heading: words.split() for heading, _, words in rows}, interface(command)
    for heading, words in pinned.items():
        if heading.endswith("()"):
            assert present[heading][: len(words)] == words, f"This breaks callers of {heading}."
        assert set(words) <= set(present[heading]), f"This breaks users of {heading}."
    assert {x: set(y) for x, y in present.items()} == {x: set(y) for x, y in pinned.items()}, (
        "Add what is new to interface.txt."
    )


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_a_stored_workdir_loads_and_resumes(command, tmp_path, version):
    keys = ["dataset=digits", "pp.crop=8", "model.patches.size=(4,4)", "batch=8", "total_steps=8"]
    keys += ["checkpoint_every=4", "precision=float32", "model.transformer.dropout_rate=0"]
    stored = FIXTURES / f"workdir_format_{version}"
    workdir = shutil.copytree(stored, tmp_path / "run")
    scores = command(
        "eval", f"--model={workdir}", "--dataset=digits", "--precision=float32", "--json"
    )
    assert scores.json()["loss"] == pytest.approx(read_results(stored)["loss"], abs=1e-5)

    shutil.rmtree(workdir / "checkpoints" / "8")
    recipe = "small_data:testing" if version == 1 else "small_data_plain:testing"
    keys += ["ema_decay=0.5"] * (version > 1)
    keys += ["calibrate", "pp.levels=0,4095", "pp.background=white"] * (version > 2)
    outcome = command(
        f"--config={recipe}", f"--workdir={workdir}", *(f"--config.{key}" for key in keys)
    )
    assert "Resuming after step 4" in outcome.err
    assert (workdir / "checkpoints/4").exists()  # The workdir may now hold two formats.
    assert SavedRun(workdir).description()["format_version"] == FORMAT_VERSION
    resumed = params_of(workdir)
    for name, array in params_of(stored).items():
        if not name.endswith("key/bias"):  # Its gradient is only rounding, which Adam magnifies.
            np.testing.assert_allclose(resumed[name], array, atol=1e-5, err_msg=name)


@pytest.mark.parametrize(
    ("name", "filter"), [("export.npz", "bilinear_aliased"), ("export_timm", "bilinear")]
)
def test_a_stored_export_opens_whole(name, filter):
    exported, source = vit_jax.load(FIXTURES / name), vit_jax.load(FIXTURES / "workdir_format_2")
    images = np.random.default_rng(0).normal(size=(2, 8, 8, 3)).astype(np.float32)
    np.testing.assert_allclose(exported(images), source(images), 0, 1e-6)
    assert (exported.labels, exported.preprocessing) == (
        source.labels,
        Preprocessing((8, 8), filter=filter),
    )


def test_a_new_variant_is_one_row(command, monkeypatch, tmp_path):
    monkeypatch.setitem(models.VARIANTS, "ViT-Nano_4", models.VisionTransformer((4, 4), 8, 1, 8, 2))
    keys = ["--config.dataset=digits", "--config.pp.crop=8", "--config.total_steps=1"]
    assert (
        command("--config=small_data_plain:ViT-Nano_4", f"--workdir={tmp_path}", *keys).status == 0
    )
    assert vit_jax.load(tmp_path).module.hidden_size == vit_jax.create("ViT-Nano_4").module.mlp_dim
