"""A worker's ring of slots in shared memory, which a producer fills by bulk copies.

`common.ring` will not do. Each layer's matrices are arrays of their own, and a Pallas copy is tied to one array. These
copies take an address, which the layer's number picks. Pallas keeps its barriers from inline code, so these are in PTX.

The interpreter runs no PTX. There the producer runs first, and only notes in a `Log` where each slot would come from.
The consumer then reads from that place.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, gpu

from pallas_kernels.common.mosaic import Ref, div, rem
from pallas_kernels.common.ptx import READ_ONLY, SCALAR, Integer, run_ptx, thread_index

_FILLED, _EMPTIED = 0, 1
_MOST_LOGGED = 4096
# Only a fault in the kernel could keep a barrier from completing, and even that must not hang the card.
_WAIT = """{
    .reg .pred done;
    .reg .b32 tries;
    mov.u32 tries, 0;
again:
    mbarrier.try_wait.parity.shared::cta.b64 done, [$0], $1;
    @done bra.uni end;
    add.u32 tries, tries, 1;
    setp.lt.u32 done, tries, 1 << 30;
    @done bra.uni again;
    trap;
end:
}"""
# One thread arrives for its warp.
_RELEASE = """{
    .reg .pred first;
    bar.warp.sync 0xffffffff;
    elect.sync _|first, 0xffffffff;
    and.pred first, first, $1;
    @first mbarrier.arrive.shared::cta.b64 _, [$0];
}"""
_EXPECT = """{
    .reg .pred first;
    elect.sync _|first, 0xffffffff;
    @first mbarrier.arrive.expect_tx.shared::cta.b64 _, [$0], $1;
}"""
_COPY = """{{
    .reg .b64 policy;
    createpolicy.fractional.{priority}.b64 policy, {share};
    @$0 cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [$1], [$2], $3, [$4], policy;
    bar.warp.sync 0xffffffff;
}}"""


class Copy(NamedTuple):
    """Up to 32 runs of bytes from one array, at even distances. Every number of bytes is a multiple of 16."""

    arrays: Sequence[Ref]  # all of one type
    which: Any  # of them
    top: Any  # the first run's index along the array's first axis
    offset: Any  # and its bytes from there
    size: Any  # of a run
    to: int  # where the first goes in the slot
    runs: Any = 1
    pitch: int = 0  # from one to the next there
    is_rows: bool = True  # Each is a row further on, or repeats the last row. Otherwise each follows the one before.


class Ring(NamedTuple):
    """Step n uses slot n % stages. The consumer must `wait` for and `release` every step, in order."""

    smem: Ref  # [stages, the slot's size]
    barriers: Ref  # [2, stages, 2] of uint32: a slot's are filled and emptied

    @classmethod
    def scratch(cls, workers: int, stages: int, slot_bytes: int, dtype: DTypeLike) -> "Ring":
        """The types of a block's rings, with an axis for the workers first."""
        slots = plgpu.SMEM((workers, stages, slot_bytes // jnp.dtype(dtype).itemsize), dtype)
        return cls(slots, plgpu.SMEM((workers, 2, stages, 2), jnp.uint32))

    @property
    def stages(self) -> int:
        return self.smem.shape[-2]

    def initialise(self, producer_warps: int) -> None:
        """Every thread of the block calls this on the block's rings, before they are used."""
        stages, count = self.stages, math.prod(self.barriers.shape[:3])

        @plgpu.inline_mgpu(arg_types=(plgpu.RefType(),))
        def initialise(_: Any, barriers: ir.Value) -> None:
            index = Integer(mgpu.thread_idx())
            arrivals = producer_warps + index // stages % 2 * (4 - producer_warps)
            code = "@$0 mbarrier.init.shared::cta.b64 [$1], $2; fence.proxy.async.shared::cta;"
            run_ptx(code, index < count, Integer.address(barriers) + 8 * index, arrivals)
            gpu.barrier()

        initialise(self.barriers)

    def fill(self, step: jax.Array, copies: Sequence[Copy], *, warps: int, in_flight: int, kept: float) -> None:
        """The producer's `warps` share the rows of the copies, once the slot is free.

        All but the share `kept` of the bytes are the first to leave L2, so that the mailboxes and the code stay there.
        """
        stages = self.stages
        pl.when(step >= stages)(lambda: self._await(_EMPTIED, step - stages))
        if in_flight < stages:
            pl.when(step >= in_flight)(lambda: self._await(_FILLED, step - in_flight))
        arrays = [list(copy.arrays) for copy in copies]
        numbers = [[jnp.int32(n) for n in (copy.which, copy.top, copy.offset, copy.size, copy.runs)] for copy in copies]
        types = [[READ_ONLY] * len(each) for each in arrays], [[SCALAR] * 5] * len(copies)
        priority = "L2::evict_first" if kept == 0 else "L2::evict_normal.L2::evict_first"
        code = _COPY.format(priority=priority, share=float(kept or 1))

        @plgpu.inline_mgpu(arg_types=(plgpu.RefType(), plgpu.RefType(), *types))
        def start(_: Any, slot: ir.Value, barrier: ir.Value, arrays: list[Any], numbers: list[Any]) -> None:
            thread, filled = thread_index(), Integer.address(barrier)
            warp, scalars = thread // 32 % warps, [list(map(Integer.of, each)) for each in numbers]
            run, total = thread % 32 * warps + warp, sum(size * runs for *_, size, runs in scalars)
            run_ptx(_EXPECT, filled, total * (1 - warp.at_most(1)))
            for copy, memrefs, (which, top, offset, size, runs) in zip(copies, arrays, scalars, strict=True):
                row, start = (top + run, offset) if copy.is_rows else (top, offset + run * size)
                source = _address(memrefs, which, row, start)
                run_ptx(code, run < runs, Integer.address(slot) + copy.to + run * copy.pitch, source, size, filled)

        start(self._slot(step), self._barrier(_FILLED, step), arrays, numbers)

    def wait(self, step: jax.Array) -> Ref:
        """The consumer waits until the step's slot is full, and gets it."""
        self._await(_FILLED, step)
        return self._slot(step)

    def release(self, first: jax.Array, count: int, end: jax.Array | None = None) -> None:
        """Frees `count` steps' slots, or those of them before step `end`."""

        @plgpu.inline_mgpu(arg_types=([plgpu.RefType()] * count, SCALAR))
        def arrive(_: Any, barriers: list[ir.Value], live: Any) -> None:
            run_ptx("fence.proxy.async.shared::cta;")  # Without it, a copy does overtake reads that are still queued.
            for index, barrier in enumerate(barriers):
                run_ptx(_RELEASE, Integer.address(barrier), Integer.of(index) < live)

        barriers = [self._barrier(_EMPTIED, first + at) for at in range(count)]
        arrive(barriers, jnp.int32(count if end is None else end - first))

    def _slot(self, step: jax.Array) -> Ref:
        return self.smem.at[rem(step, self.stages)]

    def _barrier(self, kind: int, step: jax.Array) -> Ref:
        return self.barriers.at[kind, rem(step, self.stages)]

    def _await(self, kind: int, step: jax.Array) -> None:
        @plgpu.inline_mgpu(arg_types=(plgpu.RefType(), SCALAR))
        def wait(_: Any, barrier: ir.Value, turn: Any) -> None:
            run_ptx(_WAIT, Integer.address(barrier), Integer.of(turn) % 2)

        wait(self._barrier(kind, step), div(step, self.stages))


class Log(NamedTuple):
    """The interpreter's stand-in for a ring."""

    smem: Ref  # [steps, 3]

    @property
    def stages(self) -> int:
        return _MOST_LOGGED

    @classmethod
    def scratch(cls, workers: int) -> "Log":
        return cls(plgpu.SMEM((workers, _MOST_LOGGED, 3), jnp.int32))

    def note(self, step: jax.Array, *place: Any) -> None:
        self.smem[step] = jnp.array(place, jnp.int32)

    def read(self, step: jax.Array) -> list[jax.Array]:
        return list(self.smem[step])


def _address(memrefs: list[ir.Value], which: Integer, row: Integer, offset: Integer) -> ir.Value:
    """64 bits: where a row of one of the arrays lies, plus `offset` bytes."""
    i64, array = ir.IntegerType.get_signless(64), ir.MemRefType(memrefs[0].type)
    base, *others = (Integer.address(memref).value for memref in memrefs)
    for index, other in enumerate(others, 1):
        base = arith.select(which < index, base, other)
    row_bytes = mgpu.c(math.prod(array.shape[1:]) * mgpu.bytewidth(array.element_type), i64)
    row_start = arith.muli(arith.extui(i64, row.at_most(array.shape[0] - 1).value), row_bytes)
    return arith.addi(arith.addi(base, row_start), arith.extui(i64, offset.value))
