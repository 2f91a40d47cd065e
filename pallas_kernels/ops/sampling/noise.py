"""Random numbers made inside a kernel, by hashing a key with a counter."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

type Seed = tuple[jax.Array, jax.Array]


def seed_from(words: Sequence[jax.Array]) -> Seed:
    """A key's uint32 words -> two that each depend on all of them, so that keys 1 and 2 have nothing in common."""
    first, second = jnp.uint32(0x9E3779B9), jnp.uint32(0x7F4A7C15)
    for word in words:
        first = _scramble(first ^ word)
        second = _scramble(second + first)
    return _scramble(first ^ second), second


def exponential(seed: Seed, counters: jax.Array) -> jax.Array:
    """An independent Exp(1) variate, positive and finite, for each distinct int32 counter."""
    bits = _scramble(_scramble(counters.astype(jnp.uint32) ^ seed[0]) + seed[1])
    uniform = jnp.minimum((bits.astype(jnp.float32) + 0.5) * 2.0**-32, 1 - 2.0**-24)
    # An unlikely token wins only by a tiny variate, and those are lost in rounding 1 - uniform: use the series.
    series = uniform * (1 + uniform * (1 / 2 + uniform * (1 / 3 + uniform * (1 / 4))))
    return jnp.where(uniform < 1 / 32, series, -jnp.log(1 - uniform))


def perturbed(logits: jax.Array, ids: jax.Array, temperature: jax.Array, seed: Seed) -> jax.Array:
    """Scores whose largest is a draw from softmax(logits / temperature): the Gumbel-max trick. At 0, the logits.

    Each depends on its own token alone, so any kernel can make the same draw, however it shares out the vocabulary.
    """
    gumbel = -jnp.log(exponential(seed, ids))
    return logits * (1 / jnp.maximum(temperature, 1.0)) + gumbel * jnp.minimum(temperature, 1.0)  # Neither overflows.


def _scramble(word: jax.Array) -> jax.Array:
    """MurmurHash3's finaliser: a bijection in which every bit in flips about half the bits out."""
    word = (word ^ (word >> 16)) * np.uint32(0x85EBCA6B)
    word = (word ^ (word >> 13)) * np.uint32(0xC2B2AE35)
    return word ^ (word >> 16)
