"""The dense layer in Triton, for a single row: a decoding step at batch 1.

XLA makes such a product a reduction, and launches again for the bias, the activation and the residual. A launch costs
as much as reading the matrix, so here they are one kernel.
"""

import functools
import math
from typing import Any, NamedTuple

import jax
import triton
import triton.language as tl
from jax.typing import DTypeLike

from pallas_kernels.linear import reference
from pallas_kernels.triton_launch import launch

_TILE = 4096  # elements of the matrix that a program reads at once
_WARPS = 4
_GELU_FACTOR = tl.constexpr(2 * math.sqrt(2 / math.pi))


class _Plan(NamedTuple):
    inputs: int
    outputs: int
    rows: int  # of the matrix, in a tile
    columns: int
    gelu: bool


def linear(*arrays: Any, gelu: bool, out_dtype: DTypeLike) -> jax.Array:
    """x [..., in] of one row, weight [out, in], bias and residual -> [..., out]."""
    op = jax.custom_batching.custom_vmap(functools.partial(_one_row, gelu=gelu, out_dtype=out_dtype))

    @op.def_vmap
    def many_rows(_: int, batched: list[Any], *arrays: Any) -> tuple[jax.Array, bool]:
        """XLA's matmul, since the kernel would need a copy of the matrix for each row."""
        plain = functools.partial(reference.linear, gelu=gelu, out_dtype=out_dtype)
        return jax.vmap(plain, [0 if is_batched else None for is_batched in batched])(*arrays), True

    return op(*arrays)


def _one_row(
    x: jax.Array,
    weight: jax.Array,
    bias: jax.Array | None,
    residual: jax.Array | None,
    *,
    gelu: bool,
    out_dtype: DTypeLike,
) -> jax.Array:
    outputs, inputs = weight.shape
    columns = min(triton.next_power_of_2(inputs), _TILE)
    plan = _Plan(inputs, outputs, _TILE // columns, columns, gelu)
    (out,) = launch(
        linear_row,
        triton.cdiv(outputs, plan.rows),
        inputs=dict(x=x, weight=weight, bias=bias, residual=residual),
        outputs=dict(out=jax.ShapeDtypeStruct((*x.shape[:-1], outputs), out_dtype)),
        scalars={},
        warps=_WARPS,
        stages=1,
        plan=plan,
    )
    return out


@triton.jit
def linear_row(
    x: tl.tensor, weight: tl.tensor, bias: tl.tensor, residual: tl.tensor, out: tl.tensor, plan: tl.constexpr
) -> None:
    rows = tl.program_id(0) * plan.rows + tl.arange(0, plan.rows)
    live = rows < plan.outputs
    # Asked for before the sums, so that a program waits for memory only once.
    offsets = 0.0 if bias is None else tl.load(bias + rows, live).to(tl.float32)
    stream = 0.0 if residual is None else tl.load(residual + rows, live).to(tl.float32)

    products = tl.zeros((plan.rows, plan.columns), tl.float32)
    for start in range(0, plan.inputs, plan.columns):
        columns = start + tl.arange(0, plan.columns)[None, :]
        wanted = columns < plan.inputs
        tile = tl.load(weight + rows.to(tl.int64)[:, None] * plan.inputs + columns, live[:, None] & wanted, 0)
        products += tile.to(tl.float32) * tl.load(x + columns, wanted, 0).to(tl.float32)

    y = tl.sum(products, 1) + offsets
    if plan.gelu:
        y *= tl.sigmoid(_GELU_FACTOR * (y + 0.044715 * y * y * y))
    tl.store(out + rows, y + stream, live)
