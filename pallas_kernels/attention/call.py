"""One call of attention, as the reference and every kernel get it."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

type Window = tuple[int | None, int | None]


class Operands(NamedTuple):
    """(q [B, Tq, H, D], k, v [B, Tk, Hkv, D]), or (qkv [B, T, 3H, D],), which the kernels read without splitting it."""

    arrays: tuple[jax.Array, ...]

    @property
    def packed(self) -> bool:
        return len(self.arrays) == 1

    @property
    def sources(self) -> tuple[jax.Array, ...]:
        """The array in which each of q, k and v lies."""
        return self.arrays * 3 if self.packed else self.arrays

    @property
    def heads(self) -> int:
        return self.arrays[0].shape[2] // (3 if self.packed else 1)

    @property
    def kv_heads(self) -> int:
        return self.heads if self.packed else self.arrays[1].shape[2]

    @property
    def first_heads(self) -> tuple[int, int, int]:
        """The head of its source at which each of q, k and v begins."""
        return (0, self.heads, 2 * self.heads) if self.packed else (0, 0, 0)

    def split(self) -> tuple[jax.Array, ...]:
        """(q, k, v). Packed ones are copied."""
        return tuple(jnp.split(self.arrays[0], 3, axis=2)) if self.packed else self.arrays

    def like(self, q: jax.Array, k: jax.Array, v: jax.Array) -> "Operands":
        """Other arrays, such as the gradients, packed if these are."""
        return Operands((jnp.concatenate([q, k, v], axis=2),) if self.packed else (q, k, v))


class Mask(NamedTuple):
    """What hides keys from queries, apart from the window, which is static."""

    q_lengths: jax.Array  # int32 [B], from 0 to Tq
    kv_lengths: jax.Array  # int32 [B], from 0 to Tk
    segment_ids: jax.Array | None  # int32 [B, T]


class Result(NamedTuple):
    out: jax.Array  # [B, Tq, H, D]; zero for a query that is padding or sees no key
    lse: jax.Array | None  # float32 [B, H, Tq]: the natural log of the sum of exp(score); -inf for such a query


class Factors(NamedTuple):
    """What turns fp8 operands back into the values that they stand for."""

    scores: jax.Array  # float32 [B, H]: q's scale times k's
    values: jax.Array  # float32 [B, H]
