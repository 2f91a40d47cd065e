"""Why a row ends, and the matching of stop strings on the device."""

import enum
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from gpt2_jax.generation.processors import matches
from gpt2_jax.generation.sampling import PAD

RUNNING = 0


class FinishReason(enum.IntEnum):
    """The codes in `Generation.finish_reason`. `Completion.finish_reason` is the name, in lower case."""

    EOS = 1
    STOP = 2  # a stop string, or one of stop_ids
    LENGTH = 3
    BANNED = 4  # every token was banned
    # The last two are seen only inside a caller's jit, where nothing can raise.
    TIMED_OUT = 5  # the persistent kernel gave up
    NOT_FINITE = 6  # the logits held NaN or infinity


class Spelling(NamedTuple):
    """The bytes of every token."""

    letters: Any  # uint8 [V, longest], last byte first
    sizes: Any  # [V]


class StopStrings(NamedTuple):
    """Strings are matched as bytes, so only the small `patterns` depends on them."""

    spelling: Spelling
    patterns: Any  # [count, length], last byte first

    def empty_tail(self, batch: int) -> jax.Array:
        return jnp.full((batch, self.patterns.shape[1]), PAD)

    def read(self, tail: jax.Array, token: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Adds token [B] to tail [B, length], the newest bytes. Returns (whether a string ends in it, the new tail)."""
        letters, size = self.spelling.letters[token], self.spelling.sizes[token][:, None]
        longest, length = letters.shape[1], tail.shape[1]
        ages = jnp.arange(longest + length)
        both = jnp.concatenate([letters.astype(tail.dtype), tail], axis=1)
        source = jnp.where(ages < size, ages, ages - size + longest)  # skips the padding after the token's bytes
        text = jnp.take_along_axis(both, source, axis=1, mode="fill", fill_value=PAD)
        endings = text[:, np.arange(longest)[:, None] + np.arange(length)]  # the text as it was at each byte
        return matches(endings, self.patterns).any((1, 2)), text[:, :length]


def spell(tokens: Sequence[bytes]) -> Spelling:
    longest = max(map(len, tokens))
    letters = np.frombuffer(b"".join(token[::-1].ljust(longest) for token in tokens), np.uint8)
    return Spelling(letters.reshape(-1, longest), np.array([len(token) for token in tokens], np.int32))
