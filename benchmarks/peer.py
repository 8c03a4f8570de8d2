"""Eager timm's side of the benchmark, with torch's fused AdamW."""

from collections.abc import Callable

import timm
import torch

from benchmarks.case import LEARNING_RATE, TIMM_NAMES, WEIGHT_DECAY, Case


def make_step(case: Case, device: str, precision: str, layout: str) -> Callable[[], object]:
    """`precision` is float32, or bfloat16 for autocast. `layout` names a torch memory format."""
    images, labels = case.data()
    memory_format = getattr(torch, layout)
    model = timm.create_model(TIMM_NAMES[case.model]).train(case.train)
    model = model.to(device, memory_format=memory_format)
    inputs = torch.tensor(images, device=device).permute(0, 3, 1, 2) / 127.5 - 1
    inputs = inputs.contiguous(memory_format=memory_format)
    targets = torch.tensor(labels, device=device).long()
    optimizer = torch.optim.AdamW(
        model.parameters(), LEARNING_RATE, weight_decay=WEIGHT_DECAY, fused=True
    )

    def step() -> None:
        autocast = torch.autocast(device, torch.bfloat16, enabled=precision == "bfloat16")
        with torch.inference_mode(not case.train), autocast:
            loss = torch.nn.functional.cross_entropy(model(inputs), targets)
        if case.train:
            loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
        loss.item()  # Waits for a GPU.

    return step
