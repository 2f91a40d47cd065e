"""The two ways to attend to a stream of blocks: one query on the CUDA cores, or a group on the tensor cores.

The CUDA cores keep up with memory for one query, but their work grows with the group. The tensor cores take up to 64
queries for the price of one. Scores are in base 2.
"""

import dataclasses
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from pallas_kernels import mosaic
from pallas_kernels.decode_attention.plan import CHUNK, Tuning, padded
from pallas_kernels.decode_attention.softmax import HEAD, Meeting, Partial
from pallas_kernels.mosaic import NO_SCORE, PER_COLUMN, PER_ROW, TILE, WGMMA_ROWS, Ref, along_columns, along_rows


class Token(NamedTuple):
    """The new token's part of one key head, in global memory."""

    q: Ref  # [group, width]
    k: Ref  # [width]
    v: Ref


def write_merged(merged: tuple[jax.Array, jax.Array], poison: jax.Array, out: Ref, log_weight: Ref) -> None:
    out[0] = (merged[0] + poison).astype(out.dtype)
    log_weight[0] = merged[1]


@dataclasses.dataclass(frozen=True)
class _Floats:
    dim: int
    scale: float
    dtype: DTypeLike

    def append(self, places: list[Ref], token: Token) -> None:
        layout = mosaic.row_layout(1, 1, math.gcd(32, self.dim // 2), 2).reduce(0)
        for place, vector in zip(places, [mosaic.load(ref.at[: self.dim], layout) for ref in token[1:]], strict=True):
            mosaic.store(place, vector.astype(self.dtype))


class _LoneShared(NamedTuple):
    buffers: list[Ref]  # keys and values, each [stages, 1, block_kv, width]
    meeting: Meeting


class CudaCores(_Floats):
    queries = rows = 1

    def buffers(self, tuning: Tuning) -> list[Any]:
        return [plgpu.SMEM((tuning.stages, 1, tuning.block_kv, padded(self.dim)), self.dtype)] * 2

    def scratch(self, buffers: list[Any]) -> _LoneShared:
        return _LoneShared(buffers, Meeting.scratch(padded(self.dim)))

    def destinations(self, shared: _LoneShared) -> list[Ref]:
        return shared.buffers

    def request(self, shared: _LoneShared, token: Token) -> list[jax.Array]:
        return [mosaic.load(ref, HEAD) for ref in (token.q.at[0], token.k, token.v)]

    def begin(self, shared: _LoneShared, new: list[jax.Array], counted: jax.Array) -> tuple[jax.Array, Partial]:
        q = new[0] * self.scale
        return q, Partial.of_new_token(q, new[1], new[2], counted)

    def add(
        self, shared: _LoneShared, state: tuple[jax.Array, Partial], stage: jax.Array, first: Any, end: jax.Array
    ) -> tuple[jax.Array, Partial]:
        (q, partial), (k_smem, v_smem) = state, shared.buffers
        return q, partial.add(q, k_smem.at[stage, 0], v_smem.at[stage, 0], end, first)

    def finish(
        self, shared: _LoneShared, state: tuple[jax.Array, Partial], poison: jax.Array, out: Ref, log_weight: Ref
    ) -> None:
        write_merged(state[1].merge(shared.meeting), poison, out, log_weight)


class _GroupShared(NamedTuple):
    """Each buffer is a pair of views, as `TensorCores.scratch` explains."""

    q: Ref  # [chunks, rows, 64]; the result leaves through it too
    k: Ref  # [stages, chunks, block_kv, 64]
    v: Ref
    q_loaded: Ref


class _Softmax(NamedTuple):
    top: jax.Array  # [rows]: the largest score so far
    total: jax.Array  # [rows]: the sum of 2 ** (score - top)
    mixed: list[jax.Array]  # [rows, 64] a chunk: the values under those weights


_COPIED, _TILED = 0, 1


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

    def buffers(self, tuning: Tuning) -> list[Any]:
        return [mosaic.swizzled((tuning.stages, len(self._chunks), tuning.block_kv, CHUNK), self.dtype)] * 2

    def scratch(self, buffers: list[Any]) -> _GroupShared:
        """wgmma wants tiles of 8 x 64, but a tiled copy must start at a multiple of 8 rows, and cannot pad a dim.

        A chunk is one tile wide, so tiling moves none of its bytes. TMA therefore gets a view with the swizzle alone.
        """

        def views(tiled: Any) -> Any:
            copied = plgpu.SMEM(tiled.shape, tiled.dtype, transforms=tiled.transforms[1:])
            return tiled if self.interpret else plgpu.RefUnion(copied, tiled)

        q = mosaic.swizzled((len(self._chunks), self.rows, CHUNK), self.dtype)
        k, v = map(views, buffers)
        return _GroupShared(views(q), k, v, plgpu.Barrier(num_arrivals=len(self._chunks)))

    def _view(self, views: Ref, which: int) -> Ref:
        return views if self.interpret else views[which]  # the interpreter has neither aliases nor layouts

    def destinations(self, shared: _GroupShared) -> list[Ref]:
        return [self._view(shared.k, _COPIED), self._view(shared.v, _COPIED)]

    def request(self, shared: _GroupShared, token: Token) -> Token:
        for chunk in self._chunks:
            q_smem = self._view(shared.q, _COPIED).at[chunk, : self.queries]
            plgpu.copy_gmem_to_smem(token.q.at[:, pl.ds(chunk * CHUNK, CHUNK)], q_smem, shared.q_loaded)
        return token

    def begin(self, shared: _GroupShared, token: Token, counted: jax.Array) -> _Softmax:
        """Starts from the new token's own key and value if `counted`, and from nothing otherwise."""

        def chunks_of(ref: Ref) -> list[jax.Array]:
            parts = (mosaic.load(ref.at[pl.ds(chunk * CHUNK, CHUNK)], PER_COLUMN) for chunk in self._chunks)
            return [along_columns(part, (self.rows, CHUNK), TILE) for part in parts]

        k, v, q_smem = chunks_of(token.k), chunks_of(token.v), self._view(shared.q, _TILED)
        plgpu.barrier_wait(shared.q_loaded)
        score = sum((q_smem[chunk].astype(jnp.float32) * k[chunk]).sum(axis=1) for chunk in self._chunks)
        weight = counted.astype(jnp.float32)
        total = mosaic.filled((self.rows,), 0, PER_ROW) + weight
        return _Softmax(jnp.where(total > 0, score * self.scale, NO_SCORE), total, [part * weight for part in v])

    def add(self, shared: _GroupShared, state: _Softmax, stage: jax.Array, first: Any, end: jax.Array) -> _Softmax:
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
        top = jnp.maximum(state.top, scores.max(axis=1))
        weights, shrink = jnp.exp2(scores - along_rows(top, scores.shape)), jnp.exp2(state.top - top)
        narrow = weights.astype(v_smem.dtype)

        def mix(accs: list[Ref]) -> None:
            for chunk, acc in enumerate(accs):
                plgpu.wgmma(acc, narrow, v_smem.at[stage, chunk])

        mixed = pl.run_state(mix)([plgpu.ACC.init(part * along_rows(shrink, part.shape)) for part in state.mixed])
        return _Softmax(top, state.total * shrink + weights.sum(axis=1), mixed)

    def finish(self, shared: _GroupShared, state: _Softmax, poison: jax.Array, out: Ref, log_weight: Ref) -> None:
        total = jnp.maximum(state.total, 1.0)  # which it is already, unless there was no key
        log_weight[...] = state.top + jnp.log2(total)
        for chunk, part in enumerate(state.mixed):
            self._view(shared.q, _TILED)[chunk] = (part * along_rows(1 / total, part.shape) + poison).astype(out.dtype)
        plgpu.commit_smem()
        for chunk in self._chunks:
            out_smem = self._view(shared.q, _COPIED).at[chunk, : self.queries]
            plgpu.copy_smem_to_gmem(out_smem, out.at[:, pl.ds(chunk * CHUNK, CHUNK)])
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)
