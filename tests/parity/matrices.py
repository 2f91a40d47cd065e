"""Quantised matrices, built by NumPy from their definitions."""

import jax
import numpy as np

from pallas_kernels import Int4Matrix, Int8Matrix


def quantized(weight, kind):
    """(A matrix near `weight`, the float32 weights that it stands for). A kind is "int8", "head" or "int4/GROUP"."""
    weight = np.array(weight, np.float32)
    if kind.startswith("int4"):
        size, inputs = int(kind[5:]), weight.shape[1]
        starts, groups = np.arange(0, inputs, size), np.arange(inputs) // size
        offsets = np.minimum.reduceat(weight, starts, axis=1).astype(np.float16)
        scales = ((np.maximum.reduceat(weight, starts, axis=1) - offsets) / 15).astype(np.float16)
        codes = np.round((weight - offsets[:, groups]) / scales[:, groups]).clip(0, 15)
        runs = np.pad(codes, ((0, 0), (0, -inputs % 32))).astype(np.uint8).reshape(len(codes), -1, 2, 16)
        matrix = Int4Matrix(
            (runs[:, :, 0] + 16 * runs[:, :, 1]).reshape(len(codes), -1), scales.T, offsets.T, size, inputs
        )
        return jax.device_put(matrix), codes * scales[:, groups] + offsets[:, groups]
    columns = np.array([0, 3, 17, 18, 33, 40, 62, weight.shape[1] - 1], np.int32) if kind == "head" else np.arange(0)
    outliers, weight[:, columns] = weight[:, columns].astype(np.float16), 0
    scales = np.maximum(np.abs(weight).max(1) / 127, 1e-9)
    codes = np.round(weight / scales[:, None])
    meant = codes * scales[:, None]
    meant[:, columns] = outliers
    apart = (columns, outliers.T) if kind == "head" else ()
    return jax.device_put(Int8Matrix(codes.astype(np.int8), scales, *apart)), meant
