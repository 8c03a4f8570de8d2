"""The published weights that can be loaded by name."""

from typing import NamedTuple

AUGREG_FOLDER = "gs://vit_models/augreg"
_PVT_RELEASE = "https://github.com/whai362/PVT/releases/download/v2"


class Entry(NamedTuple):
    """A published file: where it is, what it was trained on, and at what size."""

    address: str
    trained_on: str
    image_size: int = 224


# For each AugReg model: its best ImageNet-21k run, and that run's best ImageNet-1k learning rate.
_AUGREG = {
    "Ti_16": ("aug_none-wd_0.03-do_0.0-sd_0.0", 0.03),
    "S_32": ("aug_none-wd_0.1-do_0.0-sd_0.0", 0.01),
    "S_16": ("aug_light1-wd_0.03-do_0.0-sd_0.0", 0.03),
    "B_32": ("aug_light1-wd_0.1-do_0.0-sd_0.0", 0.01),
    "B_16": ("aug_medium1-wd_0.1-do_0.0-sd_0.0", 0.03),
    "B_8": ("aug_medium2-wd_0.1-do_0.0-sd_0.0", None),
    "L_16": ("aug_strong1-wd_0.1-do_0.0-sd_0.0", 0.01),
    "R_Ti_16": ("aug_none-wd_0.03-do_0.0-sd_0.0", 0.03),
    "R26_S_32": ("aug_light1-wd_0.1-do_0.0-sd_0.0", 0.01),
    "R50_L_32": ("aug_medium1-wd_0.1-do_0.1-sd_0.1", 0.01),
}
BEST_AUGREG = {model: f"{model}-i21k-300ep-lr_0.001-{run}" for model, (run, _) in _AUGREG.items()}

_PLAIN = ("ViT-B_16", "ViT-B_32", "ViT-L_16", "ViT-L_32")
_IMAGENET_21K = (*_PLAIN, "ViT-B_8", "ViT-H_14", "R26+ViT-B_32", "R50+ViT-B_16", "R50+ViT-L_32")
_FINE_TUNED = {
    **dict.fromkeys((*_PLAIN, "ViT-B_8", "R50+ViT-B_16"), 384),
    **dict.fromkeys(("ViT-B_16-224", "ViT-L_16-224"), 224),
}
_PVT = (
    *(f"pvt_{size}" for size in ("tiny", "small", "medium", "large")),
    *(f"pvt_v2_{size}" for size in ("b0", "b1", "b2", "b2_li", "b3", "b4", "b5")),
)
_RESNETS = (
    *(f"resnet{depth}.a1_in1k" for depth in (18, 50, 101)),
    *(f"resnext101_{groups}x4d.gluon_in1k" for groups in (32, 64)),
)
_T2T_RELEASE = "https://github.com/yitu-opensource/T2T-ViT/releases/download/main"
# For each depth, the accuracy that its file is named after.
_T2T = {7: 71.7, 10: 75.2, 12: 76.5, 14: 81.5, 19: 81.9, 24: 82.3}
_T2T_TRANSFORMER = {14: 81.7, 19: 82.4, 24: 82.6}
_BOTH = "ImageNet-21k, then 1k"


def _entries() -> dict[str, Entry]:
    google = {f"imagenet21k/{model}": ("ImageNet-21k", 224) for model in _IMAGENET_21K}
    google |= {f"imagenet21k+imagenet2012/{x}": (_BOTH, size) for x, size in _FINE_TUNED.items()}
    google |= {f"sam/{model}": ("ImageNet-1k", 224) for model in (*_PLAIN, "ViT-S_16")}
    entries = {name: Entry(f"gs://vit_models/{name}.npz", *facts) for name, facts in google.items()}
    for model, (_, learning_rate) in _AUGREG.items():
        stem = f"{AUGREG_FOLDER}/{BEST_AUGREG[model]}"
        entries[f"augreg/{model}"] = Entry(f"{stem}.npz", "ImageNet-21k")
        if learning_rate:
            address = f"{stem}--imagenet2012-steps_20k-lr_{learning_rate}-res_384.npz"
            entries[f"augreg/{model}-imagenet2012"] = Entry(address, _BOTH, 384)
    for folder, trained_on in (("imagenet21k", "ImageNet-21k"), ("imagenet1k", "ImageNet-1k")):
        for name in (f"{folder}/Mixer-B_16", f"{folder}/Mixer-L_16"):
            entries[name] = Entry(f"gs://mixer_models/{name}.npz", trained_on)
    for epochs in (90, 150, 300):
        name = f"big_vision/vit_s16_i1k_{epochs}ep"
        entries[name] = Entry(f"gs://{name}.npz", "ImageNet-1k")
    for model in _PVT:
        entries[model] = Entry(f"{_PVT_RELEASE}/{model}.pth", "ImageNet-1k")
    for model in ("tnt_s", "tnt_b"):
        entries[model] = Entry(f"hf://timm/{model}_patch16_224.in1k", "ImageNet-1k")
    for ours, theirs, scores in (("vit", "ViT", _T2T), ("vit_t", "ViTt", _T2T_TRANSFORMER)):
        for depth, top1 in scores.items():
            address = f"{_T2T_RELEASE}/{top1}_T2T_{theirs}_{depth}.pth.tar"
            entries[f"t2t_{ours}_{depth}"] = Entry(address, "ImageNet-1k")
    for model in _RESNETS:
        entries[model.partition(".")[0]] = Entry(f"hf://timm/{model}", "ImageNet-1k")
    for name, trained_on in (("224", _BOTH), ("224-in21k", "ImageNet-21k")):
        repository = f"google/vit-base-patch16-{name}"
        entries[repository] = Entry(f"hf://{repository}", trained_on)
    return entries


CATALOGUE = _entries()

# The families on the Hugging Face hub that load, each with what it does and one model's id.
HUB_FAMILIES = {
    "ViT": ("classes", "google/vit-base-patch16-224"),
    "DeiT": ("classes", "facebook/deit-base-distilled-patch16-224"),
    "MAE": ("features", "facebook/vit-mae-base"),
    "DINO": ("features", "facebook/dino-vits16"),
    "DINOv2": ("features", "facebook/dinov2-small"),
    "DINOv2 with registers": ("features", "facebook/dinov2-with-registers-small"),
    "DINOv3": ("features", "timm/vit_small_patch16_dinov3.lvd1689m"),
    "CLIP": ("classes from text", "openai/clip-vit-base-patch16"),
    "SigLIP": ("classes from text", "google/siglip-base-patch16-224"),
    "SigLIP 2": ("classes from text", "google/siglip2-base-patch16-224"),
    "EVA and EVA-02": ("classes", "timm/eva02_tiny_patch14_336.mim_in22k_ft_in1k"),
    "Perception Encoder": ("features", "timm/vit_pe_core_base_patch16_224.fb"),
    "MLP-Mixer": ("classes", "timm/mixer_b16_224.goog_in21k_ft_in1k"),
    "PVT": ("classes", "Zetatech/pvt-tiny-224"),
    "PVTv2": ("classes", "OpenGVLab/pvt_v2_b0"),
    "SegFormer": ("segmentation", "nvidia/segformer-b0-finetuned-ade-512-512"),
    "DETR": ("detection", "facebook/detr-resnet-50"),
    "RF-DETR": ("detection, or instance segmentation", "Roboflow/rf-detr-base"),
}
