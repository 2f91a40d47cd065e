"""How one worker hands values to others within a launch, through mailboxes in global memory.

Every mailbox starts with all its bits set. That is a NaN which no instruction produces (theirs have the sign bit
clear), so a reader can poll the values themselves until they change, with no flag and no fence. Each is written once in
a step. The rows and columns that only pad a mailbox start as zeros, so nobody waits for them, and they add nothing.

The interpreter runs blocks one after another, so there each phase is a launch, and these are plain loads and stores.
"""

import dataclasses
import functools
from collections.abc import Sequence
from itertools import chain, islice
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith

from pallas_kernels.common import mosaic
from pallas_kernels.common.mosaic import Ref
from pallas_kernels.common.ptx import SCALAR, Integer, array_of, from_words, i32, inline_ptx, run_ptx, to_words
from pallas_kernels.ops.decode_step.schedule import Schedule

AFTER_ATTENTION, INPUT = 0, 1  # of `residuals`. A layer's input is the sum of a box for each cut of the last `down`.

_POLLS_PER_ABORT_CHECK = 256


class Mailboxes(NamedTuple):
    """Each is [layers or 1, boxes, rows, padded columns], or None where it is not needed."""

    residuals: Ref  # float32, with a layer more
    normed: Ref  # the input of attention and of the MLP, if there are several rows
    qkv: Ref
    attended: Ref  # a box for each split
    lse: Ref  # the same in float32, if there are several splits: each column has its head's log-sum-exp
    hidden: Ref
    last_normed: Ref  # the input of the head, if there are several rows
    outliers: Ref  # float32: a box for each column of that input which an int8 head keeps as floats
    argmax: Ref  # float32: a box for each field of `PartialArgmax`, and a column for each share of the vocabulary
    abort_flag: Ref


class _Box(NamedTuple):
    layers: int
    boxes: int
    columns: int  # that are written
    padded: int
    dtype: DTypeLike


def empty(schedule: Schedule, dtype: DTypeLike, head_dtype: DTypeLike, outliers: int, step: jax.Array) -> Mailboxes:
    """Mailboxes that nothing has been published to, all from one launch.

    `step` is any array that differs between steps. Without it, XLA would make them once and copy them for each.
    """
    layers, tilings, splits, is_batch = schedule.layers, schedule.tilings, schedule.tuning.splits, schedule.batch > 1
    stream, heads, hidden = ((tilings[name].columns, tilings[name].padded_columns) for name in ("up", "out", "down"))
    qkv, shares = ((n, pl.cdiv(n, 256) * 256) for n in (tilings["qkv"].rows, schedule.head_shares))
    boxes = Mailboxes(
        _Box(layers + 1, INPUT + tilings["down"].cuts, *stream, jnp.float32),
        _Box(layers, 2, *stream, dtype) if is_batch else None,
        _Box(layers, 1, *qkv, dtype),
        _Box(layers, splits, *heads, dtype),
        _Box(layers, splits, *heads, jnp.float32) if splits > 1 else None,
        _Box(layers, 1, *hidden, dtype),
        _Box(1, 1, *stream, head_dtype) if is_batch else None,
        _Box(1, outliers, 1, 256, jnp.float32) if is_batch and outliers else None,
        _Box(1, 3, *shares, jnp.float32),
        _Box(1, 1, 1, 256, jnp.float32),
    )
    used = [box for box in boxes if box is not None]

    def clear(ref: Ref, box: _Box, row: jax.Array) -> None:
        layout = row_layout(box.padded)
        column = plgpu.broadcasted_iota(jnp.int32, (box.padded,), 0, layout=layout)
        bits = jnp.where(column < jnp.where(row < schedule.batch, box.columns, 0), -1, 0)
        pattern = lax.bitcast_convert_type(bits.astype(f"int{8 * ref.dtype.itemsize}"), ref.dtype)
        for index in range(box.boxes):
            ref[index, row] = pattern

    def body(_: Ref, *refs: Ref) -> None:
        layer, row = mosaic.axis_index("layer"), mosaic.axis_index("row")
        for ref, box in zip(refs, used, strict=True):
            pl.when(layer < box.layers)(functools.partial(clear, ref.at[layer], box, row))

    arrays = iter(
        mosaic.launch(
            body,
            name="empty_mailboxes",
            interpret=schedule.interpret,
            params={"lowering_semantics": plgpu.LoweringSemantics.Lane},
            out_type=[jax.ShapeDtypeStruct((b.layers, b.boxes, schedule.rows, b.padded), b.dtype) for b in used],
            grid=(layers + 1, schedule.rows),
            grid_names=("layer", "row"),
        )(step)
    )
    return Mailboxes(*(None if box is None else next(arrays) for box in boxes))


def row_layout(columns: int) -> Any:
    """Of one row [256n], shared among all the threads."""
    return mosaic.row_layout(1, 4, 32, 2 if columns % 512 else 4).reduce(0)


def warp_index() -> jax.Array:
    """Within its warpgroup. Pallas takes a scalar to be the same in all four, so no barrier may depend on this."""

    @plgpu.inline_mgpu(return_type=plgpu.ShapeDtypeStruct((), jnp.dtype(jnp.int32), SCALAR))
    def index(_: Any) -> Any:
        return mgpu.FragmentedArray.splat((Integer(mgpu.warp_idx(sync=True)) % 4).value, (), is_signed=True)

    return index()


def was_written(value: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(value, jnp.int32) != -1


@dataclasses.dataclass(frozen=True)
class Exchange:
    abort_flag: Ref  # a float32 mailbox, written by the first reader to give up. Then all the others give up too.
    spin_limit: int  # polls before a reader gives up
    interpret: bool

    def publish(self, ref: Ref, value: jax.Array, layout: Any) -> None:
        """Writes `value`, which must come out of arithmetic, to a mailbox."""
        value = value.astype(ref.dtype)
        if self.interpret:
            ref[...] = value
            return

        @plgpu.inline_mgpu(arg_types=(plgpu.RefType(), layout))
        def store(_: Any, memref: ir.Value, array: Any) -> None:
            for address, register in zip(_addresses(memref, array.layout), array.registers.flat, strict=True):
                words = to_words(register)
                code = f"st.relaxed.gpu.global{_access(len(words))} [$0], {_operands(1, len(words))};"
                run_ptx(code, address, *words)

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
        add.u32 {polls}, {polls}, 1;
        and.b32 word, {polls}, {_POLLS_PER_ABORT_CHECK - 1};
        setp.ne.u32 retry, word, 0;
        @retry bra.uni again;
        ld.relaxed.gpu.global.b32 word, [{abort_flag}];
        setp.eq.u32 retry, word, 0xffffffff;
        setp.lt.and.u32 retry, {polls}, {spin_limit}, retry;
        vote.sync.all.pred retry, retry, 0xffffffff;
        @retry bra.uni again;
        st.relaxed.gpu.global.b32 [{abort_flag}], 0;
    done:
    }}"""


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
