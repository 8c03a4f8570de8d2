"""Sweeps on any data set."""

import shutil
import signal

import jax.monitoring
import numpy as np
import pytest

from tests.samples import (
    TINY_RUN,
    colour_folders,
    finish,
    flags_of,
    launch,
    params_of,
    read_results,
    settings_of,
    wait_until,
)
from vit_jax import cli
from vit_jax.checkpoints.saved import SavedRun
from vit_jax.config.sweep import grid
from vit_jax.errors import UserError
from vit_jax.tasks.keys import require_keys_read
from vit_jax.training import run, run_splits
from vit_jax.training.evaluation import Evaluator
from vit_jax.training.run import named_data
from vit_jax.transfer.sweep import Sweep, sweep_splits

SWEEP = [flag for flag in TINY_RUN if "base_lr" not in flag]
SWEEP += ["--config.sweep=base_lr=1e30,1e-6,0.03", "--config.progress_every=12"]


@pytest.fixture(scope="module")
def unbroken(colours, tmp_path_factory):
    workdir = tmp_path_factory.mktemp("sweep")
    assert cli.run([*SWEEP, f"--config.dataset={colours}", f"--workdir={workdir}"]) == 0
    return workdir


def test_a_diverged_trial_loses_and_the_winner_is_an_ordinary_run(unbroken, trained):
    results = read_results(unbroken)
    assert [trial["diverged"] for trial in results["trials"]] == [True, False, False]
    assert (results["selected"], results["examples"]) == ({"base_lr": 0.03}, 21)
    assert [x["images"] for x in results["splits"].values()] == [39, 9, 48, 21]
    np.testing.assert_equal(params_of(unbroken / "seed0"), params_of(trained))
    assert [*unbroken.glob("**/checkpoints/*")] == [unbroken / "seed0/checkpoints/12"]


@pytest.mark.slow
def test_a_killed_sweep_ends_as_an_unbroken_one(unbroken, train, colours):
    process = launch(*SWEEP, f"--config.dataset={colours}", f"--workdir={train.workdir}")
    wait_until(SavedRun(train.workdir / "trials/3").steps, process)
    process.kill()
    finish(process, -signal.SIGKILL)
    logs = [*train.workdir.glob("trials/[12]/train.log")]
    before = [path.read_text() for path in logs]

    outcome = train(recipe=SWEEP)
    assert "Resuming after step" in outcome.err
    assert "base_lr=0.03   1.0000            selected" in outcome.out
    assert (len(logs), [path.read_text() for path in logs]) == (2, before)
    assert read_results(train.workdir) == read_results(unbroken)
    np.testing.assert_equal(params_of(train.workdir / "seed0"), params_of(unbroken / "seed0"))


def test_sigterm_as_a_trial_ends_stops_the_sweep(unbroken, train, monkeypatch):
    shutil.copytree(unbroken, train.workdir)
    for folder in ("trials/3", "seed0"):
        shutil.rmtree(train.workdir / folder)
    monkeypatch.setattr(
        Evaluator,
        "__call__",
        lambda *given, call=Evaluator.__call__: signal.raise_signal(signal.SIGTERM) or call(*given),
    )
    assert train(recipe=SWEEP).status == 143
    assert (train.workdir / "trials/3/results.json").exists()
    assert not (train.workdir / "seed0").exists()


def test_other_rates_compile_nothing_and_take_effect(train, monkeypatch):
    compilations, by_run = [], []

    def count(event, *_, **__):
        compilations.append(event.endswith("backend_compile_duration"))

    def counted(*given, fit=Sweep._fit, **options):
        compilations.clear()
        results = fit(*given, **options)
        by_run.append(sum(compilations))
        return results

    monkeypatch.setattr(Sweep, "_fit", counted)
    jax.monitoring.register_event_duration_secs_listener(count)
    sweep = "base_lr=0.01,0.02; weight_decay=0,1; layer_decay=1,0.5; head_lr_scale=1,2"
    try:
        outcome = train(*flags_of(sweep=sweep, total_steps=3, keep_models=False), recipe=SWEEP)
    finally:
        jax.monitoring.unregister_event_duration_listener(count)
    assert outcome.status == 0
    assert (by_run[0] > 0, by_run[1:]) == (True, [0] * 16)
    assert len({x["validation_loss"] for x in read_results(train.workdir)["trials"]}) == 16


def points(sweep, *flags):
    settings = settings_of("--config=demo", f"--config.sweep={sweep}", *flags)
    require_keys_read(settings)
    return grid(settings)


def test_a_sweep_takes_keys_of_every_type():
    assert points(" model.patches.size = (2,2), (4, 4) ;pp.flip=true; base_lr=1,;") == [
        {"model.patches.size": size, "pp.flip": True, "base_lr": 1.0} for size in ((2, 2), (4, 4))
    ]
    assert points("lora.targets='query,value',mlp; method=lora") == [
        {"lora.targets": targets, "method": "lora"} for targets in ("query,value", "mlp")
    ]
    assert points("pp.resize=None,12; optimizer=sgd")[0] == {"pp.resize": None, "optimizer": "sgd"}


def test_a_flag_pins_a_key_of_the_recipes_sweep():
    assert grid(settings_of("--config=vtab:linear", "--config.base_lr=0.5")) == [
        {"base_lr": 0.5, "weight_decay": decay} for decay in (0, 0.1)
    ]
    assert settings_of("--config=vtab:full", "--config.sweep=layer_decay=0.75,1").base_lr == 1e-4


@pytest.mark.parametrize(
    ("sweep", "flags", "message"),
    [
        ("base_lt=1,2", [], "Did you mean base_lr?"),
        ("base_lr=1,fast", [], "base_lr must be of type float, not 'fast'"),
        ("base_lr=1,2 batch=3", [], "base_lr must be of type float"),
        ("batch=8,0", [], "at least 1"),
        ("batch=8,True", [], "of type int"),
        ("base_lr", [], "name base_lr once"),
        ("base_lr=1,1.0", [], "different values"),
        ("pp.test=a,b", [], "can't be swept"),
        ("lora.rank=2,4", [], "lora.rank would have no effect"),
        ("epochs=1,2", ["--config.total_steps=3"], "because total_steps is set"),
        ("batch=8,16", ["--config.batch=8"], "both set and swept"),
        ("batch=8,16", ["--config.seeds=1,1"], "different whole numbers"),
        (f"batch={str([*range(1, 1002)])[1:-1]}", [], "the limit is 1,000"),
    ],
    ids=range(13),
)
def test_mistakes_in_a_sweep(sweep, flags, message):
    with pytest.raises(UserError, match=message):
        points(sweep, *flags)


def test_a_sweep_never_validates_on_test_images(colours, tmp_path):
    def validation(data, *flags):
        settings = settings_of(*SWEEP, f"--config.dataset={data}", *flags)
        named = named_data(settings)
        apart = run_splits.separate_splits(named, Sweep(settings).make_owner(named))
        return sweep_splits(apart, settings).validation

    assert np.bincount(validation(colours).labels()).tolist() == [3, 3, 3]
    data = shutil.copytree(colours, tmp_path / "data")
    shutil.copytree(data / "test", data / "val")
    assert validation(data).name == "the last fifth of train"
    shutil.rmtree(data / "val")
    colour_folders(data / "val", 7, seed=2)
    assert validation(data).name == "validation"
    assert validation(data, "--config.pp.test=val").name == "the last fifth of train"
    for key in ("pp.validation=test[:5]", "pp.validation=train[:5]", "pp.train=train+test"):
        with pytest.raises(UserError, match="has images of"):
            validation(data, f"--config.{key}")
    with pytest.raises(UserError, match="has images of test"):
        validation("digits", "--config.pp.validation=test[:100]")


def test_the_heading_names_no_value_that_is_swept():
    heading = Sweep(
        settings_of("--config=demo", "--config.sweep=method=full,lora; seed=4,5")
    ).heading()
    assert (heading["method"], heading["seeds"]) == (None, None)


def test_a_dry_run_lists_the_settings_and_one_run_refuses_them(train, colours):
    assert "Setting 3: base_lr=0.03\nSeeds: 0\nParameters" in train("--dry_run", recipe=SWEEP).out
    with pytest.raises(UserError, match=r"transfer\.run\.train"):
        run.train(settings_of(*SWEEP, f"--config.dataset={colours}"), train.workdir)
    assert not train.workdir.exists()
