"""Sampling in plain jax.numpy: the distribution that the kernel answers to."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

type Setting = ArrayLike | None  # a scalar, one number a row, or None for off


def is_filtered(top_k: Any = 0, top_p: Any = 1.0, min_p: Any = 0.0) -> Any:
    """Whether any rule that drops tokens is on."""
    return (top_k > 0) | (top_p < 1) | (min_p > 0)


def probabilities(
    logits: jax.Array, temperature: Setting = None, top_k: Setting = None, top_p: Setting = None, min_p: Setting = None
) -> jax.Array:
    """logits [B, V] -> the probabilities [B, V] that `sample` draws from. Every rule keeps or drops equals together."""
    logits = jnp.where(jnp.isnan(logits), -jnp.inf, logits)
    best = logits.max(-1, keepdims=True)
    divisor = 1 if temperature is None else _per_row(temperature)
    weights = jnp.where(logits > -jnp.inf, jnp.exp((logits - best) / divisor), 0)  # the likeliest token weighs 1
    first_best = jnp.arange(logits.shape[-1]) == logits.argmax(-1, keepdims=True)
    weights = jnp.where((divisor > 0) & jnp.isfinite(best), weights, first_best)
    # The searches are most of the work, so a rule that is off in every row is skipped.
    if top_k is not None:
        k = _per_row(top_k)
        kept = lax.cond((k > 0).any(), lambda: _leading(logits, jnp.ones_like(logits), k), lambda: weights > 0)
        weights = jnp.where((k <= 0) | kept, weights, 0)
    if top_p is not None:
        p = _per_row(top_p)
        budget = p * weights.sum(-1, keepdims=True)
        kept = lax.cond((p < 1).any(), lambda: _leading(logits, weights, budget), lambda: weights > 0)
        weights = jnp.where((p >= 1) | kept | (logits == best), weights, 0)
    if min_p is not None:
        weights = jnp.where(weights >= jnp.minimum(_per_row(min_p), 1), weights, 0)
    return weights / weights.sum(-1, keepdims=True)


def sample(
    logits: jax.Array, keys: jax.Array, temperature: Setting, top_k: Setting, top_p: Setting, min_p: Setting,
    *, vocab_size: int, with_logprobs: bool,
) -> Any:  # fmt: skip
    """logits [B, V] and keys [B] -> int32 ids [B], or (those, their log-probabilities)."""
    logits = logits[:, :vocab_size]

    def draw() -> jax.Array:
        log_probabilities = jnp.log(probabilities(logits, temperature, top_k, top_p, min_p))
        return jax.vmap(jax.random.categorical)(keys, log_probabilities).astype(jnp.int32)

    def likeliest() -> jax.Array:
        return lax.argmax(jnp.where(jnp.isnan(logits), -jnp.inf, logits), 1, jnp.int32)

    ids = draw() if temperature is None else lax.cond((_per_row(temperature) > 0).any(), draw, likeliest)
    return (ids, jnp.take_along_axis(jax.nn.log_softmax(logits), ids[:, None], 1)[:, 0]) if with_logprobs else ids


def _per_row(setting: ArrayLike) -> jax.Array:
    return jnp.reshape(setting, (-1, 1))


def _leading(logits: jax.Array, weights: jax.Array, budget: jax.Array) -> jax.Array:
    """Marks the tokens [B, V] whose strictly likelier rivals weigh less than `budget` [B, 1] together.

    It finds the cut one bit at a time: on a CPU, 32 sums take a fraction of the time of one sort.
    """
    bits = lax.bitcast_convert_type(jnp.where(logits == 0, 0, logits).astype(jnp.float32), jnp.uint32)
    sign = jnp.uint32(1 << 31)
    ranks = jnp.where(bits >= sign, ~bits, bits | sign)  # integers in the order of the floats

    def refine(bit: jax.Array, cut: jax.Array) -> jax.Array:
        higher = cut | (sign >> bit.astype(jnp.uint32))
        return jnp.where(jnp.where(ranks >= higher, weights, 0).sum(-1, keepdims=True) >= budget, higher, cut)

    return ranks >= lax.fori_loop(0, 32, refine, jnp.zeros_like(ranks[:, :1]))
