"""Inline PTX, for the few instructions that Mosaic GPU does not offer. All of this is for `plgpu.inline_mgpu`."""

import dataclasses
from collections.abc import Sequence
from itertools import islice
from typing import Any

import jax
import numpy as np
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, llvm, vector

SCALAR = plgpu.Layout.WG_SPLAT  # the layout of a scalar argument or result
# The type of a reference that is only read. JAX 0.12 refuses to let inline code write to a kernel's input.
READ_ONLY = plgpu.RefType() if jax.__version_info__ < (0, 12) else plgpu.RefType(write=False)
_CONSTRAINTS = {"i1": "b", "i32": "r", "i64": "l", "!llvm.ptr": "l"}


def inline_ptx(
    code: str, result: ir.Type, operands: Sequence[ir.Value], constraints: str, *, has_side_effects: bool = False
) -> list[ir.Value]:
    """Runs `code`. Each "=" in `constraints`, two or more, is an output of type `result`."""
    count = constraints.count("=")
    outputs = llvm.StructType.get_literal([result] * count)
    struct = llvm.inline_asm(outputs, list(operands), code, constraints, has_side_effects=has_side_effects)
    return [llvm.extractvalue(result, struct, [index]) for index in range(count)]


def run_ptx(code: str, *operands: "ir.Value | Integer") -> None:
    """Runs `code`, which has no outputs, on integers, predicates and pointers. No load or store is moved across it."""
    values = [operand.value if isinstance(operand, Integer) else operand for operand in operands]
    constraints = [*(_CONSTRAINTS[str(value.type)] for value in values), "~{memory}"]
    llvm.inline_asm(None, values, code, ",".join(constraints), has_side_effects=True)


def i32() -> ir.Type:
    return ir.IntegerType.get_signless(32)


@dataclasses.dataclass(frozen=True)
class Integer:
    """A thread's integer that is not negative, with Python's operators."""

    value: ir.Value

    @classmethod
    def of(cls, number: Any) -> "Integer":
        """From an int, or a `SCALAR` argument."""
        if isinstance(number, Integer):
            return number
        return cls(mgpu.c(number, i32()) if isinstance(number, int) else number.registers.item())

    @classmethod
    def address(cls, memref: ir.Value) -> "Integer":
        """32 bits in shared memory, and 64 in global."""
        bits = 32 if mgpu.utils.is_smem_ref(memref) else 64
        return cls(llvm.ptrtoint(ir.IntegerType.get_signless(bits), mgpu.utils.memref_ptr(memref)))

    def _with(self, operation: Any, other: Any) -> "Integer":
        return Integer(operation(self.value, Integer.of(other).value))

    def __add__(self, other: Any) -> "Integer":
        return self._with(arith.addi, other)

    def __mul__(self, other: Any) -> "Integer":
        return self._with(arith.muli, other)

    __radd__, __rmul__ = __add__, __mul__

    def __rsub__(self, other: Any) -> "Integer":
        return Integer.of(other)._with(arith.subi, self)

    def __floordiv__(self, other: Any) -> "Integer":
        return self._with(arith.divui, other)

    def __mod__(self, other: Any) -> "Integer":
        return self._with(arith.remui, other)

    def __lt__(self, other: Any) -> Any:
        return arith.cmpi(arith.CmpIPredicate.ult, self.value, Integer.of(other).value)

    def at_most(self, other: Any) -> "Integer":
        return self._with(arith.minui, other)


def thread_index() -> Integer:
    """Within its warpgroup."""
    return Integer(mgpu.thread_idx()) % 128


def mma(dtype: np.dtype, left: list[ir.Value], right: list[ir.Value], sums: list[ir.Value] | None) -> list[ir.Value]:
    """A warp's [16, k] times [k, 8], plus `sums`. k is 16 or 8, as the right operand has two words or one."""
    kind, f32 = "bf16" if dtype.name == "bfloat16" else "f16", ir.F32Type.get()
    numbers = (f"${index}" for index in range(14))
    operands = ", ".join("{" + ", ".join(islice(numbers, count)) + "}" for count in (4, len(left), len(right), 4))
    code = f"mma.sync.aligned.m16n8k{8 * len(right)}.row.col.f32.{kind}.{kind}.f32 {operands};"
    constraints = "=f," * 4 + "r," * len(left + right) + "f,f,f,f"
    return inline_ptx(code, f32, [*left, *right, *(sums or [mgpu.c(0, f32)] * 4)], constraints)


def shuffled(register: ir.Value, lane: Integer) -> ir.Value:
    """A register of 32 bits, from another thread of the warp."""
    code, operands = "shfl.sync.idx.b32 $0, $1, $2, 31, 0xffffffff;", [*to_words(register), lane.value]
    return from_words([llvm.inline_asm(i32(), operands, code, "=r,r,r", has_side_effects=True)], register.type)


def array_of(registers: Sequence[ir.Value], shape: tuple[int, ...], layout: Any) -> Any:
    """The array of floats that has these registers in each thread, in order."""
    tiled = layout.to_mgpu()
    arranged = np.fromiter(registers, object, len(registers)).reshape(tiled.registers_shape(shape))
    return mgpu.FragmentedArray(_registers=arranged, _layout=tiled, _is_signed=None)


def to_words(register: ir.Value) -> list[ir.Value]:
    """A vector's bits, 32 at a time."""
    count = mgpu.utils.bitwidth(register.type) // 32
    words = vector.bitcast(ir.VectorType.get((count,), i32()), register)
    return [vector.extract(words, [], [i]) for i in range(count)]


def from_words(words: Sequence[ir.Value], register_type: ir.Type) -> ir.Value:
    return vector.bitcast(register_type, vector.from_elements(ir.VectorType.get((len(words),), i32()), list(words)))
