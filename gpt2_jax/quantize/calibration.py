"""What each of the blocks' matrices is multiplied by, when the model reads a text."""

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import pallas_kernels as ops
from gpt2_jax.inputs import check_ids
from gpt2_jax.model import GPT2, Block, Linear
from gpt2_jax.tokenizer import Tokenizer

MOST_TOKENS = 32 * 1024
_FEWEST_TOKENS = 64


class Moments(NamedTuple):
    """Sums over the tokens, of a matrix's input x [in]."""

    count: Any
    first: jax.Array  # [in]: of x
    second: jax.Array  # [in, in]: of x x^T


def windows(model: GPT2, tokenizer: Tokenizer, text: str, most: int, purpose: str) -> np.ndarray:
    """Ids [rows, T]: about `most` at most, in rows as long as the context allows, spread evenly over the text."""
    if not isinstance(text, str):
        raise ValueError(
            f"the text {purpose} must be a string, got {type(text).__name__}: read a file first, and join a list"
        )
    ids = np.array(tokenizer.encode(text), np.int32)
    if len(ids) < _FEWEST_TOKENS:
        raise ValueError(
            f"the text {purpose} has {len(ids)} tokens, and at least {_FEWEST_TOKENS} are needed: pass a longer"
            " text, and not the name of a file"
        )
    check_ids(model.config, ids)
    length = min(len(ids), model.config.n_positions)
    starts = np.linspace(0, len(ids) - length, -(-min(len(ids), most) // length), dtype=int)
    return ids[starts[:, None] + np.arange(length)]


def moments_by_block(model: GPT2, tokens: np.ndarray) -> Iterator[list[Moments]]:
    """For each block, those of its four matrices. Only one block's are ever held: the widest model's take 200 MB."""
    positions, lengths = jnp.arange(tokens.shape[1])[None], jnp.full(1, tokens.shape[1])
    rows = [_embed(model, row[None], positions, lengths) for row in tokens]
    for layer, block in enumerate(model.h):
        total, attention = None, (model.window, model.config.attention_scale(layer), model.backend)
        for index, x in enumerate(rows):
            # Waiting keeps the rows' moments from piling up in memory.
            rows[index], total = jax.block_until_ready(_observe(block, x, total, *attention))
        yield total or []


_embed = jax.jit(GPT2.embed)


@functools.partial(jax.jit, static_argnums=(3, 4, 5), donate_argnums=2)
def _observe(
    block: Block, x: jax.Array, total: list[Moments] | None, window: int | None, scale: float, backend: str
) -> tuple[jax.Array, list[Moments]]:
    """Runs the block, and adds what its matrices were given to `total`."""
    seen = []

    def watched(linear: Linear, x: jax.Array, **options: Any) -> jax.Array:
        rows = x.reshape(-1, x.shape[-1])
        second = jnp.einsum("ti,tj->ij", rows, rows, precision="highest", preferred_element_type=jnp.float32)
        seen.append(Moments(len(rows), rows.sum(0, dtype=jnp.float32), second))
        return linear(x, **options)

    for group in (block.attn, block.mlp):  # Inside jit, the block is a copy.
        for name in list(group):
            group[name] = functools.partial(watched, group[name])
    x = block(x, functools.partial(ops.packed_attention, window=(window, 0), scale=scale, backend=backend))
    return x, seen if total is None else jax.tree.map(jnp.add, total, seen)
