"""The dense layer for a single row, on the CUDA cores: a decoding step at batch 1.

XLA makes such a product a reduction, and launches again for the bias, the activation and the residual. A launch costs
as much as reading the matrix, so here they are one kernel. A block reads a few rows of the matrix into registers.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax.experimental import pallas as pl
from jax.typing import DTypeLike

from pallas_kernels.common import mosaic
from pallas_kernels.common.mosaic import Ref
from pallas_kernels.common.rows import Chunk, RowLoop, RowTiling
from pallas_kernels.ops.linear import kernel, reference

_WIDEST_HELD = 8192


def matmul_under_vmap(one_row: Callable[..., jax.Array]) -> Callable[..., jax.Array]:
    """Gives `jax.vmap` XLA's matmul, since a kernel for one row would read the whole matrix again for each."""

    def op(*arrays: jax.Array | None, **options: Any) -> jax.Array:
        mappable = jax.custom_batching.custom_vmap(functools.partial(one_row, **options))
        options.pop("interpret", None)

        @mappable.def_vmap
        def _(size: int, batched: list[Any], *arrays: jax.Array | None) -> tuple[jax.Array, bool]:
            axes = [0 if is_batched else None for is_batched in batched]
            return jax.vmap(functools.partial(reference.linear, **options), axes)(*arrays), True

        return mappable(*arrays)

    return op


@matmul_under_vmap
def linear(
    x: jax.Array,
    weight: jax.Array,
    bias: jax.Array | None,
    residual: jax.Array | None,
    *,
    gelu: bool,
    gate: str | None,
    out_dtype: DTypeLike,
    interpret: bool,
) -> jax.Array:
    """x [..., in] of one row, and weight [out, in] or with a gate [2 * out, in] -> [..., out]."""
    parts = 2 if gate else 1
    outputs = len(weight) // parts
    tiling = RowTiling.of(outputs, x.shape[-1], [x.dtype], widest_held=_WIDEST_HELD)
    block_rows, per_row = tiling.shape[0], tiling.layout.reduce(1)

    def body(x_gmem: Ref, weight_gmem: Ref, bias_gmem: Ref, residual_gmem: Ref, out_gmem: Ref) -> None:
        def products(chunk: Chunk) -> list[jax.Array]:
            inputs = chunk.load_parameter(x_gmem)
            return [chunk.load(weight_gmem.at[part]) * inputs for part in range(parts)]

        block = mosaic.axis_index("block")
        rows = pl.ds(block * block_rows, block_rows)
        # Asked for before the sums, so that a block waits for memory only once.
        biases = [0.0 if bias is None else mosaic.load(bias_gmem.at[part, rows], per_row) for part in range(parts)]
        stream = 0.0 if residual is None else mosaic.load(residual_gmem.at[rows], per_row)
        sums = RowLoop(tiling, block, products).sums(parts, lambda _, terms: terms)
        y = kernel.activate([total + offset for total, offset in zip(sums, biases, strict=True)], gelu, gate)
        mosaic.store(out_gmem.at[rows], (y + stream).astype(out_gmem.dtype))

    out = mosaic.launch(
        body,
        name="linear_row",
        interpret=interpret,
        params={"approx_math": True},
        out_type=jax.ShapeDtypeStruct((outputs,), out_dtype),
        grid=(outputs // block_rows,),
        grid_names=("block",),
    )(
        tiling.as_rows(x),
        tiling.as_rows(weight).reshape(parts, outputs, -1),
        None if bias is None else bias.reshape(parts, outputs),
        None if residual is None else residual.reshape(outputs),
    )
    return out.reshape(*x.shape[:-1], outputs)
