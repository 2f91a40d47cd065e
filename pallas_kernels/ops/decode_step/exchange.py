"""How one block hands values to others within a launch, through mailboxes in global memory.

Every mailbox starts with all its bits set. That is a NaN which no instruction produces (theirs have the sign bit
clear), so a reader can poll the values themselves until they change, with no flag and no fence. Each is written once in
a step.

The interpreter runs blocks one after another, so there each phase is a launch, and these are plain loads and stores.
"""

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from itertools import islice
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
from jaxlib.mlir.dialects import arith, llvm, vector

from pallas_kernels.common import mosaic
from pallas_kernels.common.mosaic import Ref
from pallas_kernels.common.ptx import inline_ptx
from pallas_kernels.ops.decode_step.schedule import Schedule
from pallas_kernels.ops.decode_step.weights import TILE

# A layer's float32 mailboxes. Its input is the sum of one from each cut of the last layer's `down`.
AFTER_ATTENTION, INPUT = 0, 1
# A layer's 16-bit mailboxes: the heads of q, k and v in a row; the two norms; and each split's attention output.
QUERY, NORMED, ATTENDED = 0, 3, 5

_POLLS_PER_ABORT_CHECK = 256


class Mailboxes(NamedTuple):
    residuals: Ref  # [layers + 1, boxes, rows, width], float32
    activations: Ref  # [layers + 1, boxes, rows, width]
    lse: Ref | None  # like the first, with a box for each split of attention, if it has several
    hidden: Ref  # like the second, with a box for each cut of the MLP
    argmax: Ref  # [3, rows, blocks], float32: each block's `PartialArgmax`
    abort_flag: Ref

    @staticmethod
    def types(schedule: Schedule, dtype: DTypeLike) -> list[jax.ShapeDtypeStruct]:
        """One array for each dtype. The argmax and the abort flag are in a layer of their own, after the others."""
        layers, rows, width, splits = schedule.layers + 2, schedule.rows, schedule.width, schedule.splits
        columns, cuts = max(width, pl.cdiv(schedule.blocks, TILE) * TILE), schedule.block.cuts
        return [
            jax.ShapeDtypeStruct((layers, max(INPUT + cuts + splits * (splits > 1), 4), rows, columns), jnp.float32),
            jax.ShapeDtypeStruct((layers, ATTENDED + splits + cuts, rows, width), dtype),
        ]

    @classmethod
    def within(cls, schedule: Schedule, singles: Ref, halves: Ref) -> "Mailboxes":
        last, residuals = singles.at[schedule.layers + 1], singles.at[..., : schedule.width]
        lse = residuals.at[:, INPUT + schedule.block.cuts :] if schedule.splits > 1 else None
        hidden = halves.at[:, ATTENDED + schedule.splits :]
        return cls(residuals, halves, lse, hidden, last.at[:3, :, : schedule.blocks], last.at[3, 0])

    @staticmethod
    def aborted(singles: jax.Array) -> jax.Array:
        return was_written(singles[-1, 3, 0, 0])


def empty(types: Sequence[jax.ShapeDtypeStruct], step: jax.Array, interpret: bool) -> list[jax.Array]:
    """Arrays of mailboxes [layers, boxes, rows, 64n] that nothing has been published to, all from one launch.

    `step` is any array that differs between steps. Without it, XLA would make them once and copy them for each.
    """

    def clear(box: Ref) -> None:
        layout = mosaic.row_layout(1 if box.shape[0] == 1 else 4, 1, 32, 2)
        bits = mosaic.filled(box.shape, -1, layout, f"int{8 * box.dtype.itemsize}")
        box[...] = lax.bitcast_convert_type(bits, box.dtype)

    def body(_: Ref, *refs: Ref) -> None:
        layer, box = mosaic.axis_index("layer"), mosaic.axis_index("box")
        for ref in refs:
            pl.when(box < ref.shape[1])(functools.partial(clear, ref.at[layer, box]))

    return mosaic.launch(
        body,
        name="empty_mailboxes",
        interpret=interpret,
        out_type=list(types),
        grid=(types[0].shape[0], max(array.shape[1] for array in types)),
        grid_names=("layer", "box"),
    )(step)


def was_written(value: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(value, jnp.int32) != -1


@dataclasses.dataclass(frozen=True)
class Exchange:
    abort_flag: Ref  # a float32 mailbox, written by the first reader to give up. Then all the others give up too.
    spin_limit: int  # polls before a reader gives up
    interpret: bool

    def publish(self, ref: Ref, value: jax.Array, layout: Any) -> None:
        """Writes `value`, which must come out of arithmetic, to a mailbox. Columns past its end are dropped."""
        value = value.astype(ref.dtype)
        if self.interpret:
            ref[...] = value[..., : ref.shape[-1]]
            return

        @plgpu.inline_mgpu(arg_types=(plgpu.RefType(), layout))
        def store(_: Any, memref: ir.Value, array: Any) -> None:
            places = _places(memref, array.layout, array.shape)
            for (pointer, inside), register in zip(places, array.registers.flat, strict=True):
                words = _to_words(register)
                ptx = f"@$0 st.relaxed.gpu.global{_access(len(words))} [$1], {_operands(2, len(words))};"
                llvm.inline_asm(None, [inside, pointer, *words], ptx, "b,l" + ",r" * len(words), has_side_effects=True)

        store(ref, value)

    def receive(self, refs: Sequence[Ref], layout: Any, *, columns: int | None = None) -> list[jax.Array]:
        """Waits until mailboxes of one shape are full, and returns their values.

        `columns` widens the last axis to what `layout` needs. The extra columns hold anything.
        """
        shape = (*refs[0].shape[:-1], columns or refs[0].shape[-1])
        if self.interpret:
            padding = [(0, wide - real) for wide, real in zip(shape, refs[0].shape, strict=True)]
            return [jnp.pad(ref[...], padding, constant_values=jnp.nan) for ref in refs]
        tiled = layout.to_mgpu()
        registers = tiled.registers_shape(shape)
        widths = [tiled.vector_length * ref.dtype.itemsize // 4 for ref in refs for _ in np.ndindex(registers)]

        @plgpu.inline_mgpu(
            arg_types=(plgpu.RefType(), [plgpu.RefType()] * len(refs)),
            return_type=[plgpu.ShapeDtypeStruct(shape, ref.dtype, layout) for ref in refs],
        )
        def poll(_: Any, abort_flag: ir.Value, memrefs: list[ir.Value]) -> list[Any]:
            pointers = [pointer for memref in memrefs for pointer, _ in _places(memref, tiled, shape)]
            pointers.append(mgpu.utils.memref_ptr(abort_flag))
            constraints = ",".join(["=&r"] * (sum(widths) + 1) + ["l"] * len(pointers))
            code, i32 = _poll_ptx(widths, self.spin_limit), ir.IntegerType.get_signless(32)
            words = iter(inline_ptx(code, i32, pointers, constraints, has_side_effects=True))
            return [_from_words(words, ref.dtype, tiled, registers) for ref in refs]

        with jax.named_scope("wait"):  # a span in Mosaic's in-kernel profiler
            return poll(self.abort_flag, list(refs))


def _poll_ptx(widths: list[int], spin_limit: int) -> str:
    """A thread's bounded spin on loads of `widths` words. Operands: the words, a counter, their pointers, the flag's.

    A 32-bit word is always written whole, so one comparison a word is enough, for pairs of halves too.
    """
    count = sum(widths)
    polls, abort_flag = f"${count}", f"${count + 1 + len(widths)}"
    load_all = "".join(
        f"ld.relaxed.gpu.global{_access(width)} {_operands(sum(widths[:i]), width)}, [${count + 1 + i}];"
        for i, width in enumerate(widths)
    )
    largest = "".join(f"max.u32 word, word, ${i};" for i in range(1, count))
    return f"""{{
        .reg .pred waiting, retry;
        .reg .b32 word;
        mov.u32 {polls}, 0;
    again:
        {load_all}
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


def _places(memref: ir.Value, layout: Any, shape: Sequence[int]) -> list[tuple[ir.Value, ir.Value]]:
    """For each of this thread's registers: (the nearest address in the mailbox, whether it is the register's own)."""
    memref_type, i32 = ir.MemRefType(memref.type), ir.IntegerType.get_signless(32)
    *row_strides, column_stride = memref_type.get_strides_and_offset()[0]
    last_column = memref_type.shape[-1] - layout.vector_length

    def step(pointer: ir.Value, elements: ir.Value | int) -> ir.Value:
        return mgpu.utils.getelementptr(pointer, [elements], memref_type.element_type)

    # A thread's registers lie at constant distances from its first, which ptxas folds into the accesses.
    *first_row, first_column = (arith.index_cast(i32, i) for i in next(iter(layout.thread_idxs(tuple(shape)))))
    row_start = mgpu.utils.memref_ptr(memref)
    for row, stride in zip(first_row, row_strides, strict=True):
        row_start = step(row_start, arith.muli(row, mgpu.c(stride, i32)))
    register_strides = layout.tiling.tile_strides(tuple(mgpu.utils.get_contiguous_strides(shape)))
    places = []
    for register in np.ndindex(layout.registers_shape(tuple(shape))):
        *down, right = map(int, np.unravel_index(np.dot(register, register_strides), shape))
        column, inside = first_column, mgpu.c(1, ir.IntegerType.get_signless(1))
        if right + layout.base_tile_shape[-1] > memref_type.shape[-1] < shape[-1]:
            column = arith.minsi(first_column, mgpu.c(last_column - right, i32))
            inside = arith.cmpi(arith.CmpIPredicate.eq, column, first_column)
        start = step(row_start, arith.muli(column, mgpu.c(column_stride, i32)))
        places.append((step(start, int(np.dot(down, row_strides)) + right * column_stride), inside))
    return places


def _to_words(register: ir.Value) -> list[ir.Value]:
    count = mgpu.utils.bitwidth(register.type) // 32
    words = vector.bitcast(ir.VectorType.get((count,), ir.IntegerType.get_signless(32)), register)
    return [vector.extract(words, [], [i]) for i in range(count)]


def _from_words(words: Iterator[ir.Value], dtype: np.dtype, layout: Any, shape: tuple[int, ...]) -> Any:
    """An array whose registers, of that `shape`, are made of the next words."""
    register_type = layout.registers_element_type(mgpu.utils.dtype_to_ir_type(dtype))
    count, registers = mgpu.utils.bitwidth(register_type) // 32, np.empty(shape, object)
    words_type = ir.VectorType.get((count,), ir.IntegerType.get_signless(32))
    for index in np.ndindex(shape):
        registers[index] = vector.bitcast(register_type, vector.from_elements(words_type, list(islice(words, count))))
    return mgpu.FragmentedArray(_registers=registers, _layout=layout, _is_signed=None)
