"""A whole decode step from the other ops' references: the definition that the persistent kernel answers to."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from pallas_kernels.common.activations import ACTIVATIONS
from pallas_kernels.common.quantized import dequantized
from pallas_kernels.ops.decode_attention.reference import decode_attention
from pallas_kernels.ops.decode_step.weights import Stack, Tables, Tiles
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
    page_table: jax.Array | None = None,
    rotation: Rotation | None = None,
    *,
    vocab_size: int,
    window: int | None,
    epsilon: float,
) -> Step:
    """token, lengths [B] and keys, values [L, B or pages, K, slots, D] -> the `Step`."""
    (layers, _, kv_heads, _, dim), batch = keys.shape, len(token)
    block, dtype, matrices = stack.block, stack.dtype, stack.matrices
    if isinstance(matrices, Tiles):
        matrices = matrices.dequantize().astype(dtype).reshape(layers, -1, block.width)
    x = embed(token, lengths, dequantized(tables.tokens, jnp.float32), tables.positions, vocab_size=vocab_size)

    def norm(x: jax.Array, index: int, dtype: DTypeLike = dtype) -> jax.Array:
        scale, bias = stack.norms[index]
        return jnp.asarray(
            layer_norm(x, scale, bias, None, epsilon=epsilon, out_dtype=dtype, centre=not block.rms_norm)
        )

    def dense(y: jax.Array, layer: int, name: str, cut: int | None = None) -> jax.Array:
        first = block.first_row(name) + (cut or 0) * block.width
        rows = layer, slice(first, first + (block.rows[name] if cut is None else block.width))
        return affine(y, matrices[rows], stack.biases[rows])

    for layer in range(layers):
        qkv = dense(norm(x, 2 * layer), layer, "qkv").astype(dtype).reshape(batch, -1, dim)
        if rotation is not None:
            cos, sin = (part[None] for part in rotation)
            qkv = rotate(qkv[None], cos, sin, heads=qkv.shape[1] - kv_heads, interleaved=False)[0]
        attended, keys, values = decode_attention(
            qkv, keys, values, lengths, jnp.int32(layer), page_table, window=window, scale=stack.attention_scales[layer]
        )
        x += dense(attended.reshape(batch, block.width), layer, "out")
        normed, activation = norm(x, 2 * layer + 1), ACTIVATIONS[block.activation]
        up = dense(normed, layer, "up")
        hidden = activation(dense(normed, layer, "gate")) * up if block.gated else activation(up)
        for cut, part in enumerate(jnp.split(hidden.astype(dtype), block.cuts, axis=1)):
            x += dense(part, layer, "down", cut)
    head = dequantized(tables.head, dtype)
    logits = affine(norm(x, 2 * layers, head.dtype), head, None)[:, :vocab_size]
    best, normaliser = jax.lax.argmax(logits, 1, jnp.int32), jax.nn.logsumexp(logits, 1)
    return Step(logits, normaliser, best, logits.max(1) - normaliser, jnp.array(False), keys, values)
