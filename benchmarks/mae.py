"""Times a step of MAE on ViT-B/16, with 75% of the patches hidden, beside transformers'.

python -m benchmarks.mae --batch=8 --rounds=5
"""

import os
import statistics
from collections.abc import Callable

import numpy as np
from absl import app, flags

from benchmarks.case import LEARNING_RATE, WEIGHT_DECAY, Case, Machine
from benchmarks.sides import Ratio, Side, alternate


def our_step(case: Case) -> Callable[[], object]:
    """The one that the recipe `mae` takes."""
    from vit_jax import models
    from vit_jax.config.settings import Settings
    from vit_jax.devices import parallel
    from vit_jax.models.methods.mae import autoencoder_of
    from vit_jax.tasks.mae import Reconstruction
    from vit_jax.training.compiled_steps import CompiledSteps
    from vit_jax.training.learner import Learner
    from vit_jax.weights.weights import initialise_weights

    fields = {"num_classes": 0, "position_embedding": "sincos2d", "precision": case.precision}
    weights = initialise_weights(autoencoder_of(models.get_model(case.model, **fields)), 0, {})
    settings = Settings(
        precision=weights.module.precision,
        optimizer="adamw",
        optim_dtype="float32",
        base_lr=LEARNING_RATE,
        weight_decay=WEIGHT_DECAY,
        grad_norm_clip=0.0,
    )
    task = Reconstruction(weights.module, weights.preprocessing)
    programs = CompiledSteps(task, settings)
    learner = Learner(settings, programs, weights.params, 1000)
    batch = parallel.replicate({"image": case.data()[0], "mask": np.ones(case.batch, np.bool_)})
    return lambda: learner.update(500, batch).block_until_ready()


def peer_step(case: Case, device: str) -> Callable[[], object]:
    """Eager, with fused AdamW and its default attention."""
    import torch
    import transformers

    config = transformers.ViTMAEConfig(norm_pix_loss=True)
    model = transformers.ViTMAEForPreTraining(config).train().to(device)
    images = torch.tensor(case.data()[0], device=device).permute(0, 3, 1, 2) / 127.5 - 1
    optimizer = torch.optim.AdamW(
        model.parameters(), LEARNING_RATE, weight_decay=WEIGHT_DECAY, fused=True
    )

    def step() -> None:
        with torch.autocast(device, torch.bfloat16, enabled=case.precision == "bfloat16"):
            loss = model(images).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        loss.item()  # Waits for a GPU.

    return step


def main(_: list[str]) -> None:
    """The peer runs as it is installed, and with the allocator settings of our command."""
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # The sides share a GPU's memory.
    with Side() as ours, Side() as peer, Side(tuned=True) as tuned:
        machine: Machine = ours.call("ours.machine", flags.FLAGS.precision)
        case = Case("ViT-B_16", flags.FLAGS.batch, True, machine.precision)
        ours.prepare("mae.our_step", case)
        for side in (peer, tuned):
            side.prepare("mae.peer_step", case, "cpu" if machine.platform == "cpu" else "cuda")
        sides = {"vit_jax": ours, "transformers": peer, "transformers, with our allocator": tuned}
        seconds = alternate(sides, flags.FLAGS.rounds)
    print(f"{machine.name}; {machine.precision}; batch {case.batch}\n")
    print("| Side | Images/s | Our speed over it |\n|---|---|---|")
    for name, turns in seconds.items():
        speed = case.batch / statistics.median(turns)
        print(f"| {name} | {speed:.2f} | {Ratio.of(seconds['vit_jax'], turns)} |")


if __name__ == "__main__":  # Each side imports this file again.
    flags.DEFINE_integer("batch", 8, "Images in a step.", lower_bound=1)
    flags.DEFINE_integer("rounds", 5, "Timed turns for each side.", lower_bound=1)
    flags.DEFINE_enum("precision", "auto", ["auto", "float32", "bfloat16"], "For both.")
    app.run(main)
