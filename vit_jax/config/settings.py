"""Every config key, with its type, default and allowed values. docs/config.md explains them."""

import dataclasses
from typing import Annotated, Any, Literal


@dataclasses.dataclass(frozen=True)
class Range:
    """The numbers that a key accepts, ends included."""

    low: float
    high: float = float("inf")


Count = Annotated[int, Range(0)]
Positive = Annotated[int, Range(1)]
Amount = Annotated[float, Range(0)]
Fraction = Annotated[float, Range(0, 1)]

BUILT_IN_OPTIMIZERS = ("sgd", "adamw", "muon")


@dataclasses.dataclass(frozen=True)
class PatchSettings:
    """The keys under `model.patches`."""

    size: tuple[int, ...] | None = None


@dataclasses.dataclass(frozen=True)
class ResNetSettings:
    """The keys under `model.resnet`, which describe a hybrid's ResNet."""

    num_layers: tuple[int, ...] | None = None
    width_factor: Amount | None = None


@dataclasses.dataclass(frozen=True)
class TransformerSettings:
    """The keys under `model.transformer`."""

    num_layers: Positive | None = None
    mlp_dim: Positive | None = None
    num_heads: Positive | None = None
    dropout_rate: Fraction | None = None
    attention_dropout_rate: Fraction | None = None


# The module's fields that upstream keeps in a section of `model`.
MODEL_ALIASES = {
    "patch_size": "patches.size",
    "resnet_layers": "resnet.num_layers",
    "resnet_width_factor": "resnet.width_factor",
    **{x.name: f"transformer.{x.name}" for x in dataclasses.fields(TransformerSettings)},
}


@dataclasses.dataclass(frozen=True)
class ModelSettings:
    """The keys under `model`. None keeps the value of the named variant or of the weights.

    `fields` has the name and the value of every other `model.FIELD`, which only the module knows.
    """

    model_name: str | None = None
    hidden_size: Positive | None = None
    classifier: str | None = None
    position_embedding: str | None = None
    representation_size: Positive | None = None
    head_bias_init: float | None = None
    drop_path_rate: Fraction | None = None
    patches: PatchSettings = PatchSettings()
    resnet: ResNetSettings = ResNetSettings()
    transformer: TransformerSettings = TransformerSettings()
    stem_widths: tuple[int, ...] | None = None
    frozen_statistics: bool | None = None
    fields: tuple[tuple[str, Any], ...] = ()

    def overrides(self) -> dict[str, object]:
        """Returns the keys that are set, under the names of the linen module's fields."""
        fields = dataclasses.asdict(self)
        for name, key in MODEL_ALIASES.items():
            section, _, inner = key.partition(".")
            fields[name] = fields[section][inner]
        for name in ("model_name", "patches", "resnet", "transformer", "fields"):
            del fields[name]
        return _without_none(fields) | dict(self.fields)


@dataclasses.dataclass(frozen=True)
class HeadSettings:
    """The keys under `head`, which are fields of a dense model. None keeps a field's value.

    `fields` has the name and the value of every other `head.FIELD`, which only the module knows.
    """

    name: str | None = None
    num_classes: Annotated[int, Range(1, 32_767)] | None = None
    ignore_label: Count | None = None
    fpn_channels: Positive | None = None
    head_channels: Positive | None = None
    dropout: Fraction | None = None
    max_detections: Positive | None = None
    score_threshold: Fraction | None = None
    nms_iou: Fraction | None = None
    candidates_per_level: Positive | None = None
    rpn_channels: Positive | None = None
    box_head_width: Positive | None = None
    mask_head_channels: Positive | None = None
    rpn_samples: Positive | None = None
    roi_samples: Positive | None = None
    train_proposals_per_level: Positive | None = None
    train_proposals: Positive | None = None
    test_proposals_per_level: Positive | None = None
    test_proposals: Positive | None = None
    width: Positive | None = None
    ffn_width: Positive | None = None
    encoder_layers: Positive | None = None
    decoder_layers: Positive | None = None
    num_queries: Positive | None = None
    fields: tuple[tuple[str, Any], ...] = ()

    def overrides(self) -> dict[str, object]:
        """Returns the fields that are set, apart from those that describe the data."""
        fields = dataclasses.asdict(self)
        del fields["name"], fields["num_classes"], fields["ignore_label"], fields["fields"]
        return _without_none(fields) | dict(self.fields)


@dataclasses.dataclass(frozen=True)
class ImageSettings:
    """The keys under `pp` (preprocessing), which name the splits and say how to crop images."""

    train: str = "train"
    test: str | None = None
    crop: Positive | None = None
    resize: Positive | None = None
    augment: Literal["inception", "resize_crop", "shift", "none", "resized_crop"] | None = None
    min_area: Fraction = 0.05
    flip: bool = True
    squash_eval: bool = False
    full_decode: bool = False
    crop_fraction: Fraction | None = None
    filter: Literal["bilinear", "bicubic", "bilinear_aliased", "area"] | None = None
    resize_on_host: bool = False
    validation: str | None = None

    # Dense models.
    max_aspect: Annotated[float, Range(1, 16)] | None = None
    crop_width: Positive | None = None
    min_scale: Annotated[float, Range(0.05, 1)] = 1.0
    max_scale: Annotated[float, Range(1, 4)] = 1.0
    jitter: bool = False
    max_objects: Positive = 100
    keep_empty: bool = False

    # Transparent and deep images.
    background: Literal["white", "grey", "black", "none"] | None = None
    levels: str | None = None

    unlabelled: str | None = None

    @property
    def augmentation(self) -> str:
        """Returns `augment`. If that is unset, `resize` or `min_area` decides the kind of crop."""
        if self.augment:
            return self.augment
        if self.resize:
            return "resize_crop"
        return "inception" if self.min_area < 1 else "none"

    @property
    def has_few_views(self) -> bool:
        """Whether a dense model trains on each image only as it is, or mirrored."""
        return self.min_scale == self.max_scale == 1 and not (self.jitter or self.crop_width)


@dataclasses.dataclass(frozen=True)
class AugmentSettings:
    """The keys under `aug`, which augment training images after the crop and the flip."""

    randaugment: Literal["none", "big_vision", "timm"] = "none"
    layers: Annotated[int, Range(1, 8)] = 2
    magnitude: Annotated[float, Range(0, 30)] = 10.0
    erase: Fraction = 0.0
    mixup: Amount = 0.0
    cutmix: Amount = 0.0
    repeats: Positive = 1
    color_jitter: Fraction = 0.0
    custom: str | None = None

    @property
    def mixes(self) -> bool:
        """Whether images are mixed in pairs."""
        return bool(self.mixup or self.cutmix)


@dataclasses.dataclass(frozen=True)
class LoraSettings:
    """The keys under `lora`, which describe the adapters of `method=lora`."""

    rank: Positive = 8
    alpha: Annotated[float, Range(1e-6)] | None = None
    targets: str = "query,value"


@dataclasses.dataclass(frozen=True)
class FewshotSettings:
    """The keys under `fewshot`, for the ridge probe. The defaults are those of big_vision."""

    datasets: str | None = None
    shots: str = "1,5,10,25"
    seeds: str = "0,1,2"
    l2: Annotated[float, Range(1e-6)] = 1024.0
    every: Count | None = None
    neighbours: Positive = 20


@dataclasses.dataclass(frozen=True)
class MaeSettings:
    """The keys under `mae`, which are fields of the autoencoder. None keeps a field's value."""

    mask_ratio: Fraction | None = None
    normalised_targets: bool | None = None
    decoder_width: Positive | None = None
    decoder_layers: Positive | None = None

    def overrides(self) -> dict[str, object]:
        """Returns the fields that are set."""
        return _without_none(dataclasses.asdict(self))


@dataclasses.dataclass(frozen=True)
class DistillationSettings:
    """The keys under `distillation`, which say what a student takes from its `teacher`."""

    targets: Literal["soft", "hard"] = "soft"
    temperature: Annotated[float, Range(0.01)] = 1.0
    weight: Fraction = 0.5
    once: bool = False
    classes: str | None = None


@dataclasses.dataclass(frozen=True)
class Settings:
    """The checked config of a run. The defaults are upstream's, where upstream has the key."""

    # The model.
    pretrained: str | None = None
    pretrained_dir: str | None = None
    model_or_filename: str | None = None
    reset_head: bool = False
    model: ModelSettings = ModelSettings()
    precision: Literal["auto", "float32", "bfloat16"] = "auto"

    # The data.
    dataset: str | None = None
    tfds_data_dir: str | None = None
    tfds_manual_dir: str | None = None
    pp: ImageSettings = ImageSettings()
    batch: Positive = 512
    batch_eval: Positive | None = None
    shuffle_buffer: Count = 50_000
    prefetch: Count = 2
    seed: Annotated[int, Range(0, 2**31 - 1)] = 0

    # The optimizer.
    total_steps: Positive | None = None
    epochs: Amount | None = None
    optimizer: str = "sgd"
    optim_dtype: Literal["float32", "bfloat16"] = "bfloat16"
    base_lr: Amount = 0.03
    head_lr_scale: Amount = 1.0
    warmup_steps: Count | None = None
    decay_type: Literal["cosine", "linear", "cosine_by_epoch", "steps", "polynomial"] = "cosine"
    weight_decay: Amount = 0.0
    grad_norm_clip: Amount = 1.0
    accum_steps: Count = 1

    # The run.
    eval_every: Count = 100
    progress_every: Count = 10
    checkpoint_every: Count = 1_000
    sharding: Literal["pmap", "fsdp", "hsdp"] = "pmap"
    trainer: Literal["train"] = "train"
    model_type: Literal["ViT", "Mixer"] = "ViT"

    # Speed and memory.
    remat: bool = False
    scan_layers: bool = False
    cache_mb: Count = 512
    profile_steps: Count = 0
    workers: Positive | None = None

    # Pretraining.
    aug: AugmentSettings = AugmentSettings()
    loss: Literal["softmax", "sigmoid"] = "softmax"
    label_smoothing: Fraction = 0.0
    ema_decay: Annotated[float, Range(0, 0.99999)] = 0.0
    warmup_epochs: Amount | None = None
    start_lr: Amount = 0.0
    end_lr: Amount | None = None
    weight_decay_by: Literal["lr", "schedule"] = "lr"
    weight_decay_on: Literal["kernels", "kernels_and_positions", "all"] = "kernels"

    # Transfer.
    method: Literal["full", "linear", "lora"] = "full"
    lora: LoraSettings = LoraSettings()
    layer_decay: Fraction = 1.0
    sweep: str | None = None
    ablate: str | None = None
    ablate_share: str | None = None
    seeds: str | None = None
    keep_models: bool = True
    tasks: str | None = None
    download: bool = False
    fewshot: FewshotSettings = FewshotSettings()

    # Dense prediction.
    head: HeadSettings = HeadSettings()
    image_folder: str | None = None
    backbone_lr_scale: Amount | None = 1.0
    decay_epochs: str | None = None

    # A registered task.
    task: str | None = None

    # Tables and targets.
    problem: Literal["single_label", "multi_label", "regression"] | None = None
    image_column: str | None = None
    label_column: str | None = None
    split_column: str | None = None
    group_column: str | None = None
    class_table: str | None = None
    class_balance: Literal["none", "weights", "sampling", "logits"] = "none"

    # Choosing and reporting.
    keep_best: str | None = None
    patience: Positive | None = None
    restore_best: bool = False
    best_confidence: Fraction = 0.0
    validate_every: Count = 0
    calibrate: bool = False
    intervals: bool = False
    folds: Count = 0
    metrics: str | None = None
    tracker: Literal["wandb", "mlflow"] | None = None

    # Kernels.
    fused_attention: bool = True
    deterministic: bool = False

    # Few labels.
    mae: MaeSettings = MaeSettings()
    teacher: str | None = None
    distillation: DistillationSettings = DistillationSettings()
    unlabelled: str | None = None
    leaks: Literal["refuse", "drop", "allow"] = "refuse"
    adam_b2: Annotated[float, Range(0, 0.999999)] = 0.999

    # Loading.
    loader: Literal["auto", "threads", "processes"] = "auto"
    stream_window: Count = 0

    # Less work for each image.
    frozen_share: Fraction = 0.0
    merged_share: Fraction = 0.0
    resolution_schedule: str | None = None
    merged_at: str | None = None
    head_shots: Count = 0
    probe_images: Count = 0
    prompt: str | None = None

    # The shipped recipe that these settings came from, as `NAME[:ARG]`. It is only a record.
    recipe: str | None = None

    # This is no config key. It names the keys whose values the user didn't choose, because they
    # come from a shipped recipe or from a run that has begun. Only those may go unused.
    inherited_keys: frozenset[str] = dataclasses.field(
        default=frozenset(), compare=False, repr=False
    )

    @property
    def task_name(self) -> str | None:
        """The name of the task. Setting `teacher` implies distillation."""
        return self.task or ("distil" if self.teacher else None)

    @property
    def is_one_run(self) -> bool:
        """Whether this is a single run, and not a sweep, an ablation, several seeds or VTAB."""
        return not (self.sweep or self.ablate or self.seeds or self.tasks)


def _without_none(values: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}


# Keys that may change when a run is resumed, because they do not shape its weights.
FREE_ON_RESUME = frozenset(
    {
        "accum_steps",
        "batch_eval",
        "cache_mb",
        "checkpoint_every",
        "deterministic",
        "download",
        "eval_every",
        *(f"fewshot.{field.name}" for field in dataclasses.fields(FewshotSettings)),
        "fused_attention",
        "image_folder",
        "intervals",
        "keep_models",
        "loader",
        "metrics",
        "pp.full_decode",
        "pp.max_objects",
        "pp.resize_on_host",
        "prefetch",
        "profile_steps",
        "progress_every",
        "recipe",
        "remat",
        "scan_layers",
        "sharding",
        "shuffle_buffer",
        "teacher",  # Its weights are compared instead.
        "tfds_data_dir",
        "tfds_manual_dir",
        "tracker",
        "workers",
    }
)
