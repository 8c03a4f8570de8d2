"""Times inference and a whole training step beside eager timm, taking turns in one run.

    python benchmarks/speed.py --models=ViT-B_16,pvt_v2_b1 --batch=8 --rounds=7

Each side runs in its best configuration: every candidate is timed, and the fastest is kept. The
training step is the one that `vit-jax train` takes, with clipping and AdamW. Needs the
`reference` extra.
"""

import itertools
import platform
import re
import statistics
import time
from collections.abc import Callable
from pathlib import Path

import jax
import numpy as np
import timm
import torch
from absl import app, flags

import vit_jax
from vit_jax.config.settings import Settings
from vit_jax.ops import hardware
from vit_jax.tasks.classification import Classification
from vit_jax.training import parallel
from vit_jax.training.optimizer import make_optimizer, make_schedule
from vit_jax.training.step import State, make_update

Step = Callable[[], object]

_PEERS = {
    "ViT-S_16": "vit_small_patch16_224",
    "ViT-B_16": "vit_base_patch16_224",
    "pvt_v2_b0": "pvt_v2_b0",
    "pvt_v2_b1": "pvt_v2_b1",
}
_SIZE, _CLASSES, _RATE = 224, 1000, 1e-4

_MODELS = flags.DEFINE_list("models", "ViT-B_16,pvt_v2_b1", f"Any of {', '.join(_PEERS)}.")
_BATCH = flags.DEFINE_integer("batch", 8, "Images in a step.", lower_bound=1)
_ROUNDS = flags.DEFINE_integer("rounds", 7, "Timed turns for each side.", lower_bound=1)


def our_step(name: str, images: np.ndarray, labels: np.ndarray, *, train: bool) -> Step:
    """A step of this project's, with `precision=auto`."""
    model = vit_jax.create(name, _CLASSES, precision="auto", drop_path_rate=0.0)
    if not train:
        normalised = jax.device_put(images.astype(np.float32) / 127.5 - 1)
        return lambda: model(normalised).block_until_ready()

    settings = Settings(optimizer="adamw", optim_dtype="float32", base_lr=_RATE, weight_decay=0.05)
    optimizer = make_optimizer(settings, make_schedule(settings, total_steps=1000))
    task = Classification(model.module, model.preprocessing, range(_CLASSES))
    update = make_update(task, optimizer, accum_steps=1, seed=0)
    params = model.variables["params"]
    state = parallel.replicate(State(np.int32(0), params, optimizer.init(params)))
    mask = np.ones(len(images), np.bool_)
    batch = parallel.replicate({"image": images, "label": labels, "mask": mask})

    def step() -> None:
        nonlocal state
        state, _ = jax.block_until_ready(update(state, batch))

    return step


def timm_step(
    name: str,
    images: np.ndarray,
    labels: np.ndarray,
    *,
    train: bool,
    bfloat16: bool,
    channels_last: bool,
) -> Step:
    """The same step in eager timm, with torch's fused AdamW."""
    device = "cuda" if hardware.platform() == "gpu" else "cpu"
    layout = torch.channels_last if channels_last else torch.contiguous_format
    model = timm.create_model(_PEERS[name]).to(device, memory_format=layout).train(train)
    inputs = torch.tensor(images, device=device).permute(0, 3, 1, 2) / 127.5 - 1
    inputs = inputs.contiguous(memory_format=layout)
    targets = torch.tensor(labels, device=device).long()
    optimizer = torch.optim.AdamW(model.parameters(), _RATE, weight_decay=0.05, fused=True)

    def step() -> None:
        with torch.inference_mode(not train), torch.autocast(device, torch.bfloat16, bfloat16):
            loss = torch.nn.functional.cross_entropy(model(inputs), targets)
        if train:
            loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
        loss.item()  # Waits for a GPU.

    return step


def seconds(step: Step) -> float:
    """The wall-clock time of one call."""
    started = time.perf_counter()
    step()
    return time.perf_counter() - started


def compare(name: str, *, train: bool) -> str:
    """One row of the table."""
    rng, batch = np.random.default_rng(0), _BATCH.value
    images = rng.integers(256, size=(batch, _SIZE, _SIZE, 3), dtype=np.uint8)
    labels = rng.integers(_CLASSES, size=batch, dtype=np.int32)

    candidates = {}
    # Without hardware for it, autocast is several times slower than float32.
    precisions = (False, True) if hardware.has_bfloat16() else (False,)
    for bfloat16, channels_last in itertools.product(precisions, (False, True)):
        label = ("bfloat16" if bfloat16 else "float32") + ", channels last" * channels_last
        candidates[label] = timm_step(
            name, images, labels, train=train, bfloat16=bfloat16, channels_last=channels_last
        )
    best = min(candidates, key=lambda label: min(seconds(candidates[label]) for _ in range(3)))
    theirs, ours = candidates[best], our_step(name, images, labels, train=train)
    candidates.clear()
    for step in (ours, ours, theirs):
        step()

    turns = [(seconds(ours), seconds(theirs)) for _ in range(_ROUNDS.value)]
    our_speed, their_speed = (batch / statistics.median(side) for side in zip(*turns, strict=True))
    ratios = [their_time / our_time for our_time, their_time in turns]
    return (
        f"| {name} | {'training' if train else 'inference'} | {our_speed:.2f} "
        f"| {their_speed:.2f} ({best}) "
        f"| {statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f}) |"
    )


def _device_name() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    if hardware.platform() != "cpu" or not cpuinfo.exists():
        return str(jax.devices()[0].device_kind)
    named = re.search(r"model name\s*: (.*)", cpuinfo.read_text())
    return f"{named[1] if named else platform.machine()}, {torch.get_num_threads()} threads"


def main(_: list[str]) -> None:
    """Prints the table, in Markdown."""
    if unknown := set(_MODELS.value) - set(_PEERS):
        raise app.UsageError(f"No peer is known for {', '.join(unknown)}.")
    if jax.local_device_count() != 1 or hardware.platform() == "tpu":
        raise app.UsageError("This needs one CPU or GPU; choose a GPU with CUDA_VISIBLE_DEVICES.")
    print(
        f"{_device_name()}; JAX {jax.__version__} in {hardware.resolve_precision('auto')}; "
        f"torch {torch.__version__}, timm {timm.__version__}; batch {_BATCH.value}.\n\n"
        "| Model | Step | vit_jax, images/s | timm, images/s | Ratio: median (range) |\n"
        "|---|---|---|---|---|"
    )
    for name, train in itertools.product(_MODELS.value, (False, True)):
        print(compare(name, train=train), flush=True)


if __name__ == "__main__":
    app.run(main)
