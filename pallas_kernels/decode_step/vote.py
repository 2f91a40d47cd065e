"""The greedy choice and the softmax's normaliser, gathered a part of the vocabulary at a time."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from pallas_kernels.mosaic import NO_SCORE, along_rows, filled


class Vote(NamedTuple):
    """Each element sums up some logits. All three are float32, which holds any id exactly."""

    top: jax.Array  # the largest
    token: jax.Array  # the lowest id that has it
    total: jax.Array  # the sum of exp(logit - top)

    @classmethod
    def empty(cls, shape: tuple[int, int], layout: Any) -> "Vote":
        return cls(filled(shape, NO_SCORE, layout), filled(shape, 0, layout), filled(shape, 0, layout))

    def add(self, logits: jax.Array, ids: jax.Array) -> "Vote":
        """Takes in one more logit an element, with a higher id than any before."""
        top = jnp.maximum(self.top, logits)
        token = jnp.where(logits > self.top, ids.astype(jnp.float32), self.token)
        return Vote(top, token, self.total * jnp.exp(self.top - top) + jnp.exp(logits - top))

    def merge(self, layout: Any) -> "Vote":
        """[rows, n] -> [rows]. A row with a NaN keeps it in `top` and `total`, and gets some id that it saw."""
        top = self.top.max(axis=1)
        gap = self.top - along_rows(top, self.top.shape, layout)
        token = jnp.where(gap < 0, jnp.inf, self.token).min(axis=1)
        return Vote(top, token, (self.total * jnp.exp(gap)).sum(axis=1))
