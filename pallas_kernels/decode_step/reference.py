"""A whole decode step from the other ops' references: the definition that the persistent kernel answers to."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from pallas_kernels.decode_attention.reference import decode_attention
from pallas_kernels.decode_step.tiles import Tiles
from pallas_kernels.decode_step.weights import DOWN, OUT, QKV, UP, Stack, Tables
from pallas_kernels.embedding.reference import embed
from pallas_kernels.linear.reference import linear
from pallas_kernels.norm.reference import layer_norm
from pallas_kernels.packed import dequantized


class Step(NamedTuple):
    logits: jax.Array  # [B, vocab_size], float32
    normaliser: jax.Array  # [B]: their log-sum-exp
    token: jax.Array  # [B]: the first id with the largest logit
    logprob: jax.Array  # [B]: its log-probability
    timed_out: jax.Array  # scalar: a block gave up waiting for another, and the rest of this step is garbage
    keys: jax.Array
    values: jax.Array


def decode_step(
    stack: Stack,
    tables: Tables,
    token: jax.Array,
    keys: jax.Array,
    values: jax.Array,
    lengths: jax.Array,
    *,
    vocab_size: int,
    window: int | None,
    epsilon: float,
) -> Step:
    """token, lengths [B] and keys, values [L, B, H, T, D] -> the `Step`."""
    layers, batch, _, _, dim = keys.shape
    dtype, width, squares = stack.dtype, stack.biases.shape[-1], stack.matrices
    matrices = (
        squares.dequantize().astype(dtype).reshape(layers, -1, width, width) if isinstance(squares, Tiles) else squares
    )
    x = embed(token, lengths, dequantized(tables.tokens, jnp.float32), tables.positions, vocab_size=vocab_size)

    def norm(x: jax.Array, index: int) -> jax.Array:
        scale, bias = stack.norms[index]
        return jnp.asarray(layer_norm(x, scale, bias, None, epsilon=epsilon, out_dtype=dtype))

    def dense(y: jax.Array, layer: int, first: int, end: int, gelu: bool = False) -> jax.Array:
        weight, bias = matrices[layer, first:end].reshape(-1, width), stack.biases[layer, first:end].reshape(-1)
        return linear(y, weight, bias, None, gelu=gelu, out_dtype=x.dtype)

    for layer in range(layers):
        qkv = dense(norm(x, 2 * layer), layer, QKV, OUT).astype(dtype).reshape(batch, -1, dim)
        mixed, keys, values = decode_attention(
            qkv, keys, values, lengths, jnp.int32(layer), window=window, scale=stack.attention_scales[layer]
        )
        x += dense(mixed.reshape(batch, width), layer, OUT, UP)
        hidden = dense(norm(x, 2 * layer + 1), layer, UP, DOWN, gelu=True).astype(dtype)
        for square, part in enumerate(jnp.split(hidden, DOWN - UP, axis=1), DOWN):
            x += dense(part, layer, square, square + 1)
    head = dequantized(tables.head, dtype)
    logits = linear(norm(x, 2 * layers), head, None, None, gelu=False, out_dtype=x.dtype)[:, :vocab_size]
    best, normaliser = jax.lax.argmax(logits, 1, jnp.int32), jax.nn.logsumexp(logits, 1)
    return Step(logits, normaliser, best, logits.max(1) - normaliser, jnp.array(False), keys, values)
