"""torchvision's side of `benchmarks.detectors`, with the same counts of proposals and samples."""

from collections.abc import Callable
from typing import Any

import torch
from torchvision.models import detection
from torchvision.ops.feature_pyramid_network import LastLevelP6P7

from benchmarks.case import FAVOUR, OBJECT_CLASSES, DetectorCase


def make_step(case: DetectorCase, platform: str) -> Callable[[], object]:
    """Eager, as torchvision's own recipes run it."""
    torch.manual_seed(0)
    torch.backends.cudnn.allow_tf32 = False
    device = "cuda" if platform == "gpu" else "cpu"
    model = _model(case).to(device).train(case.train)
    pixels, boxes, labels, masks = (torch.tensor(x, device=device) for x in case.data())
    images = list(pixels.permute(0, 3, 1, 2).contiguous() / 255)
    if not case.train:
        return torch.inference_mode()(lambda: model(images)[0]["scores"].cpu())

    targets = [
        {"boxes": x, "labels": y.long(), "masks": z}
        for x, y, z in zip(boxes, labels, masks, strict=True)
    ]
    optimizer = torch.optim.AdamW(model.parameters(), 1e-7)

    def step() -> float:
        optimizer.zero_grad()
        loss: Any = sum(model(images, targets).values())
        loss.backward()
        optimizer.step()
        return float(loss.detach())

    return step


def _model(case: DetectorCase) -> Any:
    is_retinanet = case.head == "retinanet"
    levels = {"returned_layers": [2, 3, 4], "extra_blocks": LastLevelP6P7(2048, 256)}
    backbone = detection.backbone_utils.resnet_fpn_backbone(
        backbone_name="resnet50",
        weights=None,
        trainable_layers=5,
        **(levels if is_retinanet else {}),
    )
    for name, buffer in backbone.named_buffers():  # As in ours, a new block is the identity.
        if name.endswith("bn3.weight"):
            buffer.zero_()
    sizes = {"min_size": min(case.size), "max_size": max(case.size)}
    if is_retinanet:
        return detection.RetinaNet(backbone, OBJECT_CLASSES, detections_per_img=100, **sizes)
    model = detection.MaskRCNN(backbone, OBJECT_CLASSES + 1, rpn_post_nms_top_n_train=1000, **sizes)
    if not case.train:
        classes = model.roi_heads.box_predictor.cls_score
        torch.nn.init.normal_(classes.weight, std=0.01)
        classes.bias.data[1] += FAVOUR
    return model
