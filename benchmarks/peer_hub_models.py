"""transformers' side of `benchmarks.hub_models`: SegFormer-B0, and RF-DETR on a DINOv2-S."""

from collections.abc import Callable
from typing import Any

import torch
import transformers
from torchvision.ops import box_convert

from benchmarks.case import OBJECT_CLASSES, DetectorCase

_BACKBONE = {"model_type": "rf_detr_dinov2", "hidden_size": 384, "num_attention_heads": 6}
_BACKBONE |= {"patch_size": 16, "image_size": 384, "num_windows": 2, "out_indices": [3, 6, 9, 12]}
_DECODER = {"decoder_layers": 2, "decoder_n_points": 2, "dropout": 0.0}


def make_step(case: DetectorCase, folder: str, platform: str) -> Callable[[], object]:
    """Returns an eager training step, and saves the model in `folder` for the other side."""
    torch.manual_seed(0)
    torch.backends.cudnn.allow_tf32 = False
    device, model = "cuda" if platform == "gpu" else "cpu", _model(case.head)
    model.save_pretrained(folder)
    model.to(device).train()
    pixels, boxes, labels, masks = (torch.tensor(x, device=device) for x in case.data())
    images = pixels.permute(0, 3, 1, 2).contiguous() / 255
    targets: Any = masks.sum(1).long()
    if case.head != "segformer":
        fractions = box_convert(boxes, "xyxy", "cxcywh") / case.size[0]
        targets = [
            {"boxes": x, "class_labels": y.long(), "masks": z.float()}
            for x, y, z in zip(fractions, labels, masks, strict=True)
        ]
    optimizer = torch.optim.AdamW(model.parameters(), 1e-7, fused=True)

    def step() -> float:
        optimizer.zero_grad()
        loss = model(images, labels=targets).loss
        loss.backward()
        optimizer.step()
        return float(loss.detach())

    return step


def _model(head: str) -> Any:
    if head == "segformer":
        config = transformers.SegformerConfig(num_labels=150, drop_path_rate=0.0)
        return transformers.SegformerForSemanticSegmentation(config)
    config = transformers.RfDetrConfig(
        backbone_config=_BACKBONE, num_labels=OBJECT_CLASSES, **_DECODER
    )
    if head == "rf_detr":
        return transformers.RfDetrForObjectDetection(config)
    return transformers.RfDetrForInstanceSegmentation(config)
