"""`ablate`, and the tables and curves that are made from its runs."""

import csv
import io
import shutil

import numpy as np
import pytest

from tests import compiler
from tests.samples import TINY_RUN, colour_folders, params_of, read_metrics, read_results
from vit_jax import cli
from vit_jax.comparing import formats
from vit_jax.comparing.table import Row
from vit_jax.training.logging.curve_rows import for_curves
from vit_jax.visualize.curves import over_seeds

ABLATION = ["--config.ablate=baseline | model.swiglu=True", "--config.seeds=0,1"]


@pytest.fixture(scope="module")
def ablation(colours, made_once):
    """Two jobs share it."""

    def make(root):
        flags = [*TINY_RUN, *ABLATION, f"--config.dataset={colours}", f"--workdir={root}/run"]
        with compiler.quickly():
            assert cli.run([*flags, "--config.ablate_share=1/2"]) == 0
            assert [x.name for x in (root / "run").glob("setting*")] == ["setting2"]
            assert not (root / "run/results.json").exists()
            assert cli.run([*flags, "--config.ablate_share=0/2"]) == 0

    return made_once("ablation", make) / "run"


def table_of(command, *arguments):
    outcome = command("compare", "--format=csv", *arguments)
    assert outcome.status == 0, outcome.err
    return list(csv.DictReader(io.StringIO(outcome.out)))


def test_a_row_has_the_keys_that_differ_and_the_figures_of_ordinary_runs(
    command, ablation, trained
):
    np.testing.assert_equal(params_of(ablation / "setting1/seed0"), params_of(trained))
    plain, gated = table_of(command, ablation, "--score=loss")
    assert [*plain][:2] == ["model.swiglu", "seeds"]
    assert (plain["model.swiglu"], gated["model.swiglu"], gated["seeds"]) == ("False", "True", "2")
    losses = [
        [read_results(x)["loss"] for x in sorted(ablation.glob(f"setting{n}/*"))] for n in "12"
    ]
    assert float(gated["loss"]) == pytest.approx(np.mean(losses[1]))
    assert float(gated["loss_std"]) == pytest.approx(np.std(losses[1], ddof=1))
    assert float(gated["loss_difference"]) == pytest.approx(np.mean(losses[1]) - np.mean(losses[0]))
    assert float(gated["loss_difference_low"]) < float(gated["loss_difference"])
    # The gate is a dense layer of 10 by 10, which reads the one patch and the class token.
    assert int(gated["parameters"]) - int(plain["parameters"]) == 110
    assert int(gated["multiply_accumulates"]) - int(plain["multiply_accumulates"]) == 200
    assert read_results(ablation)["settings"][1]["setting"] == {"model.swiglu": True}


def test_an_ablation_that_was_cut_short_ends_with_the_same_table(command, train, ablation):
    shutil.copytree(ablation, train.workdir)
    shutil.rmtree(train.workdir / "setting2/seed1")
    shutil.rmtree(train.workdir / "setting1/seed1/checkpoints")
    for name in ("results.json", "setting1/seed1/results.json"):
        (train.workdir / name).unlink()
    assert train(*ABLATION).status == 0
    before, after = (
        [row | {"images_per_second": None} for row in table_of(command, x)]
        for x in (ablation, train.workdir)
    )
    assert before == after


@pytest.mark.slow
def test_an_ablated_key_makes_a_row_even_if_a_resume_may_change_it(command, train, caplog):
    flags = "--config.ablate=prefetch=1,2", "--config.seeds=0,1", "--config.ablate_share=0/3"
    assert train(*flags).status == 0  # That is the first setting's seed 0, and the other's seed 1.
    rows = table_of(command, train.workdir)
    assert [(row["prefetch"], row["seeds"]) for row in rows] == [("1", "1"), ("2", "1")]
    assert "has not ended" in command("compare", train.workdir).err + caplog.text


def test_a_repeat_from_another_seed_joins_its_settings_row(command, ablation, tmp_path):
    recipe = f"--config=repeat:{ablation}/setting1/seed0"
    assert command(recipe, "--config.seed=2", f"--workdir={tmp_path}/third").status == 0
    assert [row["seeds"] for row in table_of(command, ablation, tmp_path / "third")] == ["3", "2"]


def test_runs_on_other_images_are_refused(command, train, ablation, colours, tmp_path):
    shutil.copytree(colours / "train", tmp_path / "data/train")
    colour_folders(tmp_path / "data/test", 7, seed=2)  # The files have the same names.
    assert train(f"--config.dataset={tmp_path}/data").status == 0
    assert "different images" in command("compare", ablation, train.workdir).refusal()


def test_a_diverged_setting_gets_no_score_and_the_rest_go_on(command, train):
    flags = [x for x in TINY_RUN if "base_lr" not in x]
    assert train("--config.ablate=base_lr=1e30,0.03", recipe=flags).status == 0
    diverged, sound = table_of(command, train.workdir)
    assert (diverged["top1"], diverged["notes"], sound["top1_difference"]) == ("", "1 diverged", "")
    assert float(sound["top1"]) > 0.5


@pytest.mark.slow
def test_each_setting_is_tuned_by_itself_and_its_trials_are_drawn_as_validation(command, train):
    flags = "--config.ablate=weight_decay=0,0.1", "--config.sweep=head_lr_scale=0,1"
    assert train(*flags).status == 0
    assert [row["weight_decay"] for row in table_of(command, train.workdir)] == ["0.0", "0.1"]
    assert read_results(train.workdir / "setting2")["selected"] == {"head_lr_scale": 1.0}
    trial = train.workdir / "setting1/trials/1"
    names = {name for row in for_curves(read_metrics(trial), trial) for name in row}
    assert "validation_accuracy" in names and not any("test" in name for name in names)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--config.ablate=batch=4,8"], "both set and ablated"),
        (["--config.ablate=seed=0,1"], "seeds sets it"),
        (["--config.ablate=lora.rank=2,4"], "method is not lora"),
        (["--config.ablate=baseline|baseline"], "twice"),
        (["--config.ablate=ema_decay=0,0.9", "--config.ablate_share=2/2"], "counted from 0"),
    ],
)
def test_refusals(train, flags, message):
    assert message in train(*flags).refusal() and not train.workdir.exists()


def test_the_curves_have_every_steps_rate_and_a_band_over_the_seeds(command, ablation, tmp_path):
    runs = [for_curves(read_metrics(x), x) for x in sorted(ablation.glob("setting1/*"))]
    steps, rates, _ = over_seeds(runs, "lr")
    assert steps == [*range(1, 13)] and rates.max() == pytest.approx(0.03)
    steps, mean, deviation = over_seeds(runs, "train_loss")
    last = [rows[-1]["train_loss"] for rows in runs]
    assert (mean[-1], deviation[-1]) == pytest.approx((np.mean(last), np.std(last, ddof=1)))
    assert command("compare", ablation, f"--plot={tmp_path}/cost.svg").status == 0
    assert "model.swiglu=True" in (tmp_path / "cost.svg").read_text()


def test_users_text_stays_text():
    costs = dict.fromkeys(("parameters", "multiply_accumulates", "images_per_second"))
    rows = [Row("run", {"task": "=a|<b>_%\\x\n"}, 1, {"top1": (0.5, None)}, None, costs, [])]
    assert r"=a\|\<b\>\_%\\x\\n" in formats.markdown("top1", rows)
    assert r"\textbar{}\textless{}b\textgreater{}\_\%\textbackslash{}x" in formats.latex(
        "top1", rows
    )
    assert formats.csv("top1", rows).splitlines()[1].startswith("'=a|")
