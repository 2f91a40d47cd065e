"""The dense layer for a single row in Triton: `one_row`'s job, on any NVIDIA card."""

from typing import NamedTuple

import jax
import triton
import triton.language as tl
from jax.typing import DTypeLike

from pallas_kernels.common import activations
from pallas_kernels.common.triton_launch import launch
from pallas_kernels.ops.linear import one_row

_TILE = 4096  # elements of the matrix that a program reads at once
_WARPS = 4
_GELU_LINEAR, _GELU_CUBIC = tl.constexpr(activations.GELU_LINEAR), tl.constexpr(activations.GELU_CUBIC)


class _Config(NamedTuple):
    inputs: int
    outputs: int
    rows: int  # of the matrix, in a tile
    columns: int
    gelu: bool
    silu: bool
    gated: bool


@one_row.matmul_under_vmap
def linear(
    x: jax.Array,
    weight: jax.Array,
    bias: jax.Array | None,
    residual: jax.Array | None,
    *,
    gelu: bool,
    gate: str | None,
    out_dtype: DTypeLike,
) -> jax.Array:
    """x [..., in] of one row, and weight [out, in] or with a gate [2 * out, in] -> [..., out]."""
    outputs, inputs = len(weight) // (2 if gate else 1), x.shape[-1]
    columns = min(triton.next_power_of_2(inputs), _TILE)
    config = _Config(
        inputs, outputs, _TILE // columns, columns, gelu or gate == "gelu_tanh", gate == "silu", bool(gate)
    )
    (out,) = launch(
        linear_row,
        triton.cdiv(outputs, config.rows),
        inputs=dict(x=x, weight=weight, bias=bias, residual=residual),
        outputs=dict(out=jax.ShapeDtypeStruct((*x.shape[:-1], outputs), out_dtype)),
        scalars={},
        warps=_WARPS,
        stages=1,
        config=config,
    )
    return out


@triton.jit
def _affine(
    x: tl.tensor, weight: tl.tensor, bias: tl.tensor, rows: tl.tensor, live: tl.tensor, config: tl.constexpr
) -> tl.tensor:
    offsets = 0.0 if bias is None else tl.load(bias + rows, live).to(tl.float32)
    products = tl.zeros((config.rows, config.columns), tl.float32)
    for start in range(0, config.inputs, config.columns):
        columns = start + tl.arange(0, config.columns)[None, :]
        wanted = columns < config.inputs
        tile = tl.load(weight + rows.to(tl.int64)[:, None] * config.inputs + columns, live[:, None] & wanted, 0)
        products += tile.to(tl.float32) * tl.load(x + columns, wanted, 0).to(tl.float32)
    return tl.sum(products, 1) + offsets


@triton.jit
def linear_row(
    x: tl.tensor, weight: tl.tensor, bias: tl.tensor, residual: tl.tensor, out: tl.tensor, config: tl.constexpr
) -> None:
    rows = tl.program_id(0) * config.rows + tl.arange(0, config.rows)
    live = rows < config.outputs
    # This and the bias are asked for before the sums, so that a program waits for memory only once.
    stream = 0.0 if residual is None else tl.load(residual + rows, live).to(tl.float32)
    y = _affine(x, weight, bias, rows, live, config)
    if config.gelu:
        y *= tl.sigmoid(y * (_GELU_LINEAR + _GELU_CUBIC * y * y))
    if config.silu:
        y *= tl.sigmoid(y)
    if config.gated:
        y *= _affine(x, weight, bias, rows + config.outputs, live, config)
    tl.store(out + rows, y + stream, live)
