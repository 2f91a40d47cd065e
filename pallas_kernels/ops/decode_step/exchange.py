"""How workers hand values to each other within a launch: through mailboxes, or past a barrier.

A reader polls a mailbox's values themselves until they change, with no flag and no fence. A barrier is slower, but
after it a worker sees all that the others wrote before it, and knows that they have finished reading.

The interpreter runs blocks one after another, so there each phase is a launch, and these are plain loads and stores.
"""

import dataclasses
from collections.abc import Sequence
from itertools import chain, islice
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith

from pallas_kernels.common import mosaic
from pallas_kernels.common.mosaic import Ref
from pallas_kernels.common.ptx import (
    SCALAR,
    Integer,
    array_of,
    from_words,
    i32,
    inline_ptx,
    run_ptx,
    thread_index,
    to_words,
)

_POLLS_PER_ABORT_CHECK = 256


def warp_index() -> jax.Array:
    """Within its warpgroup. Pallas takes a scalar to be the same in all four, so no barrier may depend on this."""

    @plgpu.inline_mgpu(return_type=plgpu.ShapeDtypeStruct((), jnp.dtype(jnp.int32), SCALAR))
    def index(_: Any) -> Any:
        return mgpu.FragmentedArray.splat((Integer(mgpu.warp_idx(sync=True)) % 4).value, (), is_signed=True)

    return index()


@dataclasses.dataclass(frozen=True)
class Exchange:
    abort_flag: Ref  # set by the first reader to give up. Then all the others give up too.
    spin_limit: int  # polls before a reader gives up
    interpret: bool

    def arrive(self, counter: Ref) -> None:
        """At a barrier, once all this worker's threads have."""
        if self.interpret:
            return

        @plgpu.inline_mgpu(arg_types=(plgpu.RefType(),))
        def add_one(_: Any, counter: ir.Value) -> None:
            mgpu.warpgroup_barrier()
            run_ptx("@$0 red.release.gpu.global.add.u32 [$1], 1;", thread_index() < 1, mgpu.utils.memref_ptr(counter))

        add_one(counter)

    def wait(self, counter: Ref, arrivals: Any, *, is_producer: bool = False) -> None:
        """Until there have been this many. A consumer's first warp polls for the others, but each of a producer's does.

        A producer's bulk copies then see what was written before the barrier, too.
        """
        if self.interpret:
            return

        @plgpu.inline_mgpu(arg_types=(plgpu.RefType(), plgpu.RefType(), SCALAR))
        def poll(_: Any, counter: ir.Value, abort_flag: ir.Value, arrivals: Any) -> None:
            polls, pointers = (
                thread_index() < (128 if is_producer else 32),
                map(mgpu.utils.memref_ptr, (counter, abort_flag)),
            )
            run_ptx(_barrier_ptx(self.spin_limit), polls, Integer.of(arrivals), *pointers)
            if is_producer:
                run_ptx("fence.proxy.async.global;")
            else:
                mgpu.warpgroup_barrier()

        with jax.named_scope("wait"):
            poll(counter, self.abort_flag, jnp.int32(arrivals))

    def publish(self, ref: Ref, value: jax.Array, layout: Any) -> None:
        """Writes `value`, which must come out of arithmetic, to a mailbox."""
        value = value.astype(ref.dtype)
        if self.interpret:
            ref[...] = value
            return

        @plgpu.inline_mgpu(arg_types=(plgpu.RefType(), layout))
        def store(_: Any, memref: ir.Value, array: Any) -> None:
            # Warps that only repeat another's values keep quiet. A late copy could land in an emptied mailbox.
            writes = thread_index() < mosaic.WARPGROUP // getattr(array.layout.warp_dims[0], "times", 1)
            for address, register in zip(_addresses(memref, array.layout), array.registers.flat, strict=True):
                words = to_words(register)
                code = f"@$0 st.relaxed.gpu.global{_access(len(words))} [$1], {_operands(2, len(words))};"
                run_ptx(code, writes, address, *words)

        store(ref, value)

    def watch(self, pair: Ref) -> None:
        """One warp waits for two values of a mailbox, and the others for it. Polling all of a large one slows it."""
        if self.interpret:
            return

        @pl.when(warp_index() == 0)
        def _() -> None:
            self.receive([pair], mosaic.row_layout(1, 1, 1, 2).reduce(0))

        plgpu.inline_mgpu()(lambda _: mgpu.warpgroup_barrier())()

    def receive(self, refs: Sequence[Ref], layout: Any, *, is_shared: bool = False) -> list[jax.Array]:
        """Waits until mailboxes are full, and returns their values.

        If they are likely to be full already, and read by the block's other worker too, say `is_shared`.
        """
        if self.interpret:
            return [ref[...] for ref in refs]
        types = [plgpu.ShapeDtypeStruct(ref.shape, ref.dtype, layout) for ref in refs]

        @plgpu.inline_mgpu(arg_types=(plgpu.RefType(), [plgpu.RefType()] * len(refs)), return_type=types)
        def poll(_: Any, abort_flag: ir.Value, memrefs: list[ir.Value]) -> list[Any]:
            places = [_addresses(memref, layout.to_mgpu()) for memref in memrefs]
            kinds = [layout.to_mgpu().registers_element_type(mgpu.utils.dtype_to_ir_type(t.dtype)) for t in types]
            widths = [mgpu.utils.bitwidth(kind) // 32 for kind, each in zip(kinds, places, strict=True) for _ in each]
            pointers = [*chain.from_iterable(places), mgpu.utils.memref_ptr(abort_flag)]
            code = _poll_ptx(widths, self.spin_limit, is_shared)
            constraints = ["=&r"] * (sum(widths) + 1) + ["l"] * len(pointers)
            words = iter(inline_ptx(code, i32(), pointers, ",".join(constraints), has_side_effects=True))

            def array(result: Any, kind: ir.Type, addresses: list[ir.Value]) -> Any:
                registers = [from_words(list(islice(words, mgpu.utils.bitwidth(kind) // 32)), kind) for _ in addresses]
                return array_of(registers, result.shape, layout)

            return list(map(array, types, kinds, places))

        with jax.named_scope("wait"):  # a span in Mosaic's in-kernel profiler
            return poll(self.abort_flag, list(refs))


def _poll_ptx(widths: list[int], spin_limit: int, is_shared: bool) -> str:
    """A thread's bounded spin on loads of `widths` words. Operands: the words, a counter, their pointers, the flag's.

    A 32-bit word is always written whole, so one comparison a word is enough, for pairs of halves too. Only
    the loads that found an empty word are repeated. The first try may come from L1: a word there is empty or final.
    """
    count = sum(widths)
    polls, abort_flag = f"${count}", f"${count + 1 + len(widths)}"

    def load(i: int, kind: str = "relaxed.gpu.global") -> str:
        return f"ld.{kind}{_access(widths[i])} {_operands(sum(widths[:i]), widths[i])}, [${count + 1 + i}];"

    def reload(i: int) -> str:
        first, *others = range(sum(widths[:i]), sum(widths[: i + 1]))
        largest = "".join(f"max.u32 word, word, ${n};" for n in others)
        return f"mov.u32 word, ${first}; {largest} setp.eq.u32 retry, word, 0xffffffff; @retry {load(i)}"

    load_all = "".join(load(i, "global.ca") if is_shared else load(i) for i in range(len(widths)))
    load_again = "".join(map(reload, range(len(widths)))) if len(widths) > 1 else load(0)
    largest = "".join(f"max.u32 word, word, ${i};" for i in range(1, count))
    return f"""{{
        .reg .pred waiting, retry;
        .reg .b32 word;
        mov.u32 {polls}, 0;
        {load_all}
        bra.uni check;
    again:
        {load_again}
    check:
        mov.u32 word, $0; {largest}
        setp.eq.u32 waiting, word, 0xffffffff;
        vote.sync.any.pred waiting, waiting, 0xffffffff;
        @!waiting bra.uni done;
        {_again_or_abort(polls, abort_flag, spin_limit)}
    done:
    }}"""


def _barrier_ptx(spin_limit: int) -> str:
    """Operands: whether this warp polls, the count to wait for, the counter's pointer, the flag's."""
    return f"""{{
        .reg .pred retry;
        .reg .b32 word, polls;
        @!$0 bra.uni done;
        mov.u32 polls, 0;
    again:
        ld.acquire.gpu.global.u32 word, [$2];
        setp.lt.u32 retry, word, $1;
        vote.sync.any.pred retry, retry, 0xffffffff;
        @!retry bra.uni done;
        {_again_or_abort("polls", "$3", spin_limit)}
    done:
    }}"""


def _again_or_abort(polls: str, abort_flag: str, spin_limit: int) -> str:
    """The end of a turn of a spin. It goes back to `again`, unless it or another reader has waited too long."""
    return f"""
        add.u32 {polls}, {polls}, 1;
        and.b32 word, {polls}, {_POLLS_PER_ABORT_CHECK - 1};
        setp.ne.u32 retry, word, 0;
        @retry bra.uni again;
        ld.relaxed.gpu.global.b32 word, [{abort_flag}];
        setp.eq.u32 retry, word, 0;
        setp.lt.and.u32 retry, {polls}, {spin_limit}, retry;
        vote.sync.all.pred retry, retry, 0xffffffff;
        @retry bra.uni again;
        st.relaxed.gpu.global.b32 [{abort_flag}], 1;
    """


def _access(words: int) -> str:
    return {1: ".b32", 2: ".v2.b32", 4: ".v4.b32"}[words]


def _operands(first: int, count: int) -> str:
    return "{" + ", ".join(f"${first + i}" for i in range(count)) + "}"


def _addresses(memref: ir.Value, layout: Any) -> list[ir.Value]:
    """Where each of this thread's registers lies in a mailbox."""
    kind = ir.MemRefType(memref.type)
    shape, strides = tuple(kind.shape), kind.get_strides_and_offset()[0]

    def step(pointer: ir.Value, elements: ir.Value | int) -> ir.Value:
        return mgpu.utils.getelementptr(pointer, [elements], kind.element_type)

    # A thread's registers lie at constant distances from its first, which ptxas folds into the accesses.
    first = mgpu.utils.memref_ptr(memref)
    for index, stride in zip(next(iter(layout.thread_idxs(shape))), strides, strict=True):
        first = step(first, arith.muli(arith.index_cast(i32(), index), mgpu.c(stride, i32())))
    register_strides = layout.tiling.tile_strides(tuple(mgpu.utils.get_contiguous_strides(shape)))
    places = (np.unravel_index(np.dot(at, register_strides), shape) for at in np.ndindex(layout.registers_shape(shape)))
    return [step(first, int(np.dot(place, strides))) for place in places]
