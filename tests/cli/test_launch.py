"""Slurm and TPU pods, simulated. JAX's own detection never runs: `initialize` is a stand-in."""

import importlib.metadata
import os
import subprocess
import tomllib
from types import SimpleNamespace

import jax
import pytest

from tests.paths import ROOT

EIGHT = {"CUDA_VISIBLE_DEVICES": "0,1,2,3,4,5,6,7"}


def slurm(layout, node, task):
    return {"SLURM_STEP_TASKS_PER_NODE": layout, "SLURM_NODEID": node, "SLURM_LOCALID": task}


@pytest.fixture
def environment(monkeypatch):
    prefixes = ("SLURM_", "OMPI_", "CUDA_VISIBLE", "JAX_LOCAL_DEVICE")
    for name in [name for name in os.environ if name.startswith(prefixes)]:
        monkeypatch.delenv(name)
    return lambda values: [monkeypatch.setenv(name, str(x)) for name, x in values.items()]


@pytest.fixture
def joins(monkeypatch):
    """The arguments of each attempt to join, which then fails."""
    calls = []

    def initialize(**arguments):
        calls.append(arguments)
        raise RuntimeError("no cluster")

    monkeypatch.setattr(jax.distributed, "initialize", initialize)
    return calls


@pytest.mark.parametrize(
    ("variables", "gpus"),
    [
        (slurm("1(x4)", 3, 0) | EIGHT, []),
        (slurm("2(x3),1", 3, 0), []),
        (slurm("2(x3),1", 2, 1) | EIGHT, [4, 5, 6, 7]),
        (slurm("8(x4)", 0, 5) | EIGHT, [5]),
        (slurm("8", 0, 5) | {"CUDA_VISIBLE_DEVICES": "0"}, []),
        (slurm("4", 0, 3) | {"CUDA_VISIBLE_DEVICES": "0,1", "SLURM_GPUS_PER_TASK": 2}, []),
        (slurm("8", 0, 5) | EIGHT | {"SLURM_GPUS_PER_TASK": 1}, [5]),  # With --gpu-bind=none.
        (slurm("4", 0, 1) | EIGHT | {"SLURM_GPUS_PER_TASK": "h100:2"}, [2, 3]),
        (slurm("8", 0, 5), None),
        (slurm("1", 0, 0) | EIGHT | {"JAX_LOCAL_DEVICE_IDS": "2"}, None),
        ({"OMPI_COMM_WORLD_LOCAL_SIZE": 1, "OMPI_COMM_WORLD_LOCAL_RANK": 0}, []),
        ({}, None),
    ],
)
def test_the_tasks_of_a_node_use_all_its_gpus(train, environment, joins, variables, gpus):
    environment(variables)
    assert "Can't join the other processes: no cluster" in train("--detect_cluster").refusal()
    assert [call["local_device_ids"] for call in joins] == [gpus]


def test_tasks_that_do_not_fit_the_gpus_or_the_run(train, environment, joins):
    environment(slurm("16", 0, 0) | EIGHT | {"SLURM_STEP_NUM_TASKS": 16})
    assert "16 tasks can't share this node's 8 GPUs" in train("--detect_cluster").refusal()
    assert not joins
    assert "16 tasks were started, and this run has 1" in train("--expect_devices=8").err
    environment(slurm("3", 0, 0))
    assert "leave 2 of this node's 8 GPUs idle" in train("--detect_cluster").err


def test_a_pod_that_was_not_joined_is_refused_before_anything_is_written(train, monkeypatch):
    chips = [SimpleNamespace(process_index=n // 4) for n in range(16)]
    monkeypatch.setattr(jax, "devices", lambda: chips)
    message = train().refusal()
    assert "one of 4 hosts" in message and "--detect_cluster" in message
    assert not train.workdir.exists()


def test_there_is_an_extra_for_each_cuda_that_jax_has():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    theirs = importlib.metadata.metadata("jax").get_all("Provides-Extra")
    for name in ("cuda12", "cuda13", "tpu"):
        assert name in theirs and project["optional-dependencies"][name] == [f"jax[{name}]"]


def run_script(name, arguments, folder, programs, **variables):
    """Runs an example with stand-ins for some programs, and returns the status."""
    for program, text in programs.items():
        (folder / program).write_text(f"#!/bin/bash\n{text}\n")
        (folder / program).chmod(0o755)
    variables |= {"PATH": f"{folder}:/usr/bin:/bin", "HOME": str(folder)}
    command = [ROOT / "examples" / name, *arguments]
    return subprocess.run(command, cwd=folder, env=variables, timeout=60).returncode


OUT_OF_TIME = "sleep 0.2; kill -USR1 $PPID; until [[ -e told ]]; do sleep 0.05; done; sleep 0.2; "


@pytest.mark.parametrize(
    ("run", "status", "requeues"),
    [(OUT_OF_TIME, 143, True), (OUT_OF_TIME, 0, False), ("", 1, False), ("", 143, False)],
    ids=["stopped", "ended in time", "failed", "cancelled"],
)
def test_the_slurm_script_requeues_only_a_run_that_ran_out_of_time(tmp_path, run, status, requeues):
    programs = {
        "srun": f'echo "$@" > started; {run}exit {status}',
        "scancel": '[[ "$*" == "--signal=TERM 7" ]] && touch told',
        "scontrol": '[[ "$*" == "requeue 7" ]] && touch requeued',
    }
    job = {"JOB_ID": "7", "JOB_NUM_NODES": "4", "GPUS_ON_NODE": "8", "CPUS_PER_TASK": "64"}
    job = {f"SLURM_{name}": x for name, x in job.items()}
    assert run_script("slurm.sh", ["--config=x"], tmp_path, programs, **job) == status
    started = (tmp_path / "started").read_text()
    assert started.endswith("vit-jax --config=x --detect_cluster --expect_devices=32\n")
    assert (tmp_path / "requeued").exists() == requeues


def test_the_pod_script_hands_each_host_its_arguments_whole(tmp_path):
    programs = {
        "gcloud": 'last=${!#}; bash -c "${last#--command=} wait"',
        "vit-jax": r'printf "%s\n" "$@"',
    }
    flag = "--config.model.sr_ratios=(4, 2, 1, 1)"
    assert run_script("tpu_pod.sh", ["pod", "zone", "32", flag], tmp_path, programs) == 0
    logged = (tmp_path / "vit_jax.log").read_text().splitlines()
    assert logged == [flag, "--detect_cluster", "--expect_devices=32"]
