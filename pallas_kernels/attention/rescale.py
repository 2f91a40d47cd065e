"""Shrinks the online softmax's sums, in only the warps that need it."""

from typing import Any

import jax
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.attention import registers
from pallas_kernels.mosaic import PER_ROW, TILE, along_rows


def rescaled(sums: jax.Array, factors: jax.Array, interpret: bool) -> jax.Array:
    """sums [64, dim] times factors [64], which are mostly 1. Pallas can branch only by the whole warpgroup."""
    if interpret:  # which runs no PTX
        return sums * along_rows(factors, sums.shape)
    count = sums.shape[1] // 2  # registers: two of a thread's upper row, two of its lower, and so on
    upper, lower = f"${2 * count}", f"${2 * count + 1}"
    multiply = " ".join(f"mul.f32 ${i}, ${i}, {lower if i & 2 else upper};" for i in range(count))
    code = f"""{{
        .reg .pred same;
        setp.eq.f32 same, {upper}, 1.0; setp.eq.and.f32 same, {lower}, 1.0, same;
        vote.sync.all.pred same, same, -1;
        @same bra.uni done;
        {multiply}
        done:
    }}"""
    constraints = ",".join(["=&f"] * count + [str(i) for i in range(count)] + ["f", "f"])

    @plgpu.inline_mgpu(arg_types=(TILE, PER_ROW), return_type=registers.tile_type(sums.shape))
    def rescale(_: Any, *arrays: Any) -> Any:
        operands = [scalar for array in arrays for scalar in registers.scalars(array)]
        return registers.tile_from_ptx(sums.shape, code, operands, constraints)

    return rescale(sums, factors)
