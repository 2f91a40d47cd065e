"""Matrices [out, in] of 8-bit or 4-bit integers, which `linear` and `decode_step` multiply by as they are."""

import dataclasses
from typing import Self

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from pallas_kernels.common.mosaic import pad_to_multiples

RUN = 32  # the columns that share 16 bytes of an int4 matrix, and its smallest group
GROUP_SIZES = (32, 64, 128)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Int8Matrix:
    """weight[o, i] = codes[o, i] * scales[o]. A few columns may be kept as floats instead, and have codes of 0."""

    codes: jax.Array  # [out, in], int8
    scales: jax.Array  # [out], float32
    outlier_columns: jax.Array | None = None  # [n], int32
    outliers: jax.Array | None = None  # [n, out], float16

    @classmethod
    def round(cls, weight: jax.Array, outlier_columns: jax.Array | None = None) -> Self:
        """The nearest such matrix to `weight`, with each row's largest value at 127."""
        weight, outliers = weight.astype(jnp.float32), None
        if outlier_columns is not None:
            outliers = weight[:, outlier_columns].T.astype(jnp.float16)
            weight = weight.at[:, outlier_columns].set(0)
        scales = jnp.abs(weight).max(axis=1) / 127
        codes = jnp.round(weight / jnp.where(scales > 0, scales, 1)[:, None]).astype(jnp.int8)
        return cls(codes, scales, outlier_columns, outliers)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.codes.shape

    def looked_up(self, ids: jax.Array, rows: int) -> tuple[jax.Array, jax.Array]:
        """(A float32 table of only the rows that `ids` name, the ids within it). An id outside `rows` becomes -1."""
        flat = ids.reshape(-1)
        outliers = None if self.outliers is None else self.outliers[:, flat]
        table = Int8Matrix(self.codes[flat], self.scales[flat], self.outlier_columns, outliers).dequantize(jnp.float32)
        return table, jnp.where((ids >= 0) & (ids < rows), jnp.arange(ids.size).reshape(ids.shape), -1)

    def dequantize(self, dtype: DTypeLike) -> jax.Array:
        weight = (self.codes * self.scales[:, None]).astype(dtype)
        if self.outliers is None:
            return weight
        return weight.at[:, self.outlier_columns].set(self.outliers.T.astype(dtype))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Int4Matrix:
    """weight[o, i] = code[o, i] * scales[g, o] + offsets[g, o], where g = i // group_size and a code is 0 to 15.

    In each run of 32 columns, byte j holds the code of column j in its low half and that of column j + 16 in its high.
    The last run of a row, and its last group, may be short.
    """

    pairs: jax.Array  # [out, 16 * runs], uint8
    scales: jax.Array  # [groups, out], float16
    offsets: jax.Array  # [groups, out], float16
    group_size: int = dataclasses.field(metadata={"static": True})
    columns: int = dataclasses.field(metadata={"static": True})

    @classmethod
    def pack(cls, codes: jax.Array, scales: jax.Array, offsets: jax.Array, group_size: int) -> Self:
        """From codes [out, in]."""
        runs = pad_to_multiples(codes.astype(jnp.uint8), 1, RUN).reshape(len(codes), -1, 2, RUN // 2)
        pairs = (runs[:, :, 0] | runs[:, :, 1] << 4).reshape(len(codes), -1)
        return cls(pairs, scales, offsets, group_size, codes.shape[1])

    @property
    def shape(self) -> tuple[int, ...]:
        return self.pairs.shape[0], self.columns

    @property
    def codes(self) -> jax.Array:
        """[out, runs, 32], uint8."""
        runs = self.pairs.reshape(self.shape[0], -1, 1, RUN // 2)
        return (runs >> jnp.array([[0], [4]], jnp.uint8) & 15).reshape(self.shape[0], -1, RUN)

    def in_runs(self) -> Self:
        """The same matrix, in groups of 32."""
        repeats, runs = self.group_size // RUN, -(-self.columns // RUN)
        scales, offsets = (jnp.repeat(array, repeats, axis=0)[:runs] for array in (self.scales, self.offsets))
        return dataclasses.replace(self, scales=scales, offsets=offsets, group_size=RUN)

    def dequantize(self, dtype: DTypeLike) -> jax.Array:
        runs = self.in_runs()
        scales, offsets = (array.T[..., None].astype(jnp.float32) for array in (runs.scales, runs.offsets))
        return (self.codes * scales + offsets).reshape(self.shape[0], -1)[:, : self.columns].astype(dtype)


QuantizedMatrix = Int8Matrix | Int4Matrix
type Matrix = jax.Array | QuantizedMatrix


def dequantized(matrix: Matrix, dtype: DTypeLike) -> jax.Array:
    """A quantised matrix as floats. One that is floats already stays as it is."""
    return matrix.dequantize(dtype) if isinstance(matrix, QuantizedMatrix) else matrix
