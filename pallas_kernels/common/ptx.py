"""Inline PTX, for the few instructions that Mosaic GPU does not offer."""

from collections.abc import Sequence

from jaxlib.mlir import ir
from jaxlib.mlir.dialects import llvm


def inline_ptx(
    code: str, result: ir.Type, operands: Sequence[ir.Value], constraints: str, *, has_side_effects: bool = False
) -> list[ir.Value]:
    """Runs `code` inside `plgpu.inline_mgpu`. Each "=" in `constraints`, two or more, is an output of type `result`."""
    count = constraints.count("=")
    outputs = llvm.StructType.get_literal([result] * count)
    struct = llvm.inline_asm(outputs, list(operands), code, constraints, has_side_effects=has_side_effects)
    return [llvm.extractvalue(result, struct, [index]) for index in range(count)]
