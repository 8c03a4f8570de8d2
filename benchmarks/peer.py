"""The peer's side of the speed benchmark: timm, or transformers for PVT v1, with fused AdamW."""

from collections.abc import Callable
from typing import Any

import timm
import torch

from benchmarks.case import CLASSES, LEARNING_RATE, TIMM_NAMES, WEIGHT_DECAY, Case
from benchmarks.sides import peak_resident_bytes


def make_step(
    case: Case, device: str, precision: str, layout: str, compiled: bool = False
) -> Callable[[], object]:
    """`precision` is float32, bfloat16 or autocast. `layout` names a torch memory format."""
    torch.backends.cudnn.benchmark = True
    images, labels = case.data()
    dtype = torch.bfloat16 if precision == "bfloat16" else torch.float32
    memory_format = getattr(torch, layout)
    model = create(case.model).train(case.train).to(device, dtype, memory_format=memory_format)
    inputs = torch.tensor(images, device=device).permute(0, 3, 1, 2) / 127.5 - 1
    inputs = inputs.to(dtype).contiguous(memory_format=memory_format)
    targets = torch.tensor(labels, device=device).long()
    optimizer = torch.optim.AdamW(
        model.parameters(), LEARNING_RATE, weight_decay=WEIGHT_DECAY, fused=True
    )
    forward = torch.compile(model) if compiled else model

    def step() -> None:
        autocast = torch.autocast(device, torch.bfloat16, enabled=precision == "autocast")
        with torch.inference_mode(not case.train), autocast:
            outputs = forward(inputs)
            logits = outputs[0] if isinstance(outputs, tuple) else outputs
            loss = torch.nn.functional.cross_entropy(logits, targets)
        if case.train:
            loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
        loss.item()  # Waits for a GPU.

    return step


def peak_bytes() -> int:
    """The GPU's peak memory if one was used, and otherwise the process's."""
    if torch.cuda.is_initialized():
        return int(torch.cuda.max_memory_allocated())
    return peak_resident_bytes()


def create(name: str) -> Any:
    """The peer's model of that name, with fresh weights."""
    if name in TIMM_NAMES:
        return timm.create_model(TIMM_NAMES[name])
    import transformers

    config = transformers.PvtConfig(depths=[3, 4, 6, 3], num_labels=CLASSES, return_dict=False)
    return transformers.PvtForImageClassification(config)
