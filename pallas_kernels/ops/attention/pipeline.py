"""The frame that attention's forward and backward kernels share on Hopper.

Each block is persistent. One producer warpgroup feeds it by TMA: first the operands that stay resident for a tile, then
the blocks that stream past them. Each consumer warpgroup owns 64 of the tile's tokens, and accumulates in registers.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from pallas_kernels.common import mosaic
from pallas_kernels.common.mosaic import TILE, WGMMA_ROWS, Ref
from pallas_kernels.common.ring import Ring
from pallas_kernels.ops.attention.reference import Mask, Operands
from pallas_kernels.ops.attention.schedule import Tile, TileScheduler, Tuning, segment_blocks

_SHARED_BYTES = mosaic.SHARED_BYTES - 1024  # barriers take the rest
_PIECE_BYTES = 256  # of each row of a result, stored at a time


def flattened(array: jax.Array, dim: int) -> jax.Array:
    """[B, T, heads, _] -> [B, T padded, heads x dim]. A swizzled TMA moves 8 rows at a time."""
    padded = mosaic.pad_to_multiples(array, 1, 8, 1, dim)
    return padded.reshape(*padded.shape[:2], -1)


def unflattened(array: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """The inverse of `flattened`, for an array that had `shape`."""
    return array.reshape(*array.shape[:2], shape[2], -1)[:, : shape[1], :, : shape[3]]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Heads:
    """Some heads of an array [B, T, all heads x dim]. Inside a kernel the array is a reference."""

    array: Ref
    dim: int = dataclasses.field(metadata={"static": True})
    first: int = dataclasses.field(default=0, metadata={"static": True})
    group: int = dataclasses.field(default=1, metadata={"static": True})  # query heads that share one of these
    # Padding may hold NaN, which no zero weight cancels, so an operand that is summed over tokens has it zeroed.
    zero_padding: bool = dataclasses.field(default=False, metadata={"static": True})

    @classmethod
    def of(cls, operands: Operands) -> tuple["Heads", ...]:
        """(q, k, v), each indexed by query head. The dim is padded to the narrowest swizzle, of 64 bytes."""
        q, group = operands.arrays[0], operands.heads // operands.kv_heads
        dim = q.shape[-1] + -q.shape[-1] % (64 // q.dtype.itemsize)
        flat = dataclasses.replace(operands, arrays=tuple(flattened(array, dim) for array in operands.arrays))
        return tuple(map(cls, flat.sources, (dim,) * 3, operands.first_heads, (1, group, group)))

    def zero_padded(self) -> "Heads":
        return dataclasses.replace(self, zero_padding=True)

    def at(self, row: jax.Array, head: jax.Array, start: jax.Array, count: int, columns: range | None = None) -> Ref:
        """-> [count, dim], or those `columns` of it."""
        columns = columns or range(self.dim)
        left = (self.first + mosaic.div(head, self.group)) * self.dim + columns.start
        return self.array.at[row, pl.ds(pl.multiple_of(start, 8), count), pl.ds(left, len(columns))]

    def slots(self, slots: int, count: int) -> Ref:
        return mosaic.swizzled((slots, count, self.dim), self.array.dtype)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class TokensLast:
    """An array [B, heads, n, T padded], with no NaN in its padding."""

    array: Ref
    group: int = dataclasses.field(default=1, metadata={"static": True})
    zero_padding = False

    def at(self, row: jax.Array, head: jax.Array, start: jax.Array, count: int) -> Ref:
        """-> [n, count]."""
        return self.array.at[row, mosaic.div(head, self.group), :, pl.ds(start, count)]

    def slots(self, slots: int, count: int) -> Ref:
        shape = slots, self.array.shape[2], count
        return (mosaic.swizzled if shape[1] % 8 == 0 else plgpu.SMEM)(shape, self.array.dtype)


class _Shared(NamedTuple):
    resident: list[Ring]  # slots of [consumers * 64, dim]
    streamed: list[Ring]  # slots of one block
    out_smem: Ref  # [consumers, 64, piece]
    vector_smem: Ref  # [consumers, 64]
    ragged_loaded: Ref  # a barrier


class WorkTile:
    """One consumer's 64 tokens of a block's `index`-th tile. Making it waits for the tile's resident operands."""

    def __init__(self, shared: _Shared, index: jax.Array, whole: Tile, steps: jax.Array, interpret: bool) -> None:
        self._shared, self._index, self._whole, self._steps, self.interpret = shared, index, whole, steps, interpret
        me, self.streamed = mosaic.axis_index("warpgroup"), shared.streamed
        self.resident = [ring.wait(index).at[pl.ds(me * WGMMA_ROWS, WGMMA_ROWS)] for ring in shared.resident]
        self.tile = dataclasses.replace(whole, start=whole.start + me * WGMMA_ROWS, count=WGMMA_ROWS)

    def release_resident(self) -> None:
        for ring in self._shared.resident:
            ring.release(self._index)

    def over_blocks(self, main_loop: Callable[[jax.Array, jax.Array, jax.Array], Any], repeat: Any = 0) -> Any:
        """Returns `main_loop(first, end, base)`, which takes the blocks [first, end), each at step `base + block`."""
        tile_first, tile_end = self._whole.blocks()
        first, end = (jnp.clip(block, tile_first, tile_end) for block in self.tile.blocks())
        base = self._steps + repeat * (tile_end - tile_first) - tile_first

        def skip(block: jax.Array) -> None:
            """A block that only other consumers can see must still be waited for and released."""
            for ring in self.streamed:
                ring.wait(base + block)
                ring.release(base + block)

        pl.loop(tile_first, first)(skip)
        result = main_loop(first, end, base)
        pl.loop(end, tile_end)(skip)
        return result

    def store(self, value: jax.Array, destination: Heads) -> None:
        """Writes float32 [64, dim] to the tile's place. Padded tokens get zeros."""
        tile, smem = self.tile, self._shared.out_smem.at[mosaic.axis_index("warpgroup")]
        all_live = tile.start + tile.count <= tile.q_length
        value = lax.cond(all_live, lambda v: v, lambda v: jnp.where(tile.is_live(v.shape), v, 0.0), value)
        for left in range(0, destination.dim, smem.shape[1]):
            columns = range(left, left + smem.shape[1])
            plgpu.wait_smem_to_gmem(0, wait_read_only=True)
            smem[...] = value[:, columns.start : columns.stop].astype(smem.dtype)
            plgpu.commit_smem()
            plgpu.copy_smem_to_gmem(smem, destination.at(tile.row, tile.head, tile.start, tile.count, columns))

    def store_vector(self, value: jax.Array, destination: Ref) -> None:
        """Writes float32 [64] to [B, heads, T padded]. It must follow a `store`, whose wait also frees this buffer."""
        tile, smem = self.tile, self._shared.vector_smem.at[mosaic.axis_index("warpgroup")]
        mosaic.store(smem, value)
        plgpu.commit_smem()
        plgpu.copy_smem_to_gmem(smem, destination.at[tile.row, tile.head, pl.ds(tile.start, tile.count)])


@dataclasses.dataclass(frozen=True)
class Pipeline:
    resident: Sequence[Heads]
    streamed: Sequence[Any]  # pytrees such as `Heads`, with its `at`, `slots` and `zero_padding`
    mask: Mask  # with the resident side as its queries
    heads: int  # of the resident side
    tuning: Tuning
    interpret: bool
    repeats: int = 1  # heads that stream past each tile

    def run(self, consume: Callable[..., None], *extras: Any, out_type: Any, out_dtype: DTypeLike, name: str) -> Any:
        """Launches a kernel whose consumers call `consume(work, *extras, *outputs)`, on references, for each tile."""
        tuning, mask, segments, (batch, length, _) = self.tuning, self.mask, None, self.resident[0].array.shape
        scheduler = TileScheduler(batch, self.heads, length, tuning)
        if (ids := mask.segment_ids) is not None:
            padded = mosaic.pad_to_multiples(ids, 1, math.lcm(tuning.tile, tuning.block_kv))
            mask = dataclasses.replace(mask, segment_ids=padded)
            segments = segment_blocks(ids, tuning.tile, tuning.block_kv)

        def body(resident: list[Heads], streamed: list[Any], mask: Mask, segments_ref: Ref, *refs: Any) -> None:
            *refs_of_consumers, shared = refs

            def producer() -> None:
                produce = functools.partial(self._produce, resident, streamed, shared)
                tiles, steps = scheduler.run(mask, segments_ref, produce)
                for rings, count in ((shared.resident, tiles), (shared.streamed, steps)):
                    for ring in rings:
                        ring.drain(count)

            def visit(index: jax.Array, tile: Tile, steps: jax.Array) -> jax.Array:
                consume(WorkTile(shared, index, tile, steps, self.interpret), *refs_of_consumers)
                first, end = tile.blocks()
                return steps + (end - first) * self.repeats

            def consumer() -> None:
                scheduler.run(mask, segments_ref, visit)
                plgpu.wait_smem_to_gmem(0)

            mosaic.specialise(tuning.consumers, producer, consumer)

        return mosaic.launch(
            body,
            name=name,
            interpret=self.interpret,
            params={"approx_math": True, "reduction_scratch_bytes": 0},
            out_type=out_type,
            scratch_types=[self._scratch(out_dtype)],
            grid=(scheduler.blocks,),
            grid_names=("block",),
            num_threads=tuning.consumers + 1,
            thread_name="warpgroup",
        )(list(self.resident), list(self.streamed), mask, segments, *extras)

    def _scratch(self, out_dtype: DTypeLike) -> _Shared:
        """The resident operands get two slots, and so arrive during the tile before, if there is room."""
        consumers, dim = self.tuning.consumers, self.resident[0].dim
        widest = _PIECE_BYTES // jnp.dtype(out_dtype).itemsize
        out = mosaic.swizzled((consumers, WGMMA_ROWS, dim if dim <= widest else math.gcd(dim, widest)), out_dtype)
        streamed = [source.slots(self.tuning.stages, self.tuning.block_kv) for source in self.streamed]
        vector = plgpu.SMEM((consumers, WGMMA_ROWS), jnp.float32)
        for slots in (2, 1):
            resident = [source.slots(slots, self.tuning.tile) for source in self.resident]
            buffers = *resident, *streamed, out, vector
            if sum(math.prod(smem.shape) * jnp.dtype(smem.dtype).itemsize for smem in buffers) <= _SHARED_BYTES:
                break
        rings = ([Ring.scratch(smem, readers=consumers) for smem in side] for side in (resident, streamed))
        return _Shared(next(rings), next(rings), out, vector, plgpu.Barrier())

    def _produce(
        self, resident: list[Heads], streamed: Any, shared: _Shared, index: jax.Array, tile: Tile, steps: jax.Array
    ) -> jax.Array:
        for ring, source in zip(shared.resident, resident, strict=True):
            ring.load(index, source.at(tile.row, tile.head, tile.start, tile.count))
        first, end = tile.blocks()

        def stream(repeat: Any, steps: jax.Array) -> jax.Array:
            @pl.loop(first, end)
            def _(block: jax.Array) -> None:
                head, start = tile.head * self.repeats + repeat, block * tile.block_kv
                for ring, source in zip(shared.streamed, streamed, strict=True):
                    _load_block(ring, steps + block - first, source, tile, head, start, shared.ragged_loaded)

            return steps + end - first

        return repeat_times(self.repeats, stream, steps)


def repeat_times(count: int, body: Callable[[Any, Any], Any], carry: Any) -> Any:
    return body(0, carry) if count == 1 else lax.fori_loop(0, count, body, carry)


def _load_block(ring: Ring, step: Any, source: Any, tile: Tile, head: jax.Array, start: jax.Array, loaded: Ref) -> None:
    block = source.at(tile.row, head, start, tile.block_kv)
    if not source.zero_padding:
        return ring.load(step, block)

    def load_and_zero_the_padding() -> None:
        smem = ring.claim(step)
        plgpu.copy_gmem_to_smem(block, smem, loaded)
        plgpu.barrier_wait(loaded)
        piece = WGMMA_ROWS, math.gcd(source.dim, 64)  # what the producer's few registers can hold
        for top in range(0, smem.shape[0], piece[0]):
            keep = plgpu.broadcasted_iota(jnp.int32, piece, 0, layout=TILE) < tile.kv_length - start - top
            for left in range(0, smem.shape[1], piece[1]):
                part = smem.at[pl.ds(top, piece[0]), pl.ds(left, piece[1])]
                part[...] = jnp.where(keep, part[...], 0)
        plgpu.commit_smem()
        ring.publish(step)

    # TMA fills with zeros past the end of the array, so only padding inside it needs more.
    ragged = tile.kv_length < jnp.minimum(start + tile.block_kv, source.array.shape[1])
    lax.cond(ragged, load_and_zero_the_padding, lambda: ring.load(step, block))
