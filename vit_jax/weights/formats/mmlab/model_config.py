"""Accounts for each setting under `model` in an OpenMMLab config.

A setting becomes a field of our module, is harmless, or must have the value that our module
reproduces. Any other is unsupported. The tables follow mmdetection 2.13, 2.28 and 3.3, and
mmsegmentation 0.13 to 1.2. Each pattern matches the end of a setting's dotted path.
"""

import re
from typing import Any

from vit_jax.weights.formats.mmlab.config_text import lookup, settings_in
from vit_jax.weights.reader import Config

# The fields of our module that a setting gives.
_FIELDS = {
    r"backbone\.num_heads": ("num_heads",),
    r"backbone\.sr_ratios": ("sr_ratios",),
    r"backbone\.norm_cfg\.eps": ("norm_eps", "patch_norm_eps", "reduction_norm_eps"),
    r"transformer\.(.*\.)?num_heads": ("attention_heads",),
    r"test_cfg\.nms_pre": ("candidates_per_level",),
    r"test_cfg\.rpn\.nms_pre": ("test_proposals_per_level",),
    r"test_cfg\.rpn\.(max_per_img|max_num)": ("test_proposals",),
    r"test_cfg\.(rcnn\.)?score_thr": ("score_threshold",),
    r"test_cfg\.(rcnn\.)?nms\.(iou_threshold|iou_thr)": ("nms_iou",),
    r"test_cfg\.(rcnn\.)?max_per_img": ("max_detections",),
}
# The values that our modules reproduce. The first pattern that matches counts.
_FIXED: dict[str, list[Any]] = {
    r"^model\.type": ["RetinaNet", "MaskRCNN", "DETR", "EncoderDecoder"],
    r"backbone\.type": ["PyramidVisionTransformer", "PyramidVisionTransformerV2"],
    r"backbone\.strides": [[4, 2, 2, 2]],
    r"backbone\.paddings": [[0, 0, 0, 0], [3, 1, 1, 1]],
    r"backbone\.act_cfg\.type": ["GELU"],
    r"neck\.type": ["FPN"],
    r"neck\.add_extra_convs": [False, True, "on_input"],
    r"neck\.extra_convs_on_inputs": [True],
    r"neck\.relu_before_extra_convs": [False],
    r"neck\.num_outs": [4, 5],
    r"neck\.upsample_cfg\.mode": ["nearest"],
    r"upsample_cfg\.scale_factor": [2],
    r"roi_head\.bbox_head\.type": ["Shared2FCBBoxHead", "ConvFCBBoxHead"],
    r"(bbox|rpn|roi|mask|decode)_head\.type": [
        *("RetinaHead", "DETRHead", "TransformerHead", "RPNHead"),
        *("StandardRoIHead", "FCNMaskHead", "FPNHead"),
    ],
    r"rpn_head\.loss_cls\.use_sigmoid": [True],
    r"anchor_generator\.type": ["AnchorGenerator"],
    r"anchor_generator\.ratios": [[0.5, 1, 2]],
    r"anchor_generator\.center_offset": [0],
    r"anchor_generator\.scale_major": [True],
    r"bbox_head\.anchor_generator\.strides": [[8, 16, 32, 64, 128]],
    r"bbox_head\.anchor_generator\.octave_base_scale": [4],
    r"bbox_head\.anchor_generator\.scales_per_octave": [3],
    r"rpn_head\.anchor_generator\.strides": [[4, 8, 16, 32, 64]],
    r"rpn_head\.anchor_generator\.scales": [[8]],
    r"bbox_coder\.type": ["DeltaXYWHBBoxCoder"],
    r"bbox_coder\.target_means": [[0, 0, 0, 0]],
    r"roi_head\.bbox_head\.bbox_coder\.target_stds": [[0.1, 0.1, 0.2, 0.2]],
    r"bbox_coder\.target_stds": [[1, 1, 1, 1]],
    r"clip_border|aligned|normalize|return_intermediate(_dec)?": [True],
    r"add_ctr_clamp|with_avg_pool|reg_class_agnostic|class_agnostic|nms_across_levels": [False],
    r"align_corners|pre_norm|batch_first": [False],
    r"(bbox|mask)_roi_extractor\.type": ["SingleRoIExtractor"],
    r"(featmap|feature)_strides": [[4, 8, 16, 32]],
    r"finest_scale": [56],
    r"roi_layer\.type": ["RoIAlign"],
    r"bbox_roi_extractor\.roi_layer\.(output_size|out_size)": [7],
    r"mask_roi_extractor\.roi_layer\.(output_size|out_size)": [14],
    r"roi_layer\.(sampling_ratio|sample_num)": [0],
    r"roi_layer\.pool_mode": ["avg"],
    r"mask_head\.upsample_cfg\.type": ["deconv"],
    r"(cls_|reg_)?predictor_cfg\.type": ["Linear", "Conv"],
    r"(decode_head|transformer)\.(.*\.)?act_cfg\.type": ["ReLU"],
    r"decode_head\.norm_cfg\.type": ["BN", "SyncBN", "BN2d", "MMSyncBN"],
    r"(backbone|transformer)\.(.*\.)?(post_)?norm_cfg\.type": ["LN"],
    r"norm_cfg\.eps": [1e-5],
    r"decode_head\.in_index": [[0, 1, 2, 3]],
    r"transformer\.(.*\.)?type": [
        *("Transformer", "DetrTransformerEncoder", "DetrTransformerDecoder", "FFN"),
        *("BaseTransformerLayer", "DetrTransformerDecoderLayer", "MultiheadAttention"),
    ],
    r"encoder\.transformerlayers\.operation_order": [["self_attn", "norm", "ffn", "norm"]],
    r"decoder\.transformerlayers\.operation_order": [
        ["self_attn", "norm", "cross_attn", "norm", "ffn", "norm"]
    ],
    r"positional_encoding\.type": ["SinePositionalEncoding"],
    r"positional_encoding\.temperature": [10_000],
    r"positional_encoding\.offset|min_bbox_size": [0],
    r"test_cfg\.(.*\.)?nms\.type": ["nms"],
    r"test_cfg\.rpn\.(nms_thr|nms\.iou_threshold)": [0.7],
    r"test_cfg\.rcnn\.mask_thr_binary": [0.5],
    r"test_cfg\.mode": ["whole"],
}
_HARMLESS = (
    # Only training reads these.
    r"(train_cfg|init_cfg|sampler|loss_\w+|dropout_layer|auxiliary_head)\..*|(\w+_)?drop\w*"
    r"|pretrained|convert_weights|requires_grad|momentum|inplace|frozen_stages|norm_eval|with_cp"
    r"|reg_decoded_bbox|sync_cls_avg_factor|use_box_type|_delete_|_scope_"
    # The arrays' names and shapes must fit these.
    r"|(\w+_)?channels|num_(classes|stages|query|feats|(\w+_)?(layers|convs|fcs))|stacked_convs"
    r"|embed_dims|mlp_ratios|patch_sizes|pretrain_img_size|qkv_bias|use_abs_pos_embed|out_indices"
    r"|norm_after_stage|use_conv_ffn|(start|end)_level|roi_feat_size|conv_kernel_size"
    # These act only together with a setting that is unsupported.
    r"|no_norm_on_lateral|ctr_clamp|nms_post|test_cfg\.(crop_size|stride)"
    # Other parts of the reader take these.
    r"|data_preprocessor\..*|decode_head\.(threshold|ignore_index)"
)
# The data sets whose label maps count the classes from 1 unless the config says otherwise.
_COUNTING_FROM_ONE = (
    *("ADE20KDataset", "LoveDADataset", "ISPRSDataset", "PotsdamDataset"),
    "PascalContextDataset59",
)
_DATA_KEYS = r"data|dataset_type|(train|val|test)_(dataloader|pipeline)"
_ADE20K_CLASSES = 150


def model_fields(
    config: Config, head: str, *, is_port: bool
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Returns the module's fields that the config sets, and the settings that are unsupported.

    Args:
      config: the parsed config.
      head: our name for the head that the arrays belong to.
      is_port: whether the backbone is OpenMMLab's. The PVT authors' ignores its settings.
    """
    settings = [*settings_in(config.get("model"), "model")]
    if not lookup(config, "model.test_cfg") and not lookup(config, "test_cfg.type"):
        # Early releases keep these at the top, where mmengine describes its test loop.
        settings += settings_in(config.get("test_cfg"), "test_cfg")
    fixed = {r"bbox_head\.loss_cls\.use_sigmoid": [head == "retinanet"], **_FIXED}
    if head == "semantic_fpn":  # Its neck has no extra levels.
        fixed[r"neck\.extra_convs_on_inputs"] = [False, True]
    fields: dict[str, Any] = {}
    unsupported = {}
    for path, value in settings:
        if value is None or (path.startswith("model.backbone.") and not is_port):
            continue
        if names := _first_match(_FIELDS, path):
            is_supported = all(fields.setdefault(name, value) == value for name in names)
        elif ".train_cfg." not in path and (allowed := _first_match(fixed, path)):
            is_supported = _unscoped(value) in allowed
        else:
            is_supported = _matches(_HARMLESS, path)
        if not is_supported:
            unsupported[path] = value
    return fields, unsupported


def ignored_label(config: Config, num_classes: int) -> tuple[int, dict[str, Any]]:
    """Returns a segmenter's `ignore_label`, and the settings that are unsupported.

    mmsegmentation's `reduce_zero_label` is our `ignore_label=0`. If the config describes no data,
    only a model with ADE20K's number of classes is taken to have it.
    """
    data = [*settings_in({x: y for x, y in config.items() if re.fullmatch(_DATA_KEYS, str(x))})]
    stated = [x for path, x in data if path.endswith(".reduce_zero_label") and x is not None]
    types = [_unscoped(x) for path, x in data if str(x).endswith(("Dataset", "Dataset59"))]
    usual = any(x in _COUNTING_FROM_ONE for x in types) if types else num_classes == _ADE20K_CLASSES
    if any(stated) if stated else usual:
        return 0, {}
    index = lookup(config, "model.decode_head.ignore_index")
    if index in range(num_classes):  # Our heads have no output for the ignored label.
        return 255, {"model.decode_head.ignore_index": index}
    return index if index in range(2**16) else 255, {}


def _first_match(table: dict[str, Any], path: str) -> Any:
    return next((value for pattern, value in table.items() if _matches(pattern, path)), None)


def _matches(pattern: str, path: str) -> bool:
    return bool(re.fullmatch(rf"(.*\.)?({pattern})", path))


def _unscoped(value: Any) -> Any:
    """Drops the library from a class's name, as in `mmdet.FPN`."""
    return value.rpartition(".")[2] if isinstance(value, str) else value
