"""One query's attention over blocks of keys, on the CUDA cores.

One query gives the tensor cores nothing to reuse, so the work is bound by memory and plain multiplies keep up. Key i
of a block goes to group i % 16 of eight threads. Each group keeps a softmax of its own, so that the warps need not
talk to each other until the end.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import mosaic
from pallas_kernels.mosaic import NO_SCORE, Ref, along_columns, along_rows, filled

GROUPS = 16
KEYS = mosaic.row_layout(GROUPS, 1, 8, 4)  # [16, dim]
PER_KEY = KEYS.reduce(1)
HEAD = KEYS.reduce(0)  # [dim]


def _group_index() -> jax.Array:
    return plgpu.broadcasted_iota(jnp.int32, (GROUPS,), 0, layout=PER_KEY)


class Partial(NamedTuple):
    """The groups' running softmaxes. Scores are in base 2."""

    top: jax.Array  # [16]: the largest score
    total: jax.Array  # [16]: the sum of 2 ** (score - top)
    mixed: jax.Array  # [16, dim]: the values under those weights

    @classmethod
    def of_new_token(cls, q: jax.Array, k: jax.Array, v: jax.Array, counted: jax.Array) -> "Partial":
        """Starts from the new token's own key and value [dim] if `counted`, and from nothing otherwise."""
        shape = (GROUPS, q.shape[0])
        mine = _group_index() < counted.astype(jnp.int32)
        score = plgpu.layout_cast(along_columns(q * k, shape), KEYS).sum(axis=1)
        total = jnp.where(mine, filled((GROUPS,), 1, PER_KEY), 0.0)
        return cls(jnp.where(mine, score, NO_SCORE), total, along_rows(total, shape) * along_columns(v, shape))

    def add(self, q: jax.Array, k_smem: Ref, v_smem: Ref, count: jax.Array) -> "Partial":
        """Takes in the first `count` rows of a block of keys and values [16n, dim]. The others may hold anything."""
        shape = self.mixed.shape
        starts = range(0, k_smem.shape[0], GROUPS)
        scores = []
        for start in starts:
            score = (mosaic.load(k_smem.at[pl.ds(start, GROUPS)], KEYS) * along_columns(q, shape)).sum(axis=1)
            scores.append(jnp.where(_group_index() < count - start, score, -jnp.inf))
        top = self.top
        for score in scores:
            top = jnp.maximum(top, score)
        shrink = jnp.exp2(self.top - top)
        total, mixed = self.total * shrink, self.mixed * along_rows(shrink, shape)
        for start, score in zip(starts, scores, strict=True):
            weight = jnp.exp2(score - top)
            total += weight
            weights = along_rows(weight, shape)
            values = mosaic.load(v_smem.at[pl.ds(start, GROUPS)], KEYS)
            mixed = jnp.where(weights == 0, mixed, mixed + weights * values)  # 0 * NaN would be NaN
        return Partial(top, total, mixed)

    def merge(self) -> tuple[jax.Array, jax.Array]:
        """(the attention output [dim], the scalar log2 of the sum of 2 ** score). With no key: zeros, and very low."""
        top = self.top.max()
        shrink = jnp.exp2(self.top - top)
        total = jnp.maximum((self.total * shrink).sum(), 1.0)
        mixed = (self.mixed * along_rows(shrink, self.mixed.shape)).sum(axis=0)
        return mixed * (1 / total), top + jnp.log2(total)
