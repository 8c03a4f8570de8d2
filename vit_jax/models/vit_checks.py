"""Checks that a ViT's fields are valid, alone and together."""

from typing import Any

from vit_jax.errors import UserError
from vit_jax.models import checks
from vit_jax.models.hybrid import GROUP_NORM_EPS
from vit_jax.models.methods.block_orders import BLOCKS
from vit_jax.models.methods.token_merging import supports_merging
from vit_jax.models.transformer import Attention

_CHOICES = {
    "classifier": ("token", "gap", "token_gap", "map", "unpooled", "token_unpooled"),
    "position_embedding": ("learned", "sincos2d", "rotary", "none"),
    "block": tuple(BLOCKS),
    "norm": ("layer", "rms"),
    "final_norm": ("tokens", "pooled", "none"),
    "resnet_numerics": tuple(GROUP_NORM_EPS),
}


def check_vit(vit: Any) -> None:
    """Raises an error that names the field, if a `VisionTransformer` can't be built as given."""
    checks.check_size(vit, "patch_size")
    checks.check_size(vit, "image_size")
    checks.check_counts(vit, "hidden_size", "mlp_dim", "stem_widths", "stem_strides", "in_channels")
    checks.check_counts(vit, "num_layers", "registers", "merge_tokens", least=0)
    checks.check_blocks(vit, [vit.hidden_size], [vit.num_heads])
    for field, choices in _CHOICES.items():
        checks.check_choice(vit, field, choices)
    head_size, is_hybrid = vit.hidden_size // vit.num_heads, vit.resnet_layers is not None
    if vit.position_embedding == "sincos2d" and vit.hidden_size % 4:
        raise UserError(f"sincos2d needs a width that 4 divides, not {vit.hidden_size}.")
    if vit.rotary_positions and head_size % 4:
        raise UserError(f"Rotary positions need heads of a width that 4 divides, not {head_size}.")
    if vit.rotary_base <= 0:
        raise UserError(f"rotary_base must be positive, not {vit.rotary_base}.")
    checks.check_size(vit, "pooling_sizes")
    if vit.pooling_sizes:
        checks.check_blocks(vit, [vit.hidden_size], vit.pooling_sizes[:1])
    if vit.projection_size is not None:
        checks.check_counts(vit, "projection_size")
    if is_hybrid and vit.resnet_width_factor % 0.5:
        raise UserError("A hybrid's width factor must be a multiple of 0.5, for its GroupNorm.")
    if is_hybrid and vit.stem_widths:
        raise UserError("A hybrid's ResNet is its stem, so it takes no stem_widths.")
    if vit.stem_strides and len(vit.stem_strides) != len(vit.stem_widths):
        raise UserError(f"stem_strides needs one stride for each of {vit.stem_widths}.")
    if vit.classifier.startswith("token") and vit.class_token is False:
        raise UserError(f"classifier={vit.classifier} needs the class token.")
    layer_before_head = vit.representation_size or vit.projection_size or vit.final_norm == "pooled"
    if vit.distillation_token and (vit.classifier != "token" or layer_before_head):
        raise UserError(
            "With a distillation token the head reads two tokens, so it needs classifier=token, "
            "and no pre_logits, projection or pooled norm."
        )
    if vit.merge_tokens and (vit.remat or vit.scan_layers or not supports_merging(vit)):
        raise UserError(
            "merge_tokens can't go with remat, scan_layers, another attention_layer or an unpooled "
            "classifier."
        )
    if not set(vit.merge_blocks) <= set(range(vit.num_layers)):
        raise UserError(
            f"merge_blocks counts the {vit.num_layers} blocks from 0, and is {vit.merge_blocks}."
        )
    checks.check_rates(vit, "patch_drop_rate")
    if vit.patch_drop_rate and (vit.rotary_positions or "unpooled" in vit.classifier):
        raise UserError("patch_drop_rate can't go with rotary positions or an unpooled classifier.")
    is_plain = vit.attention_layer is Attention and not vit.qk_norm
    if vit.differential and (head_size % 2 or not is_plain):
        raise UserError(
            "Differential attention needs heads of an even width, and no qk_norm or other "
            "attention_layer."
        )
