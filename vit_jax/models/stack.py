"""Applying a run of encoder blocks: unrolled or scanned, with activations kept or recomputed."""

import dataclasses
import operator
from collections.abc import Sequence
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array

from vit_jax.errors import UserError
from vit_jax.models.params import LOSSES
from vit_jax.models.shapes import Tokens
from vit_jax.models.transformer import EncoderBlock


def apply_blocks(blocks: Sequence[EncoderBlock], x: Tokens, *, train: bool) -> Tokens:
    """Applies blocks that differ only in drop-path rate, depth and a last `class_token_only`."""
    alike = [block for block in blocks if not block.class_token_only]
    if len(alike) > 1 and alike[0].options.scan_layers and not alike[0].is_initializing():
        x, blocks = _scan(alike, x, train), blocks[len(alike) :]

    def apply(block: EncoderBlock, x: Tokens) -> Tokens:
        return block(x, train=train)

    for block in blocks:
        x = (nn.remat(apply) if block.options.remat else apply)(block, x)
    return x


def _scan(blocks: Sequence[EncoderBlock], x: Tokens, train: bool) -> Tokens:
    """Stacks the parameters here, so that a scanned model stores them as any other does."""
    first, rates = blocks[0], [block.drop_path_rate for block in blocks]
    if others := sorted(first.variables.keys() - {"params", LOSSES}):
        raise UserError(f"scan_layers can't carry a block's {others[0]}; turn it off.")
    variables = [{"params": block.variables["params"]} for block in blocks]
    stacked = jax.tree.map(lambda *layers: jnp.stack(layers), *variables)
    noisy = train and first.has_rng("dropout")
    rngs = {"dropout": jax.random.split(first.make_rng("dropout"), len(blocks))} if noisy else {}
    depths = None if first.options.depth is None else jnp.array([x.options.depth for x in blocks])

    def apply(x: Tokens, layer: tuple[dict, Array, dict, Array | None]) -> Any:
        variables, rate, rngs, depth = layer
        options = dataclasses.replace(first.options, depth=depth)
        block = first.clone(
            parent=None, options=options, drop_path_rate=rate if any(rates) else 0.0
        )
        mutable = [LOSSES] if first.is_mutable_collection(LOSSES) else []
        return block.apply(variables, x, train=train, rngs=rngs, mutable=mutable)

    body = jax.checkpoint(apply, prevent_cse=False) if first.options.remat else apply
    x, sown = jax.lax.scan(body, x, (stacked, jnp.asarray(rates), rngs, depths))
    for name, losses in sown.get(LOSSES, {}).items():
        for index, block in enumerate(blocks):
            block.put_variable(LOSSES, name, jax.tree.map(operator.itemgetter(index), losses))
    return x
