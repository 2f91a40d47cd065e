"""The frame that attention's forward and backward kernels share.

Each block is persistent. One producer warpgroup feeds it by TMA: the operands that a tile holds, then the blocks that
stream past it. Each consumer warpgroup owns 64 of the tile's tokens, and keeps their sums in registers.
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

from pallas_kernels import mosaic
from pallas_kernels.attention import segments
from pallas_kernels.attention.arrays import Heads, TokensLast
from pallas_kernels.attention.call import Mask, Window
from pallas_kernels.attention.schedule import Schedule, Sight, Tile
from pallas_kernels.attention.tuning import Tuning
from pallas_kernels.mosaic import TILE, WGMMA_ROWS, Ref
from pallas_kernels.ring import Ring

_SHARED_BYTES = 226 * 1024  # of 227 KiB; barriers take the rest
_PIECE_BYTES = 256  # of each row of a result, stored at a time


class _Shared(NamedTuple):
    held: list[Ring]  # slots of [consumers * 64, dim]
    streamed: list[Ring]  # slots of one block
    out: Ref  # [consumers, 64, piece]
    vector: Ref  # [consumers, 64]
    ragged_loaded: Ref  # a barrier


@dataclasses.dataclass(frozen=True)
class Work:
    """One consumer's share of a tile."""

    tile: Tile  # its 64 tokens
    held: list[Ref]  # [64, dim] each
    streamed: list[Ring]
    release_held: Callable[[], None]
    interpret: bool
    _whole: Tile
    _steps: jax.Array
    _shared: _Shared

    def sweep(self, run: Callable[[jax.Array, jax.Array, jax.Array], Any], repeat: Any = 0) -> Any:
        """Returns `run(first, end, base)`, which takes the blocks [first, end), each at step `base + block`."""
        tile_first, tile_end = self._whole.blocks()
        first, end = (jnp.clip(block, tile_first, tile_end) for block in self.tile.blocks())
        base = self._steps + repeat * (tile_end - tile_first) - tile_first

        def pass_over(block: jax.Array) -> None:
            """A block that only other consumers can see must still be waited for and released."""
            for ring in self.streamed:
                ring.wait(base + block)
                ring.release(base + block)

        pl.loop(tile_first, first)(pass_over)
        result = run(first, end, base)
        pl.loop(end, tile_end)(pass_over)
        return result

    def store(self, value: jax.Array, destination: Heads) -> None:
        """Writes float32 [64, dim] to the tile's place. Padded tokens get zeros."""
        tile, smem = self.tile, self._shared.out.at[lax.axis_index("warpgroup")]
        whole = tile.start + tile.count <= tile.length
        value = lax.cond(whole, lambda v: v, lambda v: jnp.where(tile.is_live(v.shape), v, 0.0), value)
        for left in range(0, destination.dim, smem.shape[1]):
            columns = range(left, left + smem.shape[1])
            plgpu.wait_smem_to_gmem(0, wait_read_only=True)
            smem[...] = value[:, columns.start : columns.stop].astype(smem.dtype)
            plgpu.commit_smem()
            plgpu.copy_smem_to_gmem(smem, destination.at(tile.row, tile.head, tile.start, tile.count, columns))

    def store_vector(self, value: jax.Array, destination: Ref) -> None:
        """Writes float32 [64] to [B, heads, T padded]. It must follow a `store`, whose wait also frees this buffer."""
        tile, smem = self.tile, self._shared.vector.at[lax.axis_index("warpgroup")]
        mosaic.store(smem, value)
        plgpu.commit_smem()
        plgpu.copy_smem_to_gmem(smem, destination.at[tile.row, tile.head, pl.ds(tile.start, tile.count)])


@dataclasses.dataclass(frozen=True)
class Pipeline:
    held: Sequence[Heads]
    streamed: Sequence[Heads | TokensLast]
    mask: Mask  # with the tiles' lengths first
    window: Window
    heads: int  # of the tiles
    tuning: Tuning
    interpret: bool
    repeats: int = 1  # heads that stream past each tile

    def run(self, consume: Callable[..., None], *extras: Any, out_type: Any, out_dtype: DTypeLike, name: str) -> Any:
        """Launches a kernel whose consumers call `consume(work, *extras, *outputs)`, on references, for each tile."""
        consumers, (batch, length, _) = self.tuning.consumers, self.held[0].array.shape
        tile = consumers * WGMMA_ROWS
        schedule = Schedule(batch, self.heads, pl.cdiv(length, tile), tile, self.tuning.block_kv, self.window)

        def body(held: list[Heads], streamed: list[Any], sight: Sight, *refs: Any) -> None:
            *refs_of_consumers, shared = refs

            def producer() -> None:
                turns, steps = schedule.run(sight, functools.partial(self._produce, held, streamed, shared))
                for rings, count in ((shared.held, turns), (shared.streamed, steps)):
                    for ring in rings:
                        ring.drain(count)

            def consumer() -> None:
                visit = functools.partial(self._consume, lambda work: consume(work, *refs_of_consumers), shared)
                schedule.run(sight, visit)
                plgpu.wait_smem_to_gmem(0)

            mosaic.specialise(consumers, producer, consumer)

        return mosaic.launch(
            body,
            name=name,
            interpret=self.interpret,
            params={"approx_math": True, "reduction_scratch_bytes": 0},
            out_type=out_type,
            scratch_types=[self._scratch(out_dtype)],
            grid=(schedule.blocks,),
            grid_names=("block",),
            num_threads=consumers + 1,
            thread_name="warpgroup",
        )(list(self.held), list(self.streamed), self._sight(tile), *extras)

    def _sight(self, tile: int) -> Sight:
        lengths, other_lengths, ids = self.mask
        if ids is None:
            return Sight(lengths, other_lengths, None, None)
        size = self.tuning.block_kv
        padded = mosaic.pad_to_multiples(ids, 1, math.lcm(tile, size))
        return Sight(lengths, other_lengths, padded, segments.reach(ids, tile, size))

    def _scratch(self, out_dtype: DTypeLike) -> _Shared:
        """A tile's operands get two slots, and so arrive during the tile before, if there is room."""
        consumers, dim = self.tuning.consumers, self.held[0].dim
        widest = _PIECE_BYTES // jnp.dtype(out_dtype).itemsize
        out = mosaic.swizzled((consumers, WGMMA_ROWS, dim if dim <= widest else math.gcd(dim, widest)), out_dtype)
        streamed = [source.slots(self.tuning.stages, self.tuning.block_kv) for source in self.streamed]
        vector = plgpu.SMEM((consumers, WGMMA_ROWS), jnp.float32)
        for slots in (2, 1):
            held = [source.slots(slots, consumers * WGMMA_ROWS) for source in self.held]
            buffers = *held, *streamed, out, vector
            if sum(math.prod(smem.shape) * jnp.dtype(smem.dtype).itemsize for smem in buffers) <= _SHARED_BYTES:
                break
        return _Shared(
            held=[Ring.scratch(smem, readers=consumers) for smem in held],
            streamed=[Ring.scratch(smem, readers=consumers) for smem in streamed],
            out=out,
            vector=vector,
            ragged_loaded=plgpu.Barrier(),
        )

    def _produce(
        self, held: list[Heads], streamed: list[Any], shared: _Shared, turn: jax.Array, tile: Tile, steps: jax.Array
    ) -> jax.Array:
        for ring, source in zip(shared.held, held, strict=True):
            ring.load(turn, source.at(tile.row, tile.head, tile.start, tile.count))
        first, end = tile.blocks()

        def stream(repeat: Any, steps: jax.Array) -> jax.Array:
            @pl.loop(first, end)
            def _(block: jax.Array) -> None:
                head, start = tile.head * self.repeats + repeat, block * tile.block_size
                for ring, source in zip(shared.streamed, streamed, strict=True):
                    _load_block(ring, steps + block - first, source, tile, head, start, shared.ragged_loaded)

            return steps + end - first

        return repeat_times(self.repeats, stream, steps)

    def _consume(
        self, consume: Callable[[Work], None], shared: _Shared, turn: jax.Array, tile: Tile, steps: jax.Array
    ) -> jax.Array:
        def release_held() -> None:
            for ring in shared.held:
                ring.release(turn)

        me = lax.axis_index("warpgroup")
        held = [ring.wait(turn).at[pl.ds(me * WGMMA_ROWS, WGMMA_ROWS)] for ring in shared.held]
        part = tile.part(me, WGMMA_ROWS)
        consume(Work(part, held, shared.streamed, release_held, self.interpret, tile, steps, shared))
        first, end = tile.blocks()
        return steps + (end - first) * self.repeats


def repeat_times(count: int, body: Callable[[Any, Any], Any], carry: Any) -> Any:
    return body(0, carry) if count == 1 else lax.fori_loop(0, count, body, carry)


def _load_block(
    ring: Ring, step: jax.Array, source: Any, tile: Tile, head: jax.Array, start: jax.Array, loaded: Ref
) -> None:
    block = source.at(tile.row, head, start, tile.block_size)
    if not source.summed:
        return ring.load(step, block)

    def load_and_zero_the_padding() -> None:
        smem = ring.claim(step)
        plgpu.copy_gmem_to_smem(block, smem, loaded)
        plgpu.barrier_wait(loaded)
        piece = WGMMA_ROWS, math.gcd(source.dim, 64)  # what the producer's few registers can hold
        for top in range(0, smem.shape[0], piece[0]):
            keep = plgpu.broadcasted_iota(jnp.int32, piece, 0, layout=TILE) < tile.other_length - start - top
            for left in range(0, smem.shape[1], piece[1]):
                part = smem.at[pl.ds(top, piece[0]), pl.ds(left, piece[1])]
                part[...] = jnp.where(keep, part[...], 0)
        plgpu.commit_smem()
        ring.publish(step)

    # TMA fills with zeros past the end of the array, so only padding inside it needs more.
    ragged = tile.other_length < jnp.minimum(start + tile.block_size, source.array.shape[1])
    lax.cond(ragged, load_and_zero_the_padding, lambda: ring.load(step, block))
