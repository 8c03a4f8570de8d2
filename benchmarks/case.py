"""What both sides of the speed benchmark are asked to do, and what each hands back."""

import dataclasses
from typing import Any, Literal, NamedTuple

import numpy as np

SIZE, CLASSES = 224, 1000
LEARNING_RATE, WEIGHT_DECAY = 1e-4, 0.05

# The README's fine-tuning.
PRETRAINED = "google/vit-base-patch16-224-in21k"
FINETUNE_SIZE, FINETUNE_BATCH, FINETUNE_STEPS, FINETUNE_WARMUP = 128, 32, 60, 6

# timm's name for each model. It has no PVT v1, whose peer is transformers.
TIMM_NAMES = {
    "ViT-S_16": "vit_small_patch16_224",
    "ViT-B_16": "vit_base_patch16_224",
    "pvt_v2_b0": "pvt_v2_b0",
    "pvt_v2_b1": "pvt_v2_b1",
}
MODELS = (*TIMM_NAMES, "pvt_small")


@dataclasses.dataclass(frozen=True)
class Case:
    """Inference, or a whole training step with clipping and AdamW."""

    model: str
    batch: int
    train: bool
    precision: str = "auto"
    method: Literal["full", "lora"] = "full"

    def data(self) -> tuple[Any, Any]:
        """Random uint8 images, and labels."""
        rng = np.random.default_rng(0)
        images = rng.integers(256, size=(self.batch, SIZE, SIZE, 3), dtype=np.uint8)
        return images, rng.integers(CLASSES, size=self.batch, dtype=np.int32)


class Machine(NamedTuple):
    """The device, as JAX sees it."""

    platform: str
    name: str
    devices: int
    precision: str
