"""Applies a run of encoder blocks: unrolled or scanned, with activations kept or recomputed.

If the weights are sharded among devices, each block's are gathered just before it runs, and again
for its gradient, so that no device holds the whole model.
"""

import dataclasses
import operator
from collections.abc import Sequence
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array

from vit_jax.errors import UserError
from vit_jax.models.params.tree import LOSSES
from vit_jax.models.shapes import Tokens
from vit_jax.models.transformer import EncoderBlock
from vit_jax.ops import gathering


def apply_blocks(blocks: Sequence[EncoderBlock], x: Tokens, *, train: bool) -> Tokens:
    """Applies the blocks in turn, honouring their options `remat` and `scan_layers`.

    Args:
      blocks: children of the calling module. They may differ only in `drop_path_rate`, in
        `options.depth`, and in that the last one may be `class_token_only`.
      x: the first block's input.
      train: whether dropout and stochastic depth are on.
    """
    alike = [block for block in blocks if not block.class_token_only]
    if len(alike) > 1 and alike[0].options.scan_layers and not alike[0].is_initializing():
        x, blocks = _scan_blocks(alike, x, train), blocks[len(alike) :]
    for block in blocks:
        x = _apply_block(block, x, train)
    return x


def _apply_block(block: EncoderBlock, x: Tokens, train: bool) -> Tokens:
    sliced_params = gathering.slices_of(block.variables.get("params"))

    def call(block: EncoderBlock, x: Tokens) -> Tokens:
        return block(x, train=train)

    def gather_and_call(block: EncoderBlock, x: Tokens) -> Tokens:
        params, x = gathering.gather_after(sliced_params, x)
        return nn.map_variables(call, "params", lambda _: {"params": params})(block, x)

    if gathering.has_slices(sliced_params):
        return nn.remat(gather_and_call, policy=_remat_policy(block))(block, x)
    return nn.remat(call)(block, x) if block.options.remat else call(block, x)


def _remat_policy(block: EncoderBlock) -> Any:
    """Returns what a recomputed block may save for the gradient: never a gathered weight."""
    return None if block.options.remat else jax.checkpoint_policies.dots_with_no_batch_dims_saveable


def _scan_blocks(blocks: Sequence[EncoderBlock], x: Tokens, train: bool) -> Tokens:
    """Loops over the blocks. Their parameters are stacked here, so checkpoints are unaffected."""
    first, rates = blocks[0], [block.drop_path_rate for block in blocks]
    if others := sorted(first.variables.keys() - {"params", LOSSES}):
        raise UserError(f"scan_layers can't carry a block's {others[0]}; turn it off.")
    variables = [{"params": block.variables["params"]} for block in blocks]
    sliced = gathering.slices_of(variables)
    # Slices can be stacked only if every block is sharded in the same way.
    is_sharded = gathering.has_slices(sliced) and len(set(map(jax.tree.structure, sliced))) == 1
    stacked = jax.tree.map(
        lambda *arrays: jnp.stack(arrays), *(sliced if is_sharded else variables)
    )
    rngs = {}
    if train and first.has_rng("dropout"):
        rngs["dropout"] = jax.random.split(first.make_rng("dropout"), len(blocks))
    depths = None if first.options.depth is None else jnp.array([b.options.depth for b in blocks])

    def step(x: Tokens, layer: tuple[dict, Array, dict, Array | None]) -> Any:
        variables, rate, rngs, depth = layer
        if is_sharded:
            variables, x = gathering.gather_after(variables, x)
        options = dataclasses.replace(first.options, depth=depth)
        rate_or_zero = rate if any(rates) else 0.0  # A plain 0 draws no mask.
        block = first.clone(parent=None, options=options, drop_path_rate=rate_or_zero)
        mutable = [LOSSES] if first.is_mutable_collection(LOSSES) else []
        return block.apply(variables, x, train=train, rngs=rngs, mutable=mutable)

    if first.options.remat or is_sharded:
        step = jax.checkpoint(step, prevent_cse=False, policy=_remat_policy(first))
    x, sown = jax.lax.scan(step, x, (stacked, jnp.asarray(rates), rngs, depths))
    for name, losses in sown.get(LOSSES, {}).items():  # Hand each block the losses that it sowed.
        for index, block in enumerate(blocks):
            block.put_variable(LOSSES, name, jax.tree.map(operator.itemgetter(index), losses))
    return x
