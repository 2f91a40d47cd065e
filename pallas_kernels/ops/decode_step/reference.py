"""A whole decode step from the other ops' references: the definition that the persistent kernel answers to."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from pallas_kernels.common.activations import ACTIVATIONS
from pallas_kernels.common.quantized import dequantized
from pallas_kernels.ops.decode_attention.quantized import Cache
from pallas_kernels.ops.decode_attention.reference import decode_attention
from pallas_kernels.ops.decode_step.weights import Block, Matrices, Stack
from pallas_kernels.ops.embedding.reference import embed
from pallas_kernels.ops.linear.reference import affine
from pallas_kernels.ops.norm.reference import layer_norm
from pallas_kernels.ops.rope.reference import rotate

type Rotation = tuple[jax.Array, jax.Array]  # the cos and sin [B, dim / 2] of each row's angles


class Step(NamedTuple):
    logits: jax.Array  # [B, vocab_size], float32
    normaliser: jax.Array  # [B]: their log-sum-exp
    token: jax.Array  # [B]: the first id with the largest logit
    logprob: jax.Array  # [B]: its log-probability
    timed_out: jax.Array  # scalar: a worker gave up waiting for another, and the rest of this step is garbage
    keys: Cache
    values: Cache


def decode_step(
    matrices: Matrices, stack: Stack, token: jax.Array, keys: Cache, values: Cache, lengths: jax.Array,
    page_table: jax.Array | None, rotation: Rotation | None,
    *, block: Block, dtype: np.dtype, vocab_size: int, window: int | None, epsilon: float,
) -> Step:  # fmt: skip
    """token, lengths [B] and keys, values [L, B or pages, K, slots, D] -> the `Step`."""
    batch = len(token)
    x = embed(token, lengths, dequantized(matrices.tokens, jnp.float32), matrices.positions, vocab_size=vocab_size)

    def vector(section: str, index: int) -> jax.Array:
        return stack.numbers[stack.start(section, index) :][: stack.size(section)]

    def norm(x: jax.Array, index: int, dtype: DTypeLike = dtype) -> jax.Array:
        scale, bias = vector("norms", 2 * index), vector("norms", 2 * index + 1)
        return jnp.asarray(
            layer_norm(x, scale, bias, None, epsilon=epsilon, out_dtype=dtype, centre=not block.rms_norm)
        )

    def head_norm(x: jax.Array, index: int) -> jax.Array:
        scale = vector("qk_norms", index)
        return jnp.asarray(layer_norm(x, scale, None, None, epsilon=epsilon, out_dtype=dtype, centre=False))

    def dense(y: jax.Array, layer: int, name: str) -> jax.Array:
        weight = dequantized(matrices.layers[layer][name], dtype)
        return affine(y, weight, vector("biases", layer)[block.first_row(name) :][: len(weight)])

    for layer in range(len(matrices.layers)):
        qkv = dense(norm(x, 2 * layer), layer, "qkv").astype(dtype).reshape(batch, -1, block.dim)
        if stack.size("qk_norms"):
            q, k, v = jnp.split(qkv, [block.heads, block.heads + block.kv_heads], axis=1)
            qkv = jnp.concatenate([head_norm(q, 2 * layer), head_norm(k, 2 * layer + 1), v], axis=1)
        if rotation is not None:
            cos, sin = (part[None] for part in rotation)
            qkv = rotate(qkv[None], cos, sin, heads=block.heads + block.kv_heads, interleaved=False)[0]
        (scale,) = vector("attention_scales", layer)
        attended, keys, values = decode_attention(
            qkv, keys, values, lengths, jnp.int32(layer), page_table, window=window, scale=scale
        )
        x += dense(attended.reshape(batch, -1), layer, "out")
        first, *up = jnp.split(dense(norm(x, 2 * layer + 1), layer, "up"), 1 + block.gated, axis=1)
        hidden = ACTIVATIONS[block.activation](first) * (up[0] if block.gated else 1)
        x += dense(hidden.astype(dtype), layer, "down")
    head = dequantized(matrices.head, matrices.head_dtype(dtype))
    logits = affine(norm(x, 2 * len(matrices.layers), head.dtype), head, None)[:, :vocab_size]
    best, normaliser = jax.lax.argmax(logits, 1, jnp.int32), jax.nn.logsumexp(logits, 1)
    return Step(logits, normaliser, best, logits.max(1) - normaliser, jnp.array(False), keys, values)
