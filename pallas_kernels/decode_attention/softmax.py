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
KEYS = mosaic.row_layout(GROUPS, 1, 8, 8)  # [16, dim]: a thread reads 16 bytes at a time
PER_KEY = KEYS.reduce(1)
HEAD = KEYS.reduce(0)  # [dim]
# [16, dim] again, but with all of a column in one warp, so that shuffles can sum it.
_COLUMNS = plgpu.Layout.TILED(plgpu.Tiling(((4, 64), (4, 16), (2,))), (-4,), (-3, -2), -1)
MERGED = _COLUMNS.reduce(0)  # [dim]


def _group_index() -> jax.Array:
    return plgpu.broadcasted_iota(jnp.int32, (GROUPS,), 0, layout=PER_KEY)


class Meeting(NamedTuple):
    """The shared memory through which the groups' softmaxes are merged."""

    top: Ref
    total: Ref
    mixed: Ref

    @classmethod
    def scratch(cls, dim: int, groups: int = GROUPS) -> "Meeting":
        return cls(*(plgpu.SMEM(shape, jnp.float32) for shape in ((groups,), (groups,), (groups, dim))))

    def merge(self) -> tuple[jax.Array, jax.Array]:
        """(the attention output [dim], the scalar log2 of the sum of 2 ** score). With no key: zeros, and very low."""
        tops, totals, mixed = map(mosaic.load, self, (_COLUMNS.reduce(1), _COLUMNS.reduce(1), _COLUMNS))
        top = tops.max()
        shrink = jnp.exp2(tops - top)
        total = jnp.maximum((totals * shrink).sum(), 1.0)
        return (mixed * along_rows(shrink, mixed.shape, _COLUMNS)).sum(axis=0) * (1 / total), top + jnp.log2(total)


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
        score = along_columns(q * k, shape, KEYS).sum(axis=1)
        total = jnp.where(mine, filled((GROUPS,), 1, PER_KEY), 0.0)
        return cls(
            jnp.where(mine, score, NO_SCORE), total, along_rows(total, shape, KEYS) * along_columns(v, shape, KEYS)
        )

    def add(self, q: jax.Array, k_smem: Ref, v_smem: Ref, end: jax.Array, first: jax.Array | None = None) -> "Partial":
        """Takes in rows [first, end) of a block of keys and values [16n, dim]. The others may hold anything."""
        shape = self.mixed.shape
        starts = range(0, k_smem.shape[0], GROUPS)
        scores = []
        for start in starts:
            score = (mosaic.load(k_smem.at[pl.ds(start, GROUPS)], KEYS) * along_columns(q, shape, KEYS)).sum(axis=1)
            live = _group_index() < end - start
            if first is not None:
                live &= _group_index() >= first - start
            scores.append(jnp.where(live, score, -jnp.inf))
        top = self.top
        for score in scores:
            top = jnp.maximum(top, score)
        shrink = jnp.exp2(self.top - top)
        total, mixed = self.total * shrink, self.mixed * along_rows(shrink, shape, KEYS)
        for start, score in zip(starts, scores, strict=True):
            weight = jnp.exp2(score - top)
            total += weight
            weights = along_rows(weight, shape, KEYS)
            values = mosaic.load(v_smem.at[pl.ds(start, GROUPS)], KEYS)
            mixed = jnp.where(weights == 0, mixed, mixed + weights * values)  # 0 * NaN would be NaN
        return Partial(top, total, mixed)

    def merge(self, meeting: Meeting) -> tuple[jax.Array, jax.Array]:
        for smem, value in zip(meeting, self, strict=True):
            mosaic.store(smem, value)
        return meeting.merge()
