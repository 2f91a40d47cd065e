"""Hands a float32 tile's registers to inline PTX and back, in the order in which wgmma lists them."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import llvm, vector

from pallas_kernels.mosaic import TILE


def tile_type(shape: tuple[int, ...]) -> Any:
    return plgpu.ShapeDtypeStruct(shape, jnp.dtype(jnp.float32), TILE)


def scalars(array: mgpu.FragmentedArray) -> list[ir.Value]:
    return [
        vector.extract(register, [], [i]) for register in array.registers.flat for i in range(register.type.shape[0])
    ]


def tile_from_ptx(shape: tuple[int, ...], code: str, operands: list[ir.Value], constraints: str) -> Any:
    """Runs `code`, whose outputs are a thread's part of a tile [64, n]."""
    f32, layout = ir.F32Type.get(), TILE.to_mgpu()
    registers = np.empty(layout.registers_shape(shape), object)
    outputs = llvm.StructType.get_literal([f32] * 2 * registers.size)
    results = llvm.inline_asm(outputs, operands, code, constraints, has_side_effects=True)
    for index in range(registers.size):
        pair = [llvm.extractvalue(f32, results, [2 * index + half]) for half in range(2)]
        registers.flat[index] = vector.from_elements(ir.VectorType.get((2,), f32), pair)
    return mgpu.FragmentedArray(_registers=registers, _layout=layout, _is_signed=None)
