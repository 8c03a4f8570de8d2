"""Applying a run of encoder blocks: unrolled or scanned, with activations kept or recomputed.

Weights that are split among the devices are gathered here, a block at a time, and again for the
gradient.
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
from vit_jax.models.methods.token_merging import Merging
from vit_jax.models.params.tree import LOSSES
from vit_jax.models.shapes import Tokens
from vit_jax.models.transformer import EncoderBlock
from vit_jax.ops import gathering


def apply_blocks(
    blocks: Sequence[EncoderBlock], x: Tokens, *, train: bool, merging: Merging | None = None
) -> Tokens:
    """Applies blocks that differ only in drop-path rate, depth and a last `class_token_only`."""
    alike = [block for block in blocks if not block.class_token_only]
    if len(alike) > 1 and alike[0].options.scan_layers and not alike[0].is_initializing():
        x, blocks = _scan(alike, x, train), blocks[len(alike) :]
    for block in blocks:
        x = block(x, train=train, merging=merging) if merging else _apply(block, x, train)
    return x


def _apply(block: EncoderBlock, x: Tokens, train: bool) -> Tokens:
    held = gathering.slices_of(block.variables.get("params"))

    def call(block: EncoderBlock, x: Tokens) -> Tokens:
        return block(x, train=train)

    def gather_and_call(block: EncoderBlock, x: Tokens) -> Tokens:
        params, x = gathering.when_due(held, x)
        return nn.map_variables(call, "params", lambda _: {"params": params})(block, x)

    if gathering.has_slices(held):
        return nn.remat(gather_and_call, policy=_kept(block))(block, x)
    return (nn.remat(call) if block.options.remat else call)(block, x)


def _kept(block: EncoderBlock) -> Any:
    """What a block that is recomputed keeps for the gradient. It is never a gathered weight."""
    policies = jax.checkpoint_policies
    return None if block.options.remat else policies.dots_with_no_batch_dims_saveable


def _scan(blocks: Sequence[EncoderBlock], x: Tokens, train: bool) -> Tokens:
    """Stacks the parameters here, so that a scanned model stores them as any other does."""
    first, rates = blocks[0], [block.drop_path_rate for block in blocks]
    if others := sorted(first.variables.keys() - {"params", LOSSES}):
        raise UserError(f"scan_layers can't carry a block's {others[0]}; turn it off.")
    variables = [{"params": block.variables["params"]} for block in blocks]
    held = gathering.slices_of(variables)
    is_split = gathering.has_slices(held) and len({*map(jax.tree.structure, held)}) == 1
    stacked = jax.tree.map(lambda *layers: jnp.stack(layers), *(held if is_split else variables))
    noisy = train and first.has_rng("dropout")
    rngs = {"dropout": jax.random.split(first.make_rng("dropout"), len(blocks))} if noisy else {}
    depths = None if first.options.depth is None else jnp.array([x.options.depth for x in blocks])

    def apply(x: Tokens, layer: tuple[dict, Array, dict, Array | None]) -> Any:
        variables, rate, rngs, depth = layer
        if is_split:
            variables, x = gathering.when_due(variables, x)
        options = dataclasses.replace(first.options, depth=depth)
        block = first.clone(
            parent=None, options=options, drop_path_rate=rate if any(rates) else 0.0
        )
        mutable = [LOSSES] if first.is_mutable_collection(LOSSES) else []
        return block.apply(variables, x, train=train, rngs=rngs, mutable=mutable)

    recomputed = jax.checkpoint(apply, prevent_cse=False, policy=_kept(first))
    body = recomputed if first.options.remat or is_split else apply
    x, sown = jax.lax.scan(body, x, (stacked, jnp.asarray(rates), rngs, depths))
    for name, losses in sown.get(LOSSES, {}).items():
        for index, block in enumerate(blocks):
            block.put_variable(LOSSES, name, jax.tree.map(operator.itemgetter(index), losses))
    return x
