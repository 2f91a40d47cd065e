"""Flash attention forward for Hopper.

Each block is persistent. One producer warpgroup feeds it by TMA: a tile of queries, then the blocks of keys and values
that the tile can see. Each consumer warpgroup owns 64 of the queries, and keeps their online softmax in registers.
"""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from pallas_kernels import mosaic
from pallas_kernels.attention.call import Factors, Mask, Operands, Result, Window
from pallas_kernels.attention.schedule import Queries, Schedule
from pallas_kernels.mosaic import NO_SCORE, PER_ROW, TILE, WGMMA_ROWS, Ref, along_rows, filled
from pallas_kernels.ring import Ring

_DIM_MULTIPLE = 64
_WIDEST = 256


@dataclasses.dataclass(frozen=True)
class Tuning:
    consumers: int
    block_kv: int
    stages: int


def tuning_for(dim: int) -> Tuning:
    return Tuning(2, 128, 4) if dim == 64 else Tuning(2 if dim < _WIDEST else 1, 64, 2)


def unsupported(q: jax.Array, scale: float, backend: object) -> str | None:
    if q.size == 0:
        return "the arrays are empty"
    if q.shape[-1] > _WIDEST:
        return f"the kernel takes head dims up to {_WIDEST}, not {q.shape[-1]}"
    if not scale > 0:
        return f"the kernel takes a positive scale, not {scale}"
    if backend == "interpret" and jax.__version_info__ < (0, 12):
        return f"the interpreter of JAX {jax.__version__} cannot multiply from registers, as that of 0.12 can"
    return mosaic.unsupported_dtype(mosaic.HALF_FLOATS, q.dtype)


class _Heads(NamedTuple):
    """Where q, k or v lies in an array [B, T, all heads x dim]."""

    ref: Ref
    first: int  # its first head
    group: int  # the query heads that share one of its heads
    dim: int

    def tile(self, queries: Queries, start: jax.Array, count: int) -> Ref:
        column = (self.first + mosaic.div(queries.head, self.group)) * self.dim
        return self.ref.at[queries.row, pl.ds(pl.multiple_of(start, 8), count), pl.ds(column, self.dim)]


class _Shared(NamedTuple):
    q: Ring  # slots of [consumers * 64, dim]
    k: Ring  # slots of [block_kv, dim]
    v: Ring
    out_smem: Ref  # [consumers, 64, dim]
    ragged_loaded: Ref  # a barrier


class _State(NamedTuple):
    """The online softmax of 64 queries. Scores are in base 2."""

    top: jax.Array  # [64]: the largest score so far
    total: jax.Array  # [64]: the sum of 2 ** (score - top)
    mixed: jax.Array  # [64, dim]: the values under those weights

    @classmethod
    def empty(cls, dim: int) -> "_State":
        rows = (WGMMA_ROWS,)
        return cls(filled(rows, NO_SCORE, PER_ROW), filled(rows, 0, PER_ROW), filled((WGMMA_ROWS, dim), 0, TILE))


def _produce(
    q: _Heads, k: _Heads, v: _Heads, shared: _Shared, size: int, turn: jax.Array, queries: Queries, steps: jax.Array
) -> jax.Array:
    shared.q.load(turn, q.tile(queries, queries.start, queries.count))
    first, end = queries.key_blocks(size)

    @pl.loop(first, end)
    def _(block: jax.Array) -> None:
        step, start = steps + block - first, block * size
        shared.k.load(step, k.tile(queries, start, size))
        # TMA fills with zeros past the end of the array, so only padding inside it needs more.
        ragged = queries.kv_length < jnp.minimum(start + size, v.ref.shape[1])
        values = v.tile(queries, start, size)
        lax.cond(
            ragged,
            lambda: _load_ragged_values(shared, step, values, queries.kv_length - start),
            lambda: shared.v.load(step, values),
        )

    return steps + end - first


def _load_ragged_values(shared: _Shared, step: jax.Array, source: Ref, live: jax.Array) -> None:
    """Loads a block of values and zeroes its rows from `live` on. They may hold NaN, which no zero weight cancels."""
    v_smem = shared.v.claim(step)
    plgpu.copy_gmem_to_smem(source, v_smem, shared.ragged_loaded)
    plgpu.barrier_wait(shared.ragged_loaded)
    piece = (WGMMA_ROWS, _DIM_MULTIPLE)  # what the producer's few registers can hold
    for top in range(0, v_smem.shape[0], piece[0]):
        keep = plgpu.broadcasted_iota(jnp.int32, piece, 0, layout=TILE) < live - top
        for left in range(0, v_smem.shape[1], piece[1]):
            part = v_smem.at[pl.ds(top, piece[0]), pl.ds(left, piece[1])]
            part[...] = jnp.where(keep, part[...], 0)
    plgpu.commit_smem()
    shared.v.publish(step)


def _mask(scores: jax.Array, queries: Queries, start: jax.Array) -> jax.Array:
    """Hides from scores [64, block_kv] the keys that a query cannot see. Only edge blocks pay for it."""

    def masked() -> jax.Array:
        rows, columns = (plgpu.broadcasted_iota(jnp.int32, scores.shape, axis, layout=TILE) for axis in (0, 1))
        first, end = queries.visible(queries.position + rows)
        visible = columns < end - start
        if queries.window[0] is not None:
            visible &= columns >= first - start
        return jnp.where(visible, scores, -jnp.inf)

    return lax.cond(queries.sees_all(start, scores.shape[1]), lambda: scores, masked)


def _softmax_step(scores: jax.Array, state: _State, scale: float) -> tuple[jax.Array, _State]:
    """scores [64, block_kv] -> their weights, and the state rescaled to the new maximum."""
    scale *= mosaic.LOG2_E
    top = jnp.maximum(state.top, scores.max(axis=1) * scale)
    weights = jnp.exp2(scores * scale - along_rows(top, scores.shape))
    shrink = jnp.exp2(state.top - top)
    mixed = state.mixed * along_rows(shrink, state.mixed.shape)
    return weights, _State(top, state.total * shrink + weights.sum(axis=1), mixed)


def _attend(
    q_smem: Ref, queries: Queries, shared: _Shared, scale: float, base: jax.Array, block: jax.Array, state: _State
) -> _State:
    """Takes one block of keys and values, step `base + block` of their rings, into the online softmax."""
    size = shared.k.smem.shape[1]

    def score(acc: Ref) -> jax.Array:
        # q stays in shared memory. Given it in registers, ptxas can reuse them for the weights while q is still live.
        plgpu.wgmma(acc, q_smem, shared.k.wait(base + block).transpose((1, 0)))
        return acc[...]

    scores = pl.run_scoped(score, plgpu.ACC((WGMMA_ROWS, size), jnp.float32))
    shared.k.release(base + block)
    weights, state = _softmax_step(_mask(scores, queries, block * size), state, scale)
    weights, v_smem = weights.astype(q_smem.dtype), shared.v.wait(base + block)
    mixed = pl.run_state(lambda acc: plgpu.wgmma(acc, weights, v_smem))(plgpu.ACC.init(state.mixed))
    shared.v.release(base + block)
    return state._replace(mixed=mixed)


def _consume(out: _Heads, shared: _Shared, scale: float, turn: jax.Array, tile: Queries, steps: jax.Array) -> jax.Array:
    me, size = lax.axis_index("warpgroup"), shared.k.smem.shape[1]
    queries = tile.part(me, WGMMA_ROWS)
    tile_first, tile_end = tile.key_blocks(size)
    first, end = (jnp.clip(block, tile_first, tile_end) for block in queries.key_blocks(size))
    base = steps - tile_first

    def pass_over(block: jax.Array) -> None:
        """A block that only other consumers can see must still be waited for and released."""
        for ring in (shared.k, shared.v):
            ring.wait(base + block)
            ring.release(base + block)

    q_smem = shared.q.wait(turn).at[pl.ds(me * WGMMA_ROWS, WGMMA_ROWS)]
    pl.loop(tile_first, first)(pass_over)
    attend = functools.partial(_attend, q_smem, queries, shared, scale, base)
    state = lax.fori_loop(first, end, attend, _State.empty(out.dim))
    shared.q.release(turn)
    pl.loop(end, tile_end)(pass_over)
    _store(state, queries, shared.out_smem.at[me], out.tile(queries, queries.start, WGMMA_ROWS))
    return base + tile_end


def _store(state: _State, queries: Queries, out_smem: Ref, destination: Ref) -> None:
    _, total, mixed = state
    normalised = mixed * along_rows(jnp.where(total == 0, 0.0, 1 / total), mixed.shape)
    live = plgpu.broadcasted_iota(jnp.int32, mixed.shape, 0, layout=TILE) < queries.q_length - queries.start
    plgpu.wait_smem_to_gmem(0, wait_read_only=True)
    out_smem[...] = jnp.where(live, normalised, 0.0).astype(out_smem.dtype)
    plgpu.commit_smem()
    plgpu.copy_smem_to_gmem(out_smem, destination)


def _flash(
    arrays: tuple[jax.Array, jax.Array, jax.Array],
    first_heads: tuple[int, int, int],
    heads: tuple[int, int],
    lengths: tuple[jax.Array, jax.Array],
    window: Window,
    scale: float,
    interpret: bool,
    tuning: Tuning | None,
) -> jax.Array:
    """Runs the kernel on the `heads` (of q, of k and v) that begin at `first_heads` of three arrays [B, T, _, dim]."""
    batch, length, _, true_dim = arrays[0].shape
    # A swizzled TMA moves tiles of 8 rows by 64 columns.
    arrays_3d = [mosaic.pad_to_multiples(a, 1, 8, 1, _DIM_MULTIPLE) for a in arrays]
    _, padded_length, _, dim = arrays_3d[0].shape
    dtype, group = arrays[0].dtype, heads[0] // heads[1]
    config = tuning or tuning_for(dim)
    tile = config.consumers * WGMMA_ROWS
    schedule = Schedule(batch, heads[0], pl.cdiv(length, tile), tile, window)

    def body(refs: list[Ref], length_refs: tuple[Ref, Ref], out_ref: Ref, shared: _Shared) -> None:
        def producer() -> None:
            q, k, v = map(_Heads, refs, first_heads, (1, group, group), (dim,) * 3)
            turns, steps = schedule.run(*length_refs, functools.partial(_produce, q, k, v, shared, config.block_kv))
            shared.q.drain(turns)
            shared.k.drain(steps)
            shared.v.drain(steps)

        def consumer() -> None:
            schedule.run(*length_refs, functools.partial(_consume, _Heads(out_ref, 0, 1, dim), shared, scale))
            plgpu.wait_smem_to_gmem(0)

        mosaic.specialise(config.consumers, producer, consumer)

    kv_ring = Ring.scratch(mosaic.swizzled((config.stages, config.block_kv, dim), dtype), readers=config.consumers)
    shared = _Shared(
        q=Ring.scratch(mosaic.swizzled((2 if dim <= 128 else 1, tile, dim), dtype), readers=config.consumers),
        k=kv_ring,
        v=kv_ring,
        out_smem=mosaic.swizzled((config.consumers, WGMMA_ROWS, dim), dtype),
        ragged_loaded=plgpu.Barrier(),
    )
    out = mosaic.launch(
        body,
        name="flash_attention",
        interpret=interpret,
        params={"approx_math": True},
        out_type=jax.ShapeDtypeStruct((batch, padded_length, heads[0] * dim), dtype),
        scratch_types=[shared],
        grid=(schedule.blocks,),
        grid_names=("block",),
        num_threads=config.consumers + 1,
        thread_name="warpgroup",
    )([a.reshape(*a.shape[:2], -1) for a in arrays_3d], lengths)
    return out.reshape(batch, padded_length, heads[0], dim)[:, :length, :, :true_dim]


def attention(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    q_lengths: jax.Array,
    kv_lengths: jax.Array,
    segment_ids: None,
    *,
    window: Window,
    scale: float,
    interpret: bool,
    tuning: Tuning | None = None,
) -> jax.Array:
    """q [B, Tq, H, D] and k, v [B, Tk, Hkv, D] -> [B, Tq, H, D]."""
    heads = q.shape[2], k.shape[2]
    return _flash((q, k, v), (0, 0, 0), heads, (q_lengths, kv_lengths), window, scale, interpret, tuning)


def packed_attention(qkv: jax.Array, lengths: jax.Array, *, window: Window, scale: float, interpret: bool) -> jax.Array:
    """qkv [B, T, 3H, D] -> [B, T, H, D]."""
    heads = qkv.shape[2] // 3
    return _flash((qkv,) * 3, (0, heads, 2 * heads), (heads, heads), (lengths,) * 2, window, scale, interpret, None)


def forward(
    operands: Operands, mask: Mask, factors: Factors | None, *, window: Window, scale: float, with_lse: bool,
    out_dtype: DTypeLike, interpret: bool,
) -> Result:  # fmt: skip
    if with_lse or factors is not None or mask.segment_ids is not None:
        raise ValueError("the Pallas kernel takes no segment_ids, scales or return_lse: use backend 'reference'")
    q, k, v = operands.sources
    heads = operands.heads, operands.kv_heads
    out = _flash((q, k, v), operands.first_heads, heads, mask[:2], window, scale, interpret, None)
    return Result(out.astype(out_dtype), None)
