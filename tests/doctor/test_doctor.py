"""`vit-jax doctor`: sound here, and failing by name when something is spoiled."""

import json
import re
import threading
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.devices.test_accelerators import with_nan_gradient
from tests.integration.test_hosts import two_hosts
from tests.samples import finish, flags_of
from tests.scenes import TINY_HEADS, label_folder
from vit_jax import models
from vit_jax.checkpoints.saved import SavedRun
from vit_jax.data.augment import randaugment
from vit_jax.doctor import check, fast_paths
from vit_jax.io import storage
from vit_jax.ops import activations, attention, convolution, hardware, matmul, norm
from vit_jax.ops.detection import roi_align

pytestmark = pytest.mark.slow

TINY = ["model.transformer.num_layers=1", "model.hidden_size=12", "model.transformer.mlp_dim=8"]
TINY = [f"--config.{key}" for key in (*TINY, "pp.crop=32", "aug.randaugment=none")]
FAULTS = {
    "NaN": (lambda x: x * jnp.nan, "not finite"),
    "wrong": (lambda x: x * 1.1, "is off by|differ by"),
    "gradient": (with_nan_gradient, "the gradient of the .* is not finite"),
}


@pytest.fixture
def doctor(command, monkeypatch):
    """Runs it with short timings, and gives its status, its checks by name and its log."""
    monkeypatch.setattr(check, "_SECONDS", 0.01)

    def run(*flags):
        status, out, err = command("doctor", "--json", *flags)
        checks = {x["name"]: x for x in json.loads(out)["checks"]}
        assert status == (not all(x["passed"] for x in checks.values()))
        return status, checks, err

    return run


def spoil(monkeypatch, owner, name, fault):
    sound = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args, **kwargs: fault(sound(*args, **kwargs)))


def test_every_check_passes_here_and_the_workdir_is_left_alone(doctor, tmp_path):
    (tmp_path / "mine").touch()
    status, checks, _ = doctor(f"--workdir={tmp_path}", *TINY)
    assert status == 0, checks
    assert len(checks) == 14 and all([*x] == ["name", "passed", "detail"] for x in checks.values())
    assert f"jax {jax.__version__}" in checks["versions"]["detail"]
    assert "times the step's" in checks["loader"]["detail"]
    assert str(tmp_path) in checks["checkpoint"]["detail"]
    assert [path.name for path in tmp_path.iterdir()] == ["mine"]


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("name", "owner", "function", "fault"),
    [
        *(("attention", attention, "attention", fault) for fault in FAULTS),
        ("layer_norm", norm, "_layer_norm", "wrong"),
        slow("matmul", matmul, "affine", "wrong"),
        slow("gelu", activations, "_gelu", "gradient"),
        slow("convolution", convolution, "_depthwise", "wrong"),
        slow("roi_align", roi_align, "_crop", "NaN"),
        slow("randaugment", randaugment, "apply_to_batch", "wrong"),
    ],
)
def test_a_spoiled_fast_path_fails_by_name(doctor, monkeypatch, name, owner, function, fault):
    monkeypatch.setattr(fast_paths, "ATTENTION", {"a small case": (5, 64, 8)})
    spoil(monkeypatch, owner, function, FAULTS[fault][0])
    _, checks, log = doctor(f"--only={name},devices")
    assert checks["devices"]["passed"] and f"Error: These checks failed: {name}." in log
    assert re.search(FAULTS[fault][1], checks[name]["detail"])


def test_float32_that_is_really_tf32_fails(doctor, monkeypatch):
    def as_tf32(x, kernel, precision):
        rounded = (jax.lax.reduce_precision(y, 8, 10) for y in (x, kernel))
        return jnp.matmul(*rounded)

    monkeypatch.setattr(matmul, "matmul", as_tf32)
    assert (
        "is off by" in doctor("--only=matmul", "--config.precision=float32")[1]["matmul"]["detail"]
    )


def test_a_failure_on_one_host_keeps_the_hosts_in_step(monkeypatch):
    barrier, said, own = threading.Barrier(2, timeout=30), [None, None], threading.local()

    def gather(value):
        said[own.host] = value
        barrier.wait()
        values = [*said]
        barrier.wait()
        return values

    def examine(host):
        own.host, batches = host, (1 / n for n in range(2 if host else 10**6, -1, -1))
        return check.run_check("loader", lambda: str(check.seconds_for(batches.__next__)))

    monkeypatch.setattr(check.hosts, "gather", gather)
    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(examine, range(2))
    assert first == second == ("loader", False, "In process 1: ZeroDivisionError: division by zero")


def test_a_students_step_has_its_teacher_and_no_share_of_peak(doctor, trained, colours):
    keys = {"teacher": trained, "dataset": colours, "batch": 2}
    status, checks, _ = doctor("--only=step,peak", *TINY, *flags_of(**keys))
    assert status == 0 and "of that" not in checks["peak"]["detail"], checks


def test_a_wrong_sum_over_devices_fails(doctor, monkeypatch):
    spoil(monkeypatch, jax.lax, "psum", lambda x: x.at[5].add(1))
    assert "is wrong on 1 of" in doctor("--only=collective")[1]["collective"]["detail"]


def test_a_checkpoint_that_changes_or_can_not_be_written_fails(doctor, monkeypatch, tmp_path):
    spoil(monkeypatch, SavedRun, "optimizer", lambda state: jax.tree.map(lambda x: x + 1, state))
    flags = ["--only=checkpoint", *TINY]
    assert "came back changed" in doctor(*flags)[1]["checkpoint"]["detail"]
    (tmp_path / "file").touch()
    status, checks, _ = doctor(*flags, f"--workdir={tmp_path}/file/run")
    assert status == 1 and f"{tmp_path}/file" in checks["checkpoint"]["detail"]


@pytest.mark.parametrize(("driver", "extra"), [("550.54.15", "cuda12"), ("580.65.06", "cuda")])
def test_a_gpu_that_jax_passed_over_names_the_extra(doctor, monkeypatch, tmp_path, driver, extra):
    (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\necho 'NVIDIA H100, {driver}'\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    values = jax.config.values | {"jax_platforms": None}  # Only as doctor reads it.
    monkeypatch.setattr(type(jax.config), "values", property(lambda _: values))
    assert f"'vit_jax[{extra}]'" in doctor("--only=devices")[1]["devices"]["detail"]


def test_a_backend_that_can_not_start_is_reported(command, monkeypatch):
    def devices():
        raise RuntimeError("The driver is too old.")

    monkeypatch.setattr(jax, "devices", devices)
    outcome = command("doctor")
    assert "These checks failed: devices." in outcome.refusal()
    assert re.search(r"^ok +versions.*^FAILED +devices +The driver is", outcome.out, re.M | re.S)


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--only=atention", "no check 'atention'"),
        ("--config.bach=8", "bach"),
        ("--config.seeds=0,1", "tries one run"),
    ],
)
def test_mistakes(command, flag, message):
    assert message in command("doctor", flag).refusal()


@pytest.mark.parametrize(
    ("case", "name", "size"),
    [("ViT-H/14", "ViT-H_14", 224), ("PVT at 256 px", "pvt_v2_b1", 256)],
)
def test_the_shapes_are_those_of_the_models(monkeypatch, case, name, size):
    seen, short = [], {"num_layers": 2} if name.startswith("ViT") else {"depths": (1, 0, 0, 0)}
    module = models.get_model(name, image_size=size, precision="bfloat16", **short)
    monkeypatch.setattr(hardware, "is_ampere_or_newer", lambda: True)
    with attention.fusing_only(seen.append):
        images = np.zeros((1, size, size, 3), np.float32)
        jax.eval_shape(lambda: module.init(jax.random.key(0), images, train=False))
    assert fast_paths.ATTENTION[case] in {(x.queries, x.keys, x.head_size) for x in seen}


def test_two_hosts_give_one_report_that_names_the_faulty_one(tmp_path):
    program = """
import sys
from vit_jax import cli
from vit_jax.doctor import check
from vit_jax.ops import norm
check._SECONDS = 0.01
if "--process_id=1" in sys.argv:
    norm._layer_norm = lambda x, scale, bias, eps: x * scale + bias
sys.exit(cli.run(sys.argv[1:]))
"""
    flags = ["--only=versions,collective,layer_norm,checkpoint", f"--workdir={tmp_path}", *TINY]
    hosts = two_hosts("doctor", *flags, python=["-c", program])
    first, second = (finish(host, status=1) for host in hosts)
    assert "summed over 4 device(s)" in first and "summed" not in second
    assert re.search("FAILED +layer_norm +In process 1: ", first)
    assert all("These checks failed: layer_norm." in output for output in (first, second))
    assert not [*tmp_path.iterdir()]


def test_a_dense_recipe_with_split_weights_and_a_bucket(doctor, bucket, backbone, tmp_path):
    keys = {f"head.{name}": x for name, x in TINY_HEADS["semantic_fpn"].items()}
    keys |= {"head.num_classes": 4, "head.ignore_label": 255, "pp.crop": 32, "batch": 2}
    keys |= {"dataset": label_folder(tmp_path), "pretrained": backbone, "sharding": "fsdp"}
    flags = ["--config=semantic_fpn:testing", *flags_of(**keys), f"--workdir={bucket}/run"]
    status, checks, _ = doctor("--only=step,loader,peak,checkpoint", *flags)
    assert status == 0 and "SemanticFPN" in checks["step"]["detail"], checks
    assert not storage.files_under(storage.locate(f"{bucket}/run"))
