"""The dense layer for quantised weights, on Hopper's tensor cores.

wgmma takes only its left operand from registers, so a block computes the transpose, weights x^T: it streams the codes
into shared memory, dequantises them in registers, and turns the product round on its way out. A block is one
warpgroup. Two share a multiprocessor, so that one dequantises while the other multiplies. With a gate, a block
multiplies twice: by the gate's rows, and then by the up projection's.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from pallas_kernels.common import mosaic
from pallas_kernels.common.backend import sm_count
from pallas_kernels.common.mosaic import PER_COLUMN, PER_ROW, TILE, WGMMA_ROWS, Ref, along_columns, along_rows, div, rem
from pallas_kernels.common.quantized import RUN, Int4Matrix, Int8Matrix, QuantizedMatrix
from pallas_kernels.ops.linear import kernel

_MANY_ROWS = 1024
_SHARED_BYTES = mosaic.SHARED_BYTES // 2 - 5632  # 108 KiB: each of two blocks leaves some for barriers and the driver
_ALIGNMENT = 64  # of both of a matrix's sides, for TMA's swizzled tiles


@dataclasses.dataclass(frozen=True)
class Tuning:
    tile_m: int
    tile_n: int
    tile_k: int


def tuning_for(rows: int, outputs: int, gated: bool) -> Tuning:
    """The largest tile that still gives most multiprocessors one. A small one takes deep slices, to wait less often."""
    for tuning in (Tuning(128, 128, 64), Tuning(128, 64, 64), Tuning(64, 64, 128), Tuning(32, 64, 256)):
        tiles = pl.cdiv(rows, tuning.tile_m) * pl.cdiv(outputs, tuning.tile_n)
        fits_registers = not gated or tuning.tile_n == WGMMA_ROWS
        if tiles >= 0.7 * sm_count() and rows > tuning.tile_m // 2 and fits_registers:
            return tuning
    return Tuning(8 if rows <= 8 else 16, 64, 256)


class _Pipeline(NamedTuple):
    """Slice k of the inputs goes through slot k % stages. The warpgroup refills a slot itself, once it has used it."""

    x_smem: Ref  # [stages, tile_m, tile_k]
    codes_smem: Ref  # [stages, tile_n, tile_k], or half as wide for int4's pairs
    grids_smem: list[Ref]  # int4's scales and offsets, [stages, runs, tile_n]
    filled: Ref

    @classmethod
    def scratch(cls, config: Tuning, dtype: DTypeLike, weights: Sequence[jax.Array], room: int) -> "_Pipeline":
        (tile_m, tile_n, tile_k), (codes, *grids) = dataclasses.astuple(config), weights
        stages, share = room // ((2 * tile_m + tile_n) * tile_k), 2 if grids else 1
        swizzle = plgpu.TilingTransform((8, _ALIGNMENT // share)), plgpu.SwizzleTransform(_ALIGNMENT // share)  # type: ignore[abstract]
        return cls(
            mosaic.swizzled((stages, tile_m, tile_k), dtype),
            plgpu.SMEM((stages, tile_n, tile_k // share), codes.dtype, transforms=swizzle),
            [plgpu.SMEM((stages, tile_k // RUN, tile_n), grid.dtype) for grid in grids],
            plgpu.Barrier(num_arrivals=1 + len(weights), num_barriers=stages),
        )

    def multiply(self, x_ref: Ref, weight_refs: Sequence[Ref], top: jax.Array, left: jax.Array) -> jax.Array:
        """float32 [tile_n, tile_m]: the outputs from `left` on, of the rows from `top` on."""
        (stages, tile_m, tile_k), (_, tile_n, depth) = self.x_smem.shape, self.codes_smem.shape
        steps, outputs, runs = pl.cdiv(x_ref.shape[1], tile_k), pl.ds(left, tile_n), tile_k // RUN

        def fetch(k: jax.Array) -> None:
            sources = [x_ref.at[pl.ds(top, tile_m), pl.ds(k * tile_k, tile_k)]]
            sources.append(weight_refs[0].at[outputs, pl.ds(k * depth, depth)])
            sources += [grid.at[pl.ds(k * runs, runs), outputs] for grid in weight_refs[1:]]
            for source, smem in zip(sources, (self.x_smem, self.codes_smem, *self.grids_smem), strict=True):
                plgpu.copy_gmem_to_smem(source, smem.at[rem(k, stages)], self.filled.at[rem(k, stages)])

        def accumulate(acc: Ref) -> jax.Array:
            @pl.loop(0, steps)
            def _(k: jax.Array) -> None:
                slot = rem(k, stages)
                plgpu.barrier_wait(self.filled.at[slot])
                plgpu.wgmma(acc, self._dequantize(slot), self.x_smem.at[slot].transpose((1, 0)))
                plgpu.wgmma_wait(0)
                plgpu.commit_smem()  # the reads must be over before TMA overwrites the slot
                pl.when(k + stages < steps)(lambda: fetch(k + stages))

            return acc[...]

        pl.loop(0, min(stages, steps))(fetch)
        return pl.run_scoped(accumulate, plgpu.ACC((tile_n, tile_m), jnp.float32))

    def _dequantize(self, slot: jax.Array) -> jax.Array:
        """[tile_n, tile_k]. int8 codes are exact in any 16-bit float, so their scales wait for the epilogue."""
        dtype, codes = self.x_smem.dtype, plgpu.load(self.codes_smem.at[slot], layout=TILE, optimized=False)
        if not self.grids_smem:
            return _in_mantissa(codes.astype(jnp.int16) + 0x6480, 1152) if dtype == jnp.float16 else codes.astype(dtype)
        parts, shape = [], (codes.shape[0], RUN // 2)
        for run in range(codes.shape[1] // shape[1]):
            pairs = codes[:, run * shape[1] : (run + 1) * shape[1]].astype(jnp.int16)
            halves = _in_mantissa(pairs & 0x0F | 0x6400, 1024), _in_mantissa(pairs & 0xF0 | 0x5400, 64)
            wide = dtype if dtype == jnp.float16 else jnp.float32
            grids = (plgpu.load(grid.at[slot, run], layout=PER_ROW, optimized=False) for grid in self.grids_smem)
            scales, offsets = (along_rows(grid.astype(wide), shape, TILE) for grid in grids)
            parts += [(half.astype(wide) * scales + offsets).astype(dtype) for half in halves]
        return jnp.concatenate(parts, axis=1)


def _in_mantissa(bits: jax.Array, base: int) -> jax.Array:
    """The integer that was put in the mantissa of the float16 `base`. The conversion instruction is much slower."""
    return lax.bitcast_convert_type(bits, jnp.float16) - base


class _Terms(NamedTuple):
    """What the epilogue takes from global memory, but for the residual."""

    bias: Ref | None  # [out]
    scales: Ref | None = None  # [out]: an int8 matrix's
    outliers: Ref | None = None  # [n, out]
    outlier_inputs: Ref | None = None  # [n, rows]: the columns of x that they multiply

    @classmethod
    def of(cls, x: jax.Array, weight: QuantizedMatrix, bias: jax.Array | None, config: Tuning) -> "_Terms":
        terms = cls(bias, weight.scales, weight.outliers) if isinstance(weight, Int8Matrix) else cls(bias)
        terms = jax.tree.map(lambda a: mosaic.pad_to_multiples(a, *[1] * (a.ndim - 1), config.tile_n), terms)
        if isinstance(weight, Int8Matrix) and weight.outliers is not None:
            inputs = mosaic.pad_to_multiples(x[:, weight.outlier_columns].T, 1, config.tile_m)
            return terms._replace(outlier_inputs=inputs)
        return terms

    def apply(self, y: jax.Array, top: jax.Array, left: jax.Array) -> jax.Array:
        """To a piece [outputs, rows] of the product."""

        def per_output(ref: Ref) -> jax.Array:
            return along_rows(mosaic.load(ref.at[pl.ds(left, y.shape[0])], PER_ROW), y.shape, TILE)

        if self.scales is not None:
            y *= per_output(self.scales)
        if self.outliers is not None and self.outlier_inputs is not None:
            for index in range(self.outliers.shape[0]):
                x = mosaic.load(self.outlier_inputs.at[index, pl.ds(top, y.shape[1])], PER_COLUMN)
                y += along_columns(x, y.shape, TILE) * per_output(self.outliers.at[index])
        return y if self.bias is None else y + per_output(self.bias)


def _streamed(weight: QuantizedMatrix) -> list[jax.Array]:
    """The arrays that TMA takes slices of."""
    if isinstance(weight, Int4Matrix):
        runs = weight.in_runs()
        grids = (mosaic.pad_to_multiples(array, 1, _ALIGNMENT) for array in (runs.scales, runs.offsets))
        return [mosaic.pad_to_multiples(runs.pairs, _ALIGNMENT, _ALIGNMENT // 2), *grids]
    return [mosaic.pad_to_multiples(weight.codes, _ALIGNMENT, _ALIGNMENT)]


def linear(
    x: jax.Array, weight: QuantizedMatrix, bias: jax.Array | None, residual: jax.Array | None, **options: Any
) -> Any:
    """Each tile of rows dequantises the weights again. With many, doing it once beforehand measures faster."""
    if math.prod(x.shape[:-1]) < _MANY_ROWS:
        return _in_registers(x, weight, bias, residual, **options)
    x, weight = lax.optimization_barrier((x, weight))  # so that the floats last no longer than this product
    return kernel.linear(x, weight.dequantize(x.dtype), bias, residual, **options)


def _in_registers(
    x: jax.Array,
    weight: QuantizedMatrix,
    bias: jax.Array | None,
    residual: jax.Array | None,
    *,
    gelu: bool,
    gate: str | None,
    out_dtype: DTypeLike,
    interpret: bool,
) -> jax.Array:
    """x [..., in] and weight [out, in] -> [..., out]."""
    parts, rows = 2 if gate else 1, math.prod(x.shape[:-1])
    out_shape = (*x.shape[:-1], weight.shape[0] // parts)
    row_multiple = 8 if rows > 8 else 1  # as in the kernel for floats
    x, weights = mosaic.pad_to_multiples(x.reshape(rows, -1), row_multiple, _ALIGNMENT), _streamed(weight)
    outputs = len(weights[0]) // parts
    config = tuning_for(rows, outputs, gated=bool(gate))
    tiles_m, tiles_n = pl.cdiv(rows, config.tile_m), pl.cdiv(outputs, config.tile_n)

    def body(
        x_ref: Ref, weight_refs: list[Ref], terms: _Terms, residual_ref: Ref, out_ref: Ref, pipeline: _Pipeline,
        out_smem: Ref, loaded: Ref,
    ) -> None:  # fmt: skip
        # Neighbours share a slice of the larger operand, which is then read once.
        tile = mosaic.axis_index("tile")
        m, n = (div(tile, tiles_n), rem(tile, tiles_n)) if rows >= outputs else (rem(tile, tiles_m), div(tile, tiles_m))
        top, turned = m * config.tile_m, out_smem.transpose((1, 0))
        for offset in range(0, config.tile_n, WGMMA_ROWS):
            left = n * config.tile_n + offset
            window = pl.ds(top, config.tile_m), pl.ds(left, WGMMA_ROWS)
            if residual_ref is not None:
                plgpu.copy_gmem_to_smem(residual_ref.at[window], out_smem, loaded)
            starts = (left, left + outputs) if gate else (left,)
            if offset == 0:
                products = [pipeline.multiply(x_ref, weight_refs, top, start) for start in starts]
            pieces = (product[offset : offset + WGMMA_ROWS] for product in products)
            y = kernel.activate([terms.apply(y, top, at) for y, at in zip(pieces, starts, strict=True)], gelu, gate)
            y = plgpu.layout_cast(y, plgpu.Layout.WGMMA_TRANSPOSED)
            if residual_ref is not None:
                plgpu.barrier_wait(loaded)
                y += mosaic.load(turned, plgpu.Layout.WGMMA_TRANSPOSED)
            mosaic.store(turned, y.astype(out_smem.dtype))
            plgpu.commit_smem()
            plgpu.copy_smem_to_gmem(out_smem, out_ref.at[window])
            plgpu.wait_smem_to_gmem(0, wait_read_only=offset + WGMMA_ROWS < config.tile_n)

    if residual is not None:
        residual = mosaic.pad_to_multiples(residual.reshape(rows, -1), row_multiple, _ALIGNMENT)
    room = _SHARED_BYTES - config.tile_m * WGMMA_ROWS * jnp.dtype(out_dtype).itemsize
    params: dict[str, Any] = {"approx_math": True, "lowering_semantics": plgpu.LoweringSemantics.Lane}
    out = mosaic.launch(
        body,
        name="quantized_linear",
        interpret=interpret,
        params=params,
        out_type=jax.ShapeDtypeStruct((len(x), outputs), out_dtype),
        scratch_types=[
            _Pipeline.scratch(config, x.dtype, weights, room),
            mosaic.swizzled((config.tile_m, WGMMA_ROWS), out_dtype),
            plgpu.Barrier(),
        ],
        grid=(tiles_m * tiles_n,),
        grid_names=("tile",),
    )(x, weights, _Terms.of(x, weight, bias, config), residual)
    return out[:rows, : out_shape[-1]].reshape(out_shape)
