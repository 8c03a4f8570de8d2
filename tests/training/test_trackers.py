"""Trackers. The real packages run offline and on a local file, with their reporting off."""

import importlib.machinery
import json
import shutil
import socket
import sys
import types
from unittest import mock

import pytest

from tests.samples import TINY_RUN, read_metrics, read_results, settings_of
from vit_jax.errors import DivergedError, StoppedError
from vit_jax.training.logging import trackers, tracking
from vit_jax.training.workdir import Workdir

QUIET = {
    "WANDB_MODE": "offline",
    "WANDB_ERROR_REPORTING": "false",
    **{f"WANDB_X_DISABLE_{x}": "true" for x in ("STATS", "META", "MACHINE_INFO", "VIEWER")},
    "WANDB_DISABLE_GIT": "true",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_DISABLE_AGENT_HINT": "true",
    "DO_NOT_TRACK": "true",
}


class Fake:
    """Keeps its runs in memory, and fails at the steps in `broken`."""

    def __init__(self):
        self.runs, self.broken = {}, set()

    def __call__(self, folder, config, id):
        self.fail_at(0)
        self.id = id or str(len(self.runs))
        self.run = self.runs.setdefault(self.id, {"config": config, "rows": [], "results": {}})
        return self

    def fail_at(self, step):
        if step in self.broken:
            raise ConnectionError("no server")

    def log(self, step, scalars):
        self.fail_at(step)
        self.run["rows"].append({"step": step, **scalars})

    def conclude(self, step, results):
        self.run["results"] = results

    def close(self, ending):
        self.run["ending"] = ending


def mlflow_runs(_):
    import mlflow

    client, runs = mlflow.MlflowClient(), []
    endings = {"FINISHED": "finished", "KILLED": "stopped", "FAILED": "failed"}
    for run in client.search_runs([client.get_experiment_by_name("vit_jax").experiment_id]):
        rows, results = {}, {}
        for name, value in run.data.metrics.items():
            history = client.get_metric_history(run.info.run_id, name)
            assert len({x.step for x in history}) == len(history)
            if name.startswith("results/"):
                results[name.removeprefix("results/")] = value
                continue
            for x in history:
                rows.setdefault(x.step, {"step": x.step})[name] = x.value
        runs.append(
            {
                "config": {"weight_decay": float(run.data.params["weight_decay"])},
                "rows": [rows[step] for step in sorted(rows)],
                "results": results,
                "ending": endings[run.info.status],
            }
        )
    return runs


def wandb_runs(folder):
    """From the files that `wandb sync` would upload. Each start of a run has one."""
    from wandb.proto.wandb_internal_pb2 import Record

    def values(items):
        return {x.key or ".".join(x.nested_key): json.loads(x.value_json) for x in items}

    runs = {}
    for path in sorted(folder.rglob("offline-run-*/*.wandb"), key=lambda x: x.stat().st_mtime):
        run = runs.setdefault(path.name, {"config": {}, "rows": [], "summary": {}})
        for record in map(Record.FromString, records_of(path.read_bytes())):
            run["config"] |= values(record.config.update)
            run["summary"] |= values(record.summary.update)
            if record.HasField("history"):
                row = {x: y for x, y in values(record.history.item).items() if x[0] != "_"}
                run["rows"].append({"step": record.history.step.num, **row})
            if record.HasField("exit"):
                run["ending"] = {0: "finished", 255: "stopped", 1: "failed"}[record.exit.exit_code]
        assert run["summary"]["status"] == run["ending"]
        run["results"] = {x[8:]: y for x, y in run["summary"].items() if x[:8] == "results/"}
    return [*runs.values()]


def records_of(log):
    """LevelDB's log format, after a header of 7 bytes: a sum, a length, a kind and a piece."""
    place, record = 7, b""
    while place < len(log):
        length, kind = int.from_bytes(log[place + 4 : place + 6], "little"), log[place + 6]
        record += log[place + 7 : (place := place + 7 + length)]
        place += -place % 32768 if -place % 32768 < 7 else 0
        if kind in (1, 4):
            yield record
            record = b""


@pytest.fixture
def fake(monkeypatch):
    package = types.ModuleType("wandb")
    package.__spec__ = importlib.machinery.ModuleSpec("wandb", None, origin="memory")
    monkeypatch.setitem(sys.modules, "wandb", package)
    monkeypatch.setitem(trackers.TRACKERS, "wandb", fake := Fake())
    return fake


@pytest.fixture(params=["wandb", "mlflow"])
def real(request, tmp_path, monkeypatch):
    """A tracker's name, and a function that reads its runs back."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = f"http://127.0.0.1:{server.getsockname()[1]}"
        places = dict.fromkeys(
            ["WANDB_BASE_URL", "WANDB_X_STATS_COREWEAVE_METADATA_BASE_URL"], address
        )
        places |= {f"WANDB_{x}DIR": str(tmp_path) for x in ("", "CACHE_", "CONFIG_", "DATA_")}
        places["MLFLOW_TRACKING_URI"] = f"sqlite:///{tmp_path}/mlflow.db"
        for name, value in (QUIET | places).items():
            monkeypatch.setenv(name, value)
        for name in ("MLFLOW_EXPERIMENT_NAME", "MLFLOW_EXPERIMENT_ID"):
            monkeypatch.delenv(name, raising=False)
        monkeypatch.chdir(tmp_path)
        package = pytest.importorskip(request.param, reason="`make test-install` installs it")
        read = {"wandb": wandb_runs, "mlflow": mlflow_runs}[request.param]
        yield request.param, lambda: read(tmp_path)
        if request.param == "wandb":
            package.teardown()
        server.setblocking(False)
        with pytest.raises(BlockingIOError):  # Nothing has called.
            server.accept()


def go(folder, tracker, steps, error=None):
    """Reports some steps from the start, as a run does that has no checkpoint."""
    workdir = Workdir(folder, settings_of(*TINY_RUN, "--config.dataset=digits", *tracker))
    with workdir.logging(), workdir.claim(0):
        for step in steps:
            workdir.report(step, {"loss": 1 / step})
        if error:
            raise error
        workdir.finish({"top1": 0.5})


def rows(*steps):
    return [{"step": step, "loss": 1 / step} for step in steps]


WANDB = ["--config.tracker=wandb"]


def test_a_real_tracker_gets_each_step_once_and_the_ending(real, tmp_path, caplog):
    (name, read), folder = real, tmp_path / "run"
    flags = [f"--config.tracker={name}"]
    for steps, error, ending in (
        ([1, 2], StoppedError, "stopped"),
        ([1, 2, 3], DivergedError, "failed"),
    ):
        with pytest.raises(error):
            go(folder, flags, steps, error())
        assert [(x["rows"], x["ending"]) for x in read()] == [(rows(*steps), ending)]
    go(folder, [*flags, "--config.prefetch=7"], [1, 2, 3, 4])
    (run,) = read()
    assert (run["rows"], run["ending"]) == (rows(1, 2, 3, 4), "finished")
    assert run["results"] == {"top1": 0.5} and f"{name} failed" not in caplog.text


def test_a_real_tracker_gets_each_run_of_a_sweep(real, train):
    name, read = real
    flags = [f"--config.tracker={name}", "--config.sweep=weight_decay=0.01,0.02"]
    for _ in range(2):
        outcome = train(*flags, "--config.total_steps=3")
        assert "Use it with" in outcome.err and f"{name} failed" not in outcome.err
    runs = read()
    assert len(runs) == 3 and {x["config"]["weight_decay"] for x in runs} == {0.01, 0.02}
    for folder in (train.workdir / x for x in ("trials/1", "trials/2", "seed0")):
        (run,) = (x for x in runs if x["rows"] == read_metrics(folder))
        results = {x: y for x, y in read_results(folder).items() if y is not None}
        assert run["ending"] == "finished" and run["results"].items() >= results.items()


SECRET = "https://me:s3cret@127.0.0.1/a.npz?X-Signature=s3cret#num_heads=2"


def test_a_tracker_gets_no_secret_of_an_address(fake, tmp_path):
    (tmp_path / "results.json").write_text(json.dumps({"best": {"pretrained": SECRET}}))
    (tmp_path / "metrics.jsonl").touch()
    config = {"pretrained": SECRET, "distil": {"teachers": (SECRET,)}, "batch": 8}
    with tracking.tracked("wandb", tmp_path, config, tmp_path / "results.json"):
        pass
    (run,), public = fake.runs.values(), "https://***@127.0.0.1/a.npz?***#num_heads=2"
    assert run["config"] == {"pretrained": public, "distil": {"teachers": [public]}, "batch": 8}
    assert run["results"] == {"best": {"pretrained": public}}


def test_a_real_tracker_stores_no_secret(real, tmp_path, monkeypatch):
    (name, _), results = real, tmp_path / "results.json"
    monkeypatch.setattr(sys, "argv", ["vit-jax", f"--config.pretrained={SECRET}"])
    results.write_text("{}")
    (tmp_path / "metrics.jsonl").touch()
    with tracking.tracked(name, tmp_path, {"pretrained": SECRET}, results):
        pass
    stored = b"".join(x.read_bytes() for x in tmp_path.rglob("*") if x.is_file())
    assert b"127.0.0.1/a.npz" in stored and b"s3cret" not in stored


def test_wandb_does_not_record_a_command_line_with_a_secret(fake, tmp_path, monkeypatch):
    sys.modules["wandb"].init = init = mock.Mock()
    for address, is_disabled in (("hf://me/model", False), (SECRET, True)):
        monkeypatch.setattr(sys, "argv", ["vit-jax", f"--config.pretrained={address}"])
        trackers.WandbRun(tmp_path, {}, None)
        assert init.call_args.kwargs["settings"].get("x_disable_meta", False) == is_disabled


def test_a_run_that_has_ended_is_sent_once(fake, train, trained):
    shutil.copytree(trained, train.workdir)
    assert train(*WANDB).status == 0
    (run,) = fake.runs.values()
    assert (run["rows"], run["results"]) == (read_metrics(trained), read_results(trained))
    assert (run["config"]["pp"]["crop"], run["ending"]) == (16, "finished")
    fake.broken = {0}
    assert "wandb failed" not in train(*WANDB).err


@pytest.mark.parametrize("step", [0, 2])
def test_a_failing_tracker_costs_a_warning_and_catches_up(fake, tmp_path, caplog, step):
    fake.broken = {step}
    go(tmp_path, WANDB, [1, 2, 3])
    assert read_metrics(tmp_path) == rows(1, 2, 3) and "no server" in caplog.text
    fake.broken = set()
    go(tmp_path, WANDB, [1, 2, 3])
    assert [(x["rows"], x["results"]) for x in fake.runs.values()] == [
        (rows(1, 2, 3), {"top1": 0.5})
    ]


@pytest.mark.parametrize("name", ["wandb", "mlflow"])
def test_a_missing_tracker_is_named_before_any_work(train, monkeypatch, name):
    monkeypatch.setitem(sys.modules, name, None)
    outcome = train(f"--config.tracker={name}", "--config.pretrained=absent.npz")
    assert f"vit_jax[{name}]" in outcome.refusal() and not train.workdir.exists()


def test_a_deleted_wandb_run_is_replaced(monkeypatch, tmp_path):
    def init(id, **_):
        if id in ("gone", "barred"):
            raise RuntimeError(
                "was previously created and deleted" if id == "gone" else "no access"
            )
        return mock.MagicMock()

    monkeypatch.setitem(sys.modules, "wandb", types.SimpleNamespace(init=init, Error=RuntimeError))
    assert trackers.WandbRun(tmp_path, {}, "kept").id == "kept"
    assert trackers.WandbRun(tmp_path, {}, "gone").id != "gone"
    with pytest.raises(RuntimeError, match="no access"):
        trackers.WandbRun(tmp_path, {}, "barred")
