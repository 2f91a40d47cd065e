"""Dropout as a value: a rate and a key, from which each place in the model derives a key of its own."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Dropout:
    """Zeroes each number with probability `rate`, and scales the rest to keep the mean. A rate of 0 needs no key."""

    rate: float = dataclasses.field(metadata={"static": True})
    key: Any = None

    def at(self, place: int | jax.Array) -> "Dropout":
        return Dropout(self.rate, jax.random.fold_in(self.key, place)) if self.rate else self

    def __call__(self, x: jax.Array) -> jax.Array:
        if not self.rate:
            return x
        return jnp.where(jax.random.bernoulli(self.key, self.rate, x.shape), 0, x / (1 - self.rate))


NO_DROPOUT = Dropout(0.0)
