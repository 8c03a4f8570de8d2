"""Runs of two processes on loopback, and of weights that are split among devices."""

import re
import shutil
import signal
import socket

import numpy as np
import pytest

from tests.checkpoints.files import opened_by_orbax, stored_arrays
from tests.samples import (
    AUGMENTED,
    TINY_RUN,
    finish,
    launch,
    params_of,
    read_metrics,
    read_results,
    wait_until,
)
from vit_jax import cli
from vit_jax.checkpoints.saved import SavedRun
from vit_jax.models.params.tree import flatten

pytestmark = pytest.mark.slow

STEPS = 100
# A host that only joins the others, and then does what follows.
JOINED = """
import signal, sys, time
from absl import flags
from vit_jax.cli import launch
from vit_jax.devices import hosts
launch.define_flags(values := flags.FlagValues())
values(sys.argv)
launch.connect(values)
hosts.gather(0)
"""
# A host that has its shards of a small model, and is given a folder.
SHARDED = """
import dataclasses, pathlib, sys, jax
from tests.samples import flip, model_of, tiny_vit
from vit_jax.checkpoints.saved import SavedRun
from vit_jax.devices.sharding import LAYOUTS
from vit_jax.errors import UserError
from vit_jax.training.saver import Saver
folder, (address, _, host) = pathlib.Path(sys.argv[1]), (x.split("=")[1] for x in sys.argv[2:])
jax.distributed.initialize(address, 2, int(host), cluster_detection_method="deactivate")
weights, layout = model_of(tiny_vit(num_layers=1, mlp_dim=2048)).to_weights(), LAYOUTS["fsdp"]
weights = dataclasses.replace(weights, params=layout.place(weights.params))
"""


@pytest.fixture(scope="module")
def flags(colours):
    keys = ["optimizer=sgd", "optim_dtype=float32", "base_lr=0.01", "ema_decay=0.9"]
    keys += ["model.transformer.dropout_rate=0", "model.hidden_size=12", f"dataset={colours}"]
    keys += [f"total_steps={STEPS}", "checkpoint_every=50", "progress_every=1"]
    keys += ["aug.randaugment=none"]  # It takes long to compile.
    return [*TINY_RUN, *AUGMENTED, *(f"--config.{key}" for key in keys)]


@pytest.fixture(scope="module")
def alone(flags, tmp_path_factory):
    workdir = tmp_path_factory.mktemp("alone")
    assert cli.run([*flags, f"--workdir={workdir}"]) == 0
    return workdir


def two_hosts(*arguments, second=(), devices=(2, 2), **how):
    with socket.create_server(("127.0.0.1", 0)) as server:
        joining = [f"--coordinator=127.0.0.1:{server.getsockname()[1]}", "--num_processes=2"]
    return [
        launch(*arguments, *joining, f"--process_id={host}", *own, devices=devices[host], **how)
        for host, own in enumerate([(), second])
    ]


def assert_same_run(workdir, alone):
    ours = params_of(workdir)
    for name, array in params_of(alone).items():
        np.testing.assert_allclose(ours[name], array, atol=1e-5, err_msg=name)
    losses = ([row["train_loss"] for row in read_metrics(path)] for path in (workdir, alone))
    np.testing.assert_allclose(*losses, atol=1e-5)
    assert read_results(workdir)["examples"] == 21
    assert read_results(workdir)["loss"] == pytest.approx(read_results(alone)["loss"], abs=1e-5)


@pytest.mark.parametrize("sharding", ["pmap", "fsdp"])
def test_two_hosts_end_as_one_does(flags, alone, tmp_path, sharding):
    first, second = map(
        finish, two_hosts(*flags, f"--workdir={tmp_path}", f"--config.sharding={sharding}")
    )
    assert "Devices: 4 x cpu" in first
    assert "Step" not in second
    assert (tmp_path / "train.log").read_text().count("Step 1/") == 1
    assert len(list(tmp_path.glob("events.*"))) == 1
    assert sorted(path.name for path in tmp_path.glob("checkpoints/*")) == ["100", "50"]
    if sharding == "fsdp":  # Nothing is gathered, so each of the four shards has its own file.
        assert len([*tmp_path.glob("checkpoints/100/params/embedding.kernel/[0-9]*")]) == 4
    assert_same_run(tmp_path, alone)


def test_sigterm_to_one_host_stops_both_and_any_layout_goes_on(flags, alone, tmp_path):
    arguments = [*flags, f"--workdir={tmp_path}"]
    shutil.copytree(alone, tmp_path, dirs_exist_ok=True)
    shutil.rmtree(tmp_path / "checkpoints" / str(STEPS))
    (tmp_path / "train.log").write_text("")
    slow = ["--config.sharding=fsdp", "--config.eval_every=1"]
    hosts = two_hosts(*arguments, *slow)
    wait_until(lambda: "Step 51/" in (tmp_path / "train.log").read_text(), hosts[0])
    hosts[1].terminate()
    (step,) = {re.search(r"Saved step (\d+)", finish(host, status=143))[1] for host in hosts}
    assert SavedRun(tmp_path).steps() == [50, int(step)]
    assert cli.run(arguments) == 0
    assert_same_run(tmp_path, alone)


def test_a_sigterm_before_the_first_step_of_a_resumed_run_is_kept():
    program = """
if not hosts.is_first():
    signal.raise_signal(signal.SIGTERM)
time.sleep(2)  # Meanwhile the hosts agree to stop at the step after 0.
with hosts.catching_sigterm() as should_stop:
    for step in range(5001, 5100):
        if should_stop(step):
            print("Stopped at", step)
            break
        hosts.gather(time.sleep(0.05))
"""
    hosts = two_hosts(python=["-c", JOINED + program])
    assert len({re.search(r"Stopped at (\d+)", finish(host))[1] for host in hosts}) == 1


@pytest.mark.parametrize("frozen", [0, 1])
def test_a_frozen_host_ends_the_other_in_the_stated_time(frozen):
    """Unlike one that is killed, it closes no connection."""
    program = "print('Joined', flush=True)\nwhile True: hosts.gather(time.sleep(0.2))"
    hosts = two_hosts("--host_timeout=6", python=["-c", JOINED + program])
    try:
        assert all("Joined\n" in host.stdout for host in hosts)
        hosts[frozen].send_signal(signal.SIGSTOP)
        output = hosts[1 - frozen].communicate(timeout=6 + 30)[0]
        assert hosts[1 - frozen].returncode and "heartbeat" in output.lower(), output
    finally:
        for host in hosts:
            host.kill()
            host.wait()


def test_hosts_with_unequal_devices_are_refused():
    for host in two_hosts(python=["-c", JOINED], devices=(2, 1)):
        assert "process 0 has 2, process 1 has 1" in finish(host, status=1)


def test_one_hosts_failed_save_and_a_folder_that_is_not_shared_end_both(tmp_path):
    program = """
import resource
limits = resource.getrlimit(resource.RLIMIT_FSIZE)
with Saver(layout) as saver:
    for name, step, full in [("a", 1, ""), ("a", 2, "1"), ("a", 3, "0"), (host, 1, "")]:
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]) if host == full else limits)
        try:
            saver.save(SavedRun(folder / name, kept=1), step, weights, None, {}, None)
            while full:
                saver.check()
            saver.wait()
        except UserError as error:
            print(error)
"""
    for output in map(finish, two_hosts(SHARDED + program, tmp_path, python=["-c"])):
        for step in (2, 3):
            assert re.search(rf"Can't save step {step} .*\(File too large\).* 1 is whole", output)
        assert "choose a --workdir that they share" in output
    saved = SavedRun(tmp_path / "a")
    assert saved.steps() == [1] and saved.weights({}).params
    saved.tidy()  # As a resume does, for writes that were still under way when the save failed.
    assert [path.name for path in saved.folder.iterdir()] == ["1"]


def test_a_resume_of_two_hosts_reads_each_shard_once_and_never_holds_the_whole(flags, tmp_path):
    program = """
import jax, tensorstore, tracemalloc
from vit_jax.main import launch
from vit_jax.training import loop, run

def bytes_read():
    (metric,) = tensorstore.experimental_collect_matching_metrics(
        "/tensorstore/kvstore/file/bytes_read", include_zero_metrics=True
    )
    return metric["values"][0]["value"]

def traced(*arguments, restore=run.restore_newest):
    import orbax.checkpoint
    tracemalloc.start()
    restored = restore(*arguments)
    leaves = jax.tree.leaves(restored.arrays)
    print("Whole:", sum(x.nbytes for x in leaves))
    return restored

def measure(self, run=loop.Trainer.run):
    arrays = (x.addressable_shards for x in jax.live_arrays())
    buffers = {x.data.unsafe_buffer_pointer(): x.data.nbytes for shards in arrays for x in shards}
    print("Read:", bytes_read(), "Devices:", sum(buffers.values()))
    print("Host:", tracemalloc.get_traced_memory()[1])
    tracemalloc.stop()
    run(self)

run.restore_newest, loop.Trainer.run = traced, measure
launch()
"""
    keys = ["model.hidden_size=768", "model.transformer.mlp_dim=4096", "sharding=fsdp"]
    keys += ["total_steps=2", "checkpoint_every=1"]
    arguments = [*flags, *(f"--config.{key}" for key in keys), f"--workdir={tmp_path}"]
    for host in two_hosts(*arguments, devices=(1, 1)):
        finish(host)
    unbroken = stored_arrays(tmp_path / "checkpoints/2")
    shutil.rmtree(tmp_path / "checkpoints/2")
    for output in map(finish, two_hosts(program, *arguments, devices=(1, 1), python=["-c"])):
        sizes = {name: int(size) for name, size in re.findall(r"(\w+): (\d{6,})", output)}
        print(sizes)
        for name in ("Read", "Devices", "Host"):
            assert sizes[name] < 0.7 * sizes["Whole"], sizes
        assert sizes["Read"] == pytest.approx(sizes["Whole"] / 2, rel=0.05)
    np.testing.assert_equal(stored_arrays(tmp_path / "checkpoints/2"), unbroken)
    np.testing.assert_equal(flatten(opened_by_orbax(tmp_path)), unbroken["params"])


def test_damage_in_one_hosts_shard_sends_both_back(tmp_path):
    program = """
from vit_jax.devices import hosts
from vit_jax.training.resume import restore_newest
with Saver(layout) as saver:
    for step in (1, 2, 3):
        saver.save(SavedRun(folder, kept=3), step, weights, None, {}, None)
    saver.wait()
if host == "1":
    def shards(step):
        files = folder.glob(f"checkpoints/{step}/params/embedding.kernel/[0-9]*")
        return max(files)  # The last shard is this host's.
    flip(shards(2), 77)
    shards(3).unlink()
hosts.gather(None)
for _ in range(5):  # Whether other reads are still going on when one fails is a matter of chance.
    print("Step", restore_newest(SavedRun(folder), layout.restore_sharding).step)
"""
    for output in map(finish, two_hosts(SHARDED + program, tmp_path, python=["-c"])):
        assert output.count("Step 1") == 5 and "3 is damaged" in output
        assert "2 is damaged (the array" in output
        assert "Traceback" not in output and "never awaited" not in output


def test_hosts_with_different_commands_are_refused(flags, tmp_path):
    for host in two_hosts(*flags, f"--workdir={tmp_path}/run", second=["--config.seed=1"]):
        assert "Error: The hosts differ in seed" in finish(host, status=1)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--coordinator=127.0.0.1:1"], "--num_processes and --process_id"),
        (["--coordinator=127.0.0.1", "--num_processes=2", "--process_id=0"], "HOST:PORT"),
        (["--coordinator=127.0.0.1:1", "--num_processes=2", "--process_id=2"], "from 0 to 1"),
        (["--host_timeout=10"], "goes with --coordinator"),
        (["--expect_devices=32"], "--expect_devices is 32, but the run has 1 x cpu"),
    ],
)
def test_mistakes_in_joining(train, arguments, message):
    assert message in train(*arguments).refusal()


def test_fsdp_on_eight_devices_holds_under_a_sixth_of_vit_l():
    program = """
import jax, numpy as np
from vit_jax import models
from vit_jax.models.params.tree import nest, param_shapes
from vit_jax.config.settings import Settings
from vit_jax.models.params.roles import roles_of
from vit_jax.optim.optimizer import make_optimizer
from vit_jax.devices.sharding import LAYOUTS
shapes = param_shapes(models.get_model("ViT-L_16", image_size=224))
params = nest({name: jax.ShapeDtypeStruct(shape, np.float32) for name, shape in shapes.items()})
optimizer = make_optimizer(Settings(optimizer="adamw"), roles_of)
state = jax.tree.leaves(LAYOUTS["fsdp"].abstract((params, jax.eval_shape(optimizer.init, params))))
print(sum(np.prod(x.shape) * x.dtype.itemsize for x in state))
print(sum(np.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in state))
"""
    whole, each = map(float, finish(launch(program, devices=8, python=["-c"])).split())
    assert whole > 3e9
    assert each < whole / 6


def test_a_host_that_is_slow_to_end_is_waited_for_and_one_host_prepares_the_data(tmp_path):
    program = f"""
import os, pathlib, types, jax
from vit_jax.config.settings import Settings
from vit_jax.errors import StoppedError
from vit_jax.training import run

def prepare(*_):
    ready = pathlib.Path({str(tmp_path)!r}, "ready")
    if not ready.exists():
        print("Preparing")
        time.sleep(1)
        ready.touch()

run.task_of = lambda *_: types.SimpleNamespace(data=prepare)
run.named_data(Settings(dataset="cifar10"))
try:
    with hosts.ending_together():
        time.sleep(4 * hosts.is_first())  # A tracker is closing.
        raise StoppedError
except StoppedError:
    sys.exit(143)
"""
    joined = JOINED.replace("launch.connect", "launch._SHUTDOWN_TIMEOUT = 2\nlaunch.connect")
    outputs = [finish(host, status=143) for host in two_hosts(python=["-c", joined + program])]
    assert ["Preparing" in output for output in outputs] == [True, False]
