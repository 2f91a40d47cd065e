"""How the dense kernel takes packed weights: they stream in as they are, and each slice is dequantised in registers."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from pallas_kernels import mosaic
from pallas_kernels.mosaic import PER_COLUMN, PER_ROW, TILE, Ref, along_columns, along_rows
from pallas_kernels.packed import RUN, Int4Matrix, Int8Matrix, Matrix

DEPTH = 64  # columns in a slice of packed weights
_RUNS = DEPTH // RUN


def streams(weight: Matrix) -> list[jax.Array]:
    """The arrays that TMA takes slices of: floats or int8 codes, or else int4's pairs, scales and offsets."""
    if isinstance(weight, Int4Matrix):
        runs = weight.in_runs()
        grids = (mosaic.pad_to_multiples(array, _RUNS, 64) for array in (runs.scales, runs.offsets))
        return [mosaic.pad_to_multiples(runs.pairs, 64, DEPTH // 2), *grids]
    return [mosaic.pad_to_multiples(weight.codes if isinstance(weight, Int8Matrix) else weight, 64, 64)]


def buffers(streams: Sequence[jax.Array], stages: int, tile_n: int, tile_k: int) -> list[Any]:
    """The types of the shared memory that the slices arrive in."""
    if len(streams) == 1:
        return [mosaic.swizzled((stages, tile_n, tile_k), streams[0].dtype)]
    grids = (plgpu.SMEM((stages, _RUNS, tile_n), array.dtype) for array in streams[1:])
    return [mosaic.swizzled((stages, tile_n, tile_k // 2), streams[0].dtype), *grids]


def slices(streams: Sequence[Ref], buffers: Sequence[Ref], left: jax.Array, k: jax.Array) -> list[Ref]:
    """Slice `k` of the weights of the outputs from `left` on."""
    _, tile_n, depth = buffers[0].shape
    outputs = pl.ds(left, tile_n)
    grids = (ref.at[pl.ds(k * _RUNS, _RUNS), outputs] for ref in streams[1:])
    return [streams[0].at[outputs, pl.ds(k * depth, depth)], *grids]


def dequantize(slices: Sequence[Ref], dtype: DTypeLike) -> jax.Array:
    """[tile_n, 64]. int8 codes are exact in any 16-bit float, so their scales wait for `RowTerms`."""
    codes, *grids = slices
    loaded = plgpu.load(codes, layout=TILE, optimized=False)
    if not grids:
        return loaded.astype(dtype)
    parts, shape = [], (codes.shape[0], RUN // 2)
    for run in range(_RUNS):
        pairs = loaded[:, run * shape[1] : (run + 1) * shape[1]].astype(jnp.int32)
        scales, offsets = (along_rows(mosaic.load(grid.at[run], PER_ROW), shape) for grid in grids)
        parts += [(_as_float(half) * scales + offsets).astype(dtype) for half in (pairs & 15, pairs >> 4)]
    return jnp.concatenate(parts, axis=1)


def _as_float(code: jax.Array) -> jax.Array:
    """In the low bits of the float 2 ** 23, a code adds itself. The conversion instruction is slower."""
    return jax.lax.bitcast_convert_type(code | 0x4B000000, jnp.float32) - 2.0**23


class RowTerms(NamedTuple):
    """What an int8 matrix leaves to the epilogue."""

    scales: Ref  # [out]
    outliers: Ref | None  # [n, out]
    inputs: Ref | None  # [n, rows]: the columns of x that they multiply

    @classmethod
    def of(cls, weight: Matrix, x: jax.Array, tile_m: int, tile_n: int) -> "RowTerms | None":
        if not isinstance(weight, Int8Matrix):
            return None
        scales = mosaic.pad_to_multiples(weight.scales, tile_n)
        if weight.outliers is None:
            return cls(scales, None, None)
        inputs = mosaic.pad_to_multiples(x[:, weight.outlier_columns].T, 1, tile_m)
        return cls(scales, mosaic.pad_to_multiples(weight.outliers, 1, tile_n), inputs)

    def apply(self, y: jax.Array, top: jax.Array, left: jax.Array) -> jax.Array:
        """The product of the codes, for the piece at (top, left) -> that of the weights."""

        def per_output(ref: Ref) -> jax.Array:
            return along_columns(mosaic.load(ref.at[pl.ds(left, y.shape[1])], PER_COLUMN), y.shape)

        y *= per_output(self.scales)
        if self.outliers is not None and self.inputs is not None:
            for index in range(self.outliers.shape[0]):
                x = mosaic.load(self.inputs.at[index, pl.ds(top, y.shape[0])], PER_ROW)
                y += along_rows(x, y.shape) * per_output(self.outliers.at[index])
        return y
