"""Layer norm and RMS norm in Triton. A program holds whole rows in registers, so each is read once."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import triton
import triton.language as tl
from jax.typing import DTypeLike

from pallas_kernels.common import backend
from pallas_kernels.common.dispatch import WithGradient
from pallas_kernels.common.triton_launch import launch

_TILE = 1024  # elements: narrow rows share a program
_PROGRAMS_AN_SM = 4  # in the backward pass, where each leaves a partial sum of the parameters' gradients


class _Config(NamedTuple):
    width: int
    columns: int  # the width, up to a power of two
    rows: int  # in a tile
    centre: bool

    @classmethod
    def of(cls, x: jax.Array, centre: bool) -> "_Config":
        columns = triton.next_power_of_2(x.shape[-1])
        return cls(x.shape[-1], columns, max(1, _TILE // columns), centre)

    @property
    def warps(self) -> int:
        return min(16, self.rows * self.columns // 512)


def _as_rows(**arrays: jax.Array | None) -> dict[str, jax.Array | None]:
    """[1, rows, width] each. The first axis is for `jax.vmap`."""
    return {name: None if a is None else a.reshape(1, -1, a.shape[-1]) for name, a in arrays.items()}


def _forward(
    x: jax.Array,
    scale: jax.Array,
    bias: jax.Array | None,
    residual: jax.Array | None,
    *,
    epsilon: float,
    out_dtype: DTypeLike,
    centre: bool,
) -> Any:
    config, rows = _Config.of(x, centre), x.size // x.shape[-1]
    out = jax.ShapeDtypeStruct((1, rows, config.width), out_dtype)
    out, total = launch(
        norm_forward,
        triton.cdiv(rows, config.rows),
        inputs=_as_rows(x=x, residual=residual, scale=scale, bias=bias),
        outputs=dict(out=out, total=None if residual is None else out.update(dtype=jnp.result_type(x, residual))),
        scalars=dict(rows=rows, epsilon=epsilon),
        warps=config.warps,
        stages=1,
        config=config,
    )
    return out.reshape(x.shape) if residual is None else (out.reshape(x.shape), total.reshape(x.shape))


def _backward(kept: Any, cotangent: Any, *, epsilon: float, out_dtype: DTypeLike, centre: bool) -> Any:
    x, scale, bias, residual = kept
    d_out, d_total = (cotangent, None) if residual is None else cotangent
    config, rows = _Config.of(x, centre), x.size // x.shape[-1]
    programs = min(triton.cdiv(rows, config.rows), _PROGRAMS_AN_SM * backend.sm_count())
    inputs = _as_rows(x=x, residual=residual, scale=scale, d_out=d_out, d_total=d_total)
    partial = jax.ShapeDtypeStruct((programs, config.width), jnp.float32)
    dx, d_residual, d_scale, d_bias = launch(
        norm_backward,
        programs,
        inputs=inputs,
        outputs=dict(
            dx=inputs["x"], d_residual=inputs["residual"], d_scale=partial, d_bias=None if bias is None else partial
        ),
        scalars=dict(rows=rows, programs=programs, epsilon=epsilon),
        warps=config.warps,
        stages=1,
        config=config,
    )
    d_scale, d_bias = jax.tree.map(lambda partials: partials.sum(0), (d_scale, d_bias))
    return jax.tree.map(lambda d, a: d.reshape(a.shape).astype(a.dtype), (dx, d_scale, d_bias, d_residual), kept)


# The backward pass has to read the rows anyway, so it finds their statistics again.
layer_norm = WithGradient(_forward, lambda *arrays, **options: (_forward(*arrays, **options), arrays), _backward)


@triton.jit
def _tile(problem: tl.tensor, tile: tl.tensor, rows: tl.tensor, config: tl.constexpr) -> Any:
    """The offsets of a tile's elements, and which of them exist."""
    row, column = tile * config.rows + tl.arange(0, config.rows)[:, None], tl.arange(0, config.columns)[None, :]
    return (problem.to(tl.int64) * rows + row) * config.width + column, (row < rows) & (column < config.width)


@triton.jit
def _parameter(vector: tl.tensor, problem: tl.tensor, config: tl.constexpr) -> tl.tensor:
    column = tl.arange(0, config.columns)[None, :]
    return tl.load(vector + problem.to(tl.int64) * config.width + column, column < config.width, 0).to(tl.float32)


@triton.jit
def _sum(x: tl.tensor, residual: tl.tensor, at: tl.tensor, live: tl.tensor) -> tl.tensor:
    values = tl.load(x + at, live, 0).to(tl.float32)
    if residual is not None:
        values += tl.load(residual + at, live, 0).to(tl.float32)
    return values


@triton.jit
def _mean(values: tl.tensor, config: tl.constexpr) -> tl.tensor:
    return tl.div_rn(tl.sum(values, 1, keep_dims=True), config.width * 1.0)  # Triton's `/` is approximate


@triton.jit
def _normalise(values: tl.tensor, live: tl.tensor, epsilon: tl.tensor, config: tl.constexpr) -> Any:
    """The normalised rows, which are zero outside the array, and the factor by which each was multiplied."""
    if config.centre:
        values = tl.where(live, values - _mean(values, config), 0)
    factor = tl.div_rn(1.0, tl.sqrt_rn(_mean(values * values, config) + epsilon))
    return tl.where(live, values * factor, 0), factor


@triton.jit
def norm_forward(
    x: tl.tensor, residual: tl.tensor, scale: tl.tensor, bias: tl.tensor,
    out: tl.tensor, total: tl.tensor,
    rows: tl.tensor, epsilon: tl.tensor, config: tl.constexpr,
) -> None:  # fmt: skip
    tiles = tl.cdiv(rows, config.rows)
    problem = tl.program_id(0) // tiles
    at, live = _tile(problem, tl.program_id(0) % tiles, rows, config)
    # Asked for before the sums, so that a small call waits for memory only once.
    values, factors = _sum(x, residual, at, live), _parameter(scale, problem, config)
    offsets = 0.0 if bias is None else _parameter(bias, problem, config)
    if total is not None:
        tl.store(total + at, values, live)
    normed, _ = _normalise(values, live, epsilon, config)
    tl.store(out + at, normed * factors + offsets, live)


@triton.jit
def norm_backward(
    x: tl.tensor, residual: tl.tensor, scale: tl.tensor, d_out: tl.tensor, d_total: tl.tensor,
    dx: tl.tensor, d_residual: tl.tensor, d_scale: tl.tensor, d_bias: tl.tensor,
    rows: tl.tensor, programs: tl.tensor, epsilon: tl.tensor, config: tl.constexpr,
) -> None:  # fmt: skip
    problem = tl.program_id(0) // programs
    factors = _parameter(scale, problem, config)
    scale_sum = tl.zeros((config.rows, config.columns), tl.float32)
    bias_sum = tl.zeros((config.rows, config.columns), tl.float32)
    for tile in range(tl.program_id(0) % programs, tl.cdiv(rows, config.rows), programs):
        at, live = _tile(problem, tile, rows, config)
        cotangent = tl.load(d_out + at, live, 0).to(tl.float32)
        normed, factor = _normalise(_sum(x, residual, at, live), live, epsilon, config)
        scale_sum += cotangent * normed
        bias_sum += cotangent

        # The norm ignores a row's length, and a layer norm its mean, so the gradient has no part along either.
        d_normed = cotangent * factors
        gradient = d_normed - normed * _mean(d_normed * normed, config)
        if config.centre:
            gradient -= _mean(d_normed, config)
        gradient *= factor
        if residual is not None:
            gradient += tl.load(d_total + at, live, 0).to(tl.float32)
            tl.store(d_residual + at, gradient, live)
        tl.store(dx + at, gradient, live)

    column = tl.arange(0, config.columns)
    partial_at = tl.program_id(0).to(tl.int64) * config.width + column
    tl.store(d_scale + partial_at, tl.sum(scale_sum, 0), column < config.width)
    if d_bias is not None:
        tl.store(d_bias + partial_at, tl.sum(bias_sum, 0), column < config.width)
