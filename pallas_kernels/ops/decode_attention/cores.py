"""The two ways to attend to a stream of blocks of floats: one query on the CUDA cores, or a group on the tensor cores.

One query gives the tensor cores nothing to reuse, so the work is bound by memory and plain multiplies keep up. Their
work grows with the group, though, while the tensor cores take up to 64 queries for the price of one. Scores are in
base 2.

The kernel calls each class's methods in this order: `load_token`, `begin`, `add` for each block, `finish`, `append`.
"""

import dataclasses
import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from pallas_kernels.common import mosaic
from pallas_kernels.common.mosaic import NO_SCORE, PER_COLUMN, PER_ROW, TILE, WGMMA_ROWS, Ref, along_columns, along_rows

CHUNK = 64  # Dims are padded to a multiple of this in shared memory. TMA supplies the zeros.

# On the CUDA cores, key i of a block goes to group i % 16 of eight threads.
_GROUPS = 16
_KEYS = mosaic.row_layout(_GROUPS, 1, 8, 8)  # [16, dim]: a thread reads 16 bytes at a time
HEAD = _KEYS.reduce(0)  # [dim]
# [16, dim] again, but with all of a column in one warp, so that shuffles can sum it.
_COLUMNS = plgpu.Layout.TILED(plgpu.Tiling(((4, 64), (4, 16), (2,))), (-4,), (-3, -2), -1)
MERGED = _COLUMNS.reduce(0)  # [dim]


def padded(dim: int) -> int:
    return pl.cdiv(dim, CHUNK) * CHUNK


def _group_index() -> jax.Array:
    return plgpu.broadcasted_iota(jnp.int32, (_GROUPS,), 0, layout=_KEYS.reduce(1))


class Token(NamedTuple):
    """The new token's part of one key head, in global memory."""

    q: Ref  # [group, width]
    k: Ref  # [width]
    v: Ref


class ReductionScratch(NamedTuple):
    """The shared memory through which the thread groups' softmaxes are merged."""

    row_max: Ref
    row_sum: Ref
    acc: Ref

    @classmethod
    def scratch(cls, dim: int, groups: int = _GROUPS) -> "ReductionScratch":
        return cls(*(plgpu.SMEM(shape, jnp.float32) for shape in ((groups,), (groups,), (groups, dim))))

    def merge(self) -> tuple[jax.Array, jax.Array]:
        """(the attention output [dim], its scalar log-sum-exp in base 2). With no key: zeros, and very low."""
        maxima, sums, acc = map(mosaic.load, self, (_COLUMNS.reduce(1), _COLUMNS.reduce(1), _COLUMNS))
        row_max = maxima.max()
        rescale = jnp.exp2(maxima - row_max)
        row_sum = jnp.maximum((sums * rescale).sum(), 1.0)
        return (acc * along_rows(rescale, acc.shape, _COLUMNS)).sum(axis=0) * (1 / row_sum), row_max + jnp.log2(row_sum)


class OnlineSoftmax(NamedTuple):
    """One query's, on the CUDA cores. Each thread group keeps its own, so the warps need not talk until the end."""

    row_max: jax.Array  # [16]: the largest score
    row_sum: jax.Array  # [16]: the sum of 2 ** (score - row_max)
    acc: jax.Array  # [16, dim]: the values under those weights

    @classmethod
    def of_new_token(cls, q: jax.Array, k: jax.Array, v: jax.Array, counted: jax.Array) -> "OnlineSoftmax":
        """Starts from the new token's own key and value [dim] if `counted`, and from nothing otherwise."""
        shape, mine = (_GROUPS, q.shape[0]), _group_index() < counted.astype(jnp.int32)
        score = along_columns(q * k, shape, _KEYS).sum(axis=1)
        row_sum = jnp.where(mine, mosaic.filled((_GROUPS,), 1, _KEYS.reduce(1)), 0.0)
        row_max = jnp.where(mine, score, NO_SCORE)
        return cls(row_max, row_sum, along_rows(row_sum, shape, _KEYS) * along_columns(v, shape, _KEYS))

    def add(self, q: jax.Array, k_smem: Ref, v_smem: Ref, end: jax.Array, first: jax.Array | None) -> "OnlineSoftmax":
        """Takes in rows [first, end) of a block of keys and values [16n, dim]. The others may hold anything."""
        shape, starts, scores = self.acc.shape, range(0, k_smem.shape[0], _GROUPS), []
        for start in starts:
            score = (mosaic.load(k_smem.at[pl.ds(start, _GROUPS)], _KEYS) * along_columns(q, shape, _KEYS)).sum(axis=1)
            live = _group_index() < end - start
            if first is not None:
                live &= _group_index() >= first - start
            scores.append(jnp.where(live, score, -jnp.inf))
        row_max = functools.reduce(jnp.maximum, scores, self.row_max)
        rescale = jnp.exp2(self.row_max - row_max)
        row_sum, acc = self.row_sum * rescale, self.acc * along_rows(rescale, shape, _KEYS)
        for start, score in zip(starts, scores, strict=True):
            weight = jnp.exp2(score - row_max)
            row_sum += weight
            weights, values = along_rows(weight, shape, _KEYS), mosaic.load(v_smem.at[pl.ds(start, _GROUPS)], _KEYS)
            acc = jnp.where(weights == 0, acc, acc + weights * values)  # 0 * NaN would be NaN
        return OnlineSoftmax(row_max, row_sum, acc)

    def merge(self, scratch: ReductionScratch) -> tuple[jax.Array, jax.Array]:
        for smem, value in zip(scratch, self, strict=True):
            mosaic.store(smem, value)
        return scratch.merge()


class Shared(NamedTuple):
    """A block's shared memory, for one query."""

    buffers: list[Ref]  # that TMA fills, each [stages, ...]
    reduction: ReductionScratch


class OneQuery:
    """What the classes that give a block one query have in common."""

    queries = rows = 1

    def buffers(self, shared: Shared) -> list[Ref]:
        return shared.buffers

    def write(self, merged: tuple[jax.Array, jax.Array], nan_or_zero: jax.Array, out_ref: Ref, lse_ref: Ref) -> None:
        out_ref[0] = (merged[0] + nan_or_zero).astype(out_ref.dtype)
        lse_ref[0] = merged[1]


@dataclasses.dataclass(frozen=True)
class _Floats:
    dim: int
    scale: float
    dtype: DTypeLike

    def append(self, places: list[Ref], token: Token) -> None:
        layout = mosaic.row_layout(1, 1, math.gcd(32, self.dim // 2), 2).reduce(0)
        for place, vector in zip(places, [mosaic.load(ref.at[: self.dim], layout) for ref in token[1:]], strict=True):
            mosaic.store(place, vector.astype(self.dtype))


type _State = tuple[jax.Array, OnlineSoftmax]  # with the scaled query


class CudaCores(_Floats, OneQuery):
    copies = 2  # for each run of tokens

    def scratch(self, stages: int, block_kv: int) -> Shared:
        buffer = plgpu.SMEM((stages, 1, block_kv, padded(self.dim)), self.dtype)
        return Shared([buffer, buffer], ReductionScratch.scratch(padded(self.dim)))

    def load_token(self, shared: Shared, token: Token) -> list[jax.Array]:
        return [mosaic.load(ref, HEAD) for ref in (token.q.at[0], token.k, token.v)]

    def begin(self, shared: Shared, new: list[jax.Array], counted: jax.Array) -> _State:
        q = new[0] * self.scale
        return q, OnlineSoftmax.of_new_token(q, new[1], new[2], counted)

    def add(self, shared: Shared, state: _State, stage: jax.Array, first: Any, end: jax.Array) -> _State:
        (q, softmax), (k_smem, v_smem) = state, shared.buffers
        return q, softmax.add(q, k_smem.at[stage, 0], v_smem.at[stage, 0], end, first)

    def finish(self, shared: Shared, state: _State, nan_or_zero: jax.Array, out_ref: Ref, lse_ref: Ref) -> None:
        self.write(state[1].merge(shared.reduction), nan_or_zero, out_ref, lse_ref)


_COPIED, _TILED = 0, 1


class _GroupShared(NamedTuple):
    """Each buffer is a pair of views, as `TensorCores.scratch` explains."""

    q: Ref  # [chunks, rows, 64]; the result leaves through it too
    k: Ref  # [stages, chunks, block_kv, 64]
    v: Ref
    q_loaded: Ref


class _GroupSoftmax(NamedTuple):
    row_max: jax.Array  # [rows]
    row_sum: jax.Array  # [rows]
    acc: list[jax.Array]  # [rows, 64] a chunk


@dataclasses.dataclass(frozen=True)
class TensorCores(_Floats):
    """The group's queries are the rows of the products. The spare rows hold anything, and are never written out."""

    queries: int
    interpret: bool

    @property
    def rows(self) -> int:
        return pl.cdiv(self.queries, WGMMA_ROWS) * WGMMA_ROWS

    @property
    def _chunks(self) -> range:
        return range(padded(self.dim) // CHUNK)

    @property
    def copies(self) -> int:
        return 2 * len(self._chunks)

    def scratch(self, stages: int, block_kv: int) -> _GroupShared:
        """wgmma wants tiles of 8 x 64, but a tiled copy must start at a multiple of 8 rows, and cannot pad a dim.

        A chunk is one tile wide, so tiling moves none of its bytes. TMA therefore gets a view with the swizzle alone.
        """

        def views(*shape: int) -> Any:
            tiled = mosaic.swizzled((*shape, CHUNK), self.dtype)
            copied = plgpu.SMEM(tiled.shape, tiled.dtype, transforms=tiled.transforms[1:])
            return tiled if self.interpret else plgpu.RefUnion(copied, tiled)

        chunks = len(self._chunks)
        k, v = (views(stages, chunks, block_kv) for _ in "kv")
        return _GroupShared(views(chunks, self.rows), k, v, plgpu.Barrier(num_arrivals=chunks))

    def _view(self, views: Ref, which: int) -> Ref:
        return views if self.interpret else views[which]  # the interpreter has neither aliases nor layouts

    def buffers(self, shared: _GroupShared) -> list[Ref]:
        return [self._view(shared.k, _COPIED), self._view(shared.v, _COPIED)]

    def load_token(self, shared: _GroupShared, token: Token) -> Token:
        for chunk in self._chunks:
            q_smem = self._view(shared.q, _COPIED).at[chunk, : self.queries]
            plgpu.copy_gmem_to_smem(token.q.at[:, pl.ds(chunk * CHUNK, CHUNK)], q_smem, shared.q_loaded)
        return token

    def begin(self, shared: _GroupShared, token: Token, counted: jax.Array) -> _GroupSoftmax:
        """Starts from the new token's own key and value if `counted`, and from nothing otherwise."""

        def chunks_of(ref: Ref) -> list[jax.Array]:
            parts = (mosaic.load(ref.at[pl.ds(chunk * CHUNK, CHUNK)], PER_COLUMN) for chunk in self._chunks)
            return [along_columns(part, (self.rows, CHUNK), TILE) for part in parts]

        k, v, q_smem = chunks_of(token.k), chunks_of(token.v), self._view(shared.q, _TILED)
        plgpu.barrier_wait(shared.q_loaded)
        score = sum((q_smem[chunk].astype(jnp.float32) * k[chunk]).sum(axis=1) for chunk in self._chunks)
        weight = counted.astype(jnp.float32)
        row_sum = mosaic.filled((self.rows,), 0, PER_ROW) + weight
        row_max = jnp.where(row_sum > 0, score * self.scale, NO_SCORE)
        return _GroupSoftmax(row_max, row_sum, [part * weight for part in v])

    def add(self, shared: _GroupShared, state: _GroupSoftmax, stage: jax.Array, first: Any, end: Any) -> _GroupSoftmax:
        q_smem, k_smem, v_smem = (self._view(views, _TILED) for views in shared[:3])
        size = k_smem.shape[2]

        def live(shape: tuple[int, ...], axis: int) -> jax.Array:
            index = plgpu.broadcasted_iota(jnp.int32, shape, axis, layout=TILE)
            return index < end if first is None else (index >= first) & (index < end)

        def score(acc: Ref) -> jax.Array:
            for chunk in self._chunks:
                plgpu.wgmma(acc, q_smem.at[chunk], k_smem.at[stage, chunk].transpose((1, 0)))
            return acc[...]

        def hide_dead_rows(scores: jax.Array) -> jax.Array:
            for chunk in self._chunks:  # they may hold NaN, which no zero weight cancels
                v_smem[stage, chunk] = jnp.where(live((size, CHUNK), 0), v_smem[stage, chunk], 0)
            plgpu.commit_smem()
            return jnp.where(live(scores.shape, 1), scores, -jnp.inf)

        scores = pl.run_scoped(score, plgpu.ACC((self.rows, size), jnp.float32)) * self.scale
        ragged = end < size if first is None else (first > 0) | (end < size)
        scores = lax.cond(ragged, hide_dead_rows, lambda scores: scores, scores)
        row_max = jnp.maximum(state.row_max, scores.max(axis=1))
        weights, rescale = jnp.exp2(scores - along_rows(row_max, scores.shape)), jnp.exp2(state.row_max - row_max)
        narrow = weights.astype(v_smem.dtype)

        def add_values(accs: list[Ref]) -> None:
            for chunk, acc in enumerate(accs):
                plgpu.wgmma(acc, narrow, v_smem.at[stage, chunk])

        acc = pl.run_state(add_values)([plgpu.ACC.init(part * along_rows(rescale, part.shape)) for part in state.acc])
        return _GroupSoftmax(row_max, state.row_sum * rescale + weights.sum(axis=1), acc)

    def finish(self, shared: _GroupShared, state: _GroupSoftmax, nan_or_zero: Any, out_ref: Ref, lse_ref: Ref) -> None:
        row_sum = jnp.maximum(state.row_sum, 1.0)  # which it is already, unless there was no key
        lse_ref[...] = state.row_max + jnp.log2(row_sum)
        for chunk, part in enumerate(state.acc):
            out = part * along_rows(1 / row_sum, part.shape) + nan_or_zero
            self._view(shared.q, _TILED)[chunk] = out.astype(out_ref.dtype)
        plgpu.commit_smem()
        for chunk in self._chunks:
            out_smem = self._view(shared.q, _COPIED).at[chunk, : self.queries]
            plgpu.copy_smem_to_gmem(out_smem, out_ref.at[:, pl.ds(chunk * CHUNK, CHUNK)])
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)
