"""The `finetune` recipe in eager timm: python -m benchmarks.peer_finetune DATA PRECISION OUT."""

import itertools
import json
import math
import sys
import time
from pathlib import Path
from typing import Any

import huggingface_hub
import safetensors.torch
import timm
import torch
import torchvision
from torchvision.transforms import v2

from benchmarks import case

_BLOCK_NAMES = {
    "norm1": ["layernorm_before"],
    "attn.qkv": [f"attention.attention.{name}" for name in ("query", "key", "value")],
    "attn.proj": ["attention.output.dense"],
    "norm2": ["layernorm_after"],
    "mlp.fc1": ["intermediate.dense"],
    "mlp.fc2": ["output.dense"],
}


def download() -> str:
    """The path of the weights."""
    return huggingface_hub.hf_hub_download(case.PRETRAINED, "model.safetensors")


def finetune(dataset: Path, precision: str, workdir: Path) -> None:
    """Trains, saves a checkpoint and evaluates, as `vit-jax train` does."""
    torch.manual_seed(0)
    device, size = "cuda" if torch.cuda.is_available() else "cpu", [case.FINETUNE_SIZE] * 2
    train = _loader(dataset / "train", [v2.Resize((size, size))], shuffle=True)
    model = _pretrained(len(train.dataset.classes)).to(device)
    optimizer = _optimizer(model)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, _rate)

    def logits(images: Any) -> Any:
        with torch.autocast(device, torch.bfloat16, enabled=precision == "bfloat16"):
            return model(images.to(device) / 127.5 - 1).float()

    batches = itertools.chain.from_iterable(itertools.repeat(train))
    started, waiting = time.perf_counter(), 0.0
    for step in range(case.FINETUNE_STEPS):
        asked = time.perf_counter()
        images, labels = next(batches)
        waiting += time.perf_counter() - asked if step else 0
        torch.nn.functional.cross_entropy(logits(images), labels.to(device)).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    results = {"train_data_wait_fraction": waiting / (time.perf_counter() - started)}
    workdir.mkdir()
    torch.save([model.state_dict(), optimizer.state_dict()], workdir / "checkpoint.pth")

    model.eval()
    with torch.inference_mode():
        test = _loader(dataset / "test", [v2.Resize(size)], shuffle=False)
        hits = torch.cat([logits(images).argmax(1).cpu() == labels for images, labels in test])
    results["top1"] = hits.double().mean().item()
    (workdir / "results.json").write_text(json.dumps(results))


def _loader(folder: Path, transforms: list[Any], *, shuffle: bool) -> Any:
    images = torchvision.datasets.ImageFolder(folder, v2.Compose([*transforms, v2.PILToTensor()]))
    return torch.utils.data.DataLoader(images, case.FINETUNE_BATCH, shuffle, num_workers=2)


def _pretrained(classes: int) -> Any:
    """The file has transformers' names."""
    stored = safetensors.torch.load_file(download())
    model = timm.create_model(
        "vit_base_patch16_224", img_size=case.FINETUNE_SIZE, num_classes=classes
    )
    table = stored["embeddings.position_embeddings"]
    state = {
        "cls_token": stored["embeddings.cls_token"],
        "pos_embed": timm.layers.resample_abs_pos_embed(table, model.patch_embed.grid_size),
    }
    for kind in ("weight", "bias"):
        state[f"patch_embed.proj.{kind}"] = stored[f"embeddings.patch_embeddings.projection.{kind}"]
        state[f"norm.{kind}"] = stored[f"layernorm.{kind}"]
        state[f"head.{kind}"] = torch.zeros_like(getattr(model.head, kind))
        for block, (name, sources) in itertools.product(range(12), _BLOCK_NAMES.items()):
            parts = [stored[f"encoder.layer.{block}.{source}.{kind}"] for source in sources]
            state[f"blocks.{block}.{name}.{kind}"] = torch.cat(parts)
    model.load_state_dict(state)
    return model


def _optimizer(model: Any) -> Any:
    groups = [
        {
            "params": [array],
            "lr": case.LEARNING_RATE * (10 if name.startswith("head") else 1),
            "weight_decay": case.WEIGHT_DECAY * (name.endswith("weight") and array.ndim > 1),
        }
        for name, array in model.named_parameters()
    ]
    return torch.optim.AdamW(groups, fused=True)


def _rate(step: int) -> float:
    warmup, total = case.FINETUNE_WARMUP, case.FINETUNE_STEPS
    if step < warmup:
        return step / warmup
    return (1 + math.cos(math.pi * (step - warmup) / (total - warmup))) / 2


if __name__ == "__main__":
    finetune(Path(sys.argv[1]), sys.argv[2], Path(sys.argv[3]))
