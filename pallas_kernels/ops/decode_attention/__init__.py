"""Attention for one new token a row, against a cache that it extends."""

from pallas_kernels.ops.decode_attention.quantized import Cache, QuantizedCache

__all__ = ["Cache", "QuantizedCache"]
