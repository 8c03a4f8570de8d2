"""What both sides of the benchmark are asked to do."""

import dataclasses

import numpy as np

SIZE, CLASSES = 224, 1000
LEARNING_RATE, WEIGHT_DECAY = 1e-4, 0.05

TIMM_NAMES = {
    "ViT-S_16": "vit_small_patch16_224",
    "ViT-B_16": "vit_base_patch16_224",
    "pvt_v2_b0": "pvt_v2_b0",
    "pvt_v2_b1": "pvt_v2_b1",
}


@dataclasses.dataclass(frozen=True)
class Case:
    """Inference, or a whole training step with clipping and AdamW."""

    model: str
    batch: int
    train: bool

    def data(self) -> tuple[np.ndarray, np.ndarray]:
        """Random uint8 images, and labels."""
        rng = np.random.default_rng(0)
        images = rng.integers(256, size=(self.batch, SIZE, SIZE, 3), dtype=np.uint8)
        return images, rng.integers(CLASSES, size=self.batch, dtype=np.int32)
