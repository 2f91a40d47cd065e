"""A whole decode step from the other ops' references: the definition that the persistent kernel answers to."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from pallas_kernels.common.activations import ACTIVATIONS
from pallas_kernels.common.dispatch import as_varying, varying_axes
from pallas_kernels.common.quantized import dequantized
from pallas_kernels.ops.decode_attention.quantized import Cache
from pallas_kernels.ops.decode_attention.reference import decode_attention
from pallas_kernels.ops.decode_step.weights import Block, Matrices, Stack
from pallas_kernels.ops.embedding.reference import embed
from pallas_kernels.ops.linear.reference import affine
from pallas_kernels.ops.norm.reference import layer_norm
from pallas_kernels.ops.rope.reference import rotate
from pallas_kernels.ops.sampling import noise

type Rotation = tuple[jax.Array, jax.Array]  # the cos and sin [steps, B, dim / 2] of each row's angles


class Rows(NamedTuple):
    """What each row brings."""

    token: jax.Array  # [B]
    lengths: jax.Array  # [B]
    limits: jax.Array  # [B]: its steps, for all of which the cache has room
    eos: jax.Array  # [B, n]
    page_table: jax.Array | None
    rotation: Rotation | None
    temperature: jax.Array | None  # [B]
    seeds: noise.Seed | None  # each [steps, B]


class Step(NamedTuple):
    """Where a row took no step, its token is 0 and its floats are NaN."""

    logits: jax.Array  # [B, vocab_size], float32, of the last step that any row took
    normaliser: Any  # [B]: their log-sum-exp
    token: Any  # [B], or with a `Loop` [B, steps]: the first id with the largest logit, or the one drawn
    logprob: Any  # the same: its log-probability
    timed_out: jax.Array  # scalar: a worker gave up waiting for another, and the rest of this is garbage
    keys: Cache
    values: Cache

    def within(self, limits: jax.Array) -> "Step":
        """Blanks what lies past the steps [B] that each row took."""
        took, took_last = jnp.arange(self.token.shape[1]) < limits[:, None], limits > 0
        if self.token.shape[1] > 1:
            took_last &= limits == limits.max()
        return self._replace(
            logits=jnp.where(took_last[:, None], self.logits, jnp.nan),
            normaliser=jnp.where(took_last, self.normaliser, jnp.nan),
            token=jnp.where(took, self.token, 0),
            logprob=jnp.where(took, self.logprob, jnp.nan),
        )


def decode_step(
    matrices: Matrices,
    stack: Stack,
    rows: Rows,
    keys: Cache,
    values: Cache,
    *,
    steps: int,
    chooses: bool,
    vocab_size: int,
    spare_ids: int,
    **options: Any,
) -> Step:
    """keys, values [L, B or pages, K, slots, D] -> the `Step`, whose tokens are [B, steps]. It always chooses."""

    def one_step(carry: tuple[Any, ...], step: jax.Array) -> tuple[Any, Any]:
        token, limits, last, *cache = carry
        rotation, seeds = jax.tree.map(lambda each: each[step], (rows.rotation, rows.seeds))
        now = rows._replace(token=token, lengths=jnp.where(step < limits, rows.lengths + step, -1), rotation=rotation)
        logits, *cache = _logits(matrices, stack, now, *cache, vocab_size=vocab_size, **options)
        scores = logits
        if rows.temperature is not None:
            seed = seeds[0][:, None], seeds[1][:, None]
            scores = noise.perturbed(logits, jnp.arange(vocab_size), rows.temperature[:, None], seed)
        token = jax.lax.argmax(scores[:, : vocab_size - spare_ids], 1, jnp.int32)
        last = jnp.where(step < limits.max(), logits, last)
        limits = jnp.where((token[:, None] == rows.eos).any(1), jnp.minimum(limits, step + 2), limits)
        logprob = jnp.take_along_axis(jax.nn.log_softmax(logits), token[:, None], 1)[:, 0]
        return (token, limits, last, *cache), (token, logprob)

    none = jnp.zeros((len(rows.token), vocab_size), jnp.promote_types(options["dtype"], jnp.float32))
    axes = varying_axes((matrices, stack, rows, keys, values))
    start = as_varying((rows.token, rows.limits, none, keys, values), axes)
    (_, limits, logits, keys, values), (tokens, logprobs) = jax.lax.scan(
        one_step, start, jnp.arange(steps, dtype=jnp.int32)
    )
    result = Step(logits, jax.nn.logsumexp(logits, 1), tokens.T, logprobs.T, jnp.array(False), keys, values)
    return result.within(limits)


def _logits(
    matrices: Matrices, stack: Stack, rows: Rows, keys: Cache, values: Cache,
    *, block: Block, dtype: np.dtype, vocab_size: int, window: int | None, epsilon: float,
) -> tuple[jax.Array, Cache, Cache]:  # fmt: skip
    """One step, with its own rotation."""
    batch, lengths, page_table, rotation = len(rows.token), rows.lengths, rows.page_table, rows.rotation
    x = embed(rows.token, lengths, dequantized(matrices.tokens, jnp.float32), matrices.positions, vocab_size=vocab_size)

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
    return affine(norm(x, 2 * len(matrices.layers), head.dtype), head, None)[:, :vocab_size], keys, values
