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

    def normalised(self, *, channels_first: bool = False) -> Any:
        """The images, as a model reads them."""
        images = self.data()[0].astype(np.float32) / 127.5 - 1
        return images.transpose(0, 3, 1, 2).copy() if channels_first else images


class Machine(NamedTuple):
    """The device, as JAX sees it."""

    platform: str
    name: str
    devices: int
    precision: str


DETECTORS = ["retinanet", "mask_rcnn"]
OBJECT_CLASSES, OBJECTS = 80, 8
# Added to one class's bias, so that a fresh Mask R-CNN has its 100 detections to draw masks for.
FAVOUR = 3.0


@dataclasses.dataclass(frozen=True)
class DetectorCase:
    """Detections with their masks pasted, or a training step with AdamW and frozen statistics."""

    head: str
    batch: int
    size: tuple[int, int]
    train: bool

    def data(self) -> tuple[Any, Any, Any, Any]:
        """Random uint8 images, and the boxes, labels and bitmaps of each one's objects."""
        rng, shape = np.random.default_rng(0), (self.batch, OBJECTS)
        images = rng.integers(256, size=(self.batch, *self.size, 3), dtype=np.uint8)
        corners = rng.uniform(0, 0.5, (*shape, 2))
        boxes = np.concatenate([corners, corners + rng.uniform(0.05, 0.5, (*shape, 2))], axis=-1)
        boxes = (boxes * np.tile(self.size[::-1], 2)).astype(np.float32)
        masks = np.zeros((*shape, *self.size), np.uint8)
        for place in np.ndindex(shape):
            x1, y1, x2, y2 = boxes[place].astype(int)
            masks[place][y1:y2, x1:x2] = 1
        return images, boxes, rng.integers(1, OBJECT_CLASSES, shape, np.int32), masks
