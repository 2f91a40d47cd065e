"""Pallas GPU kernels for transformers. Every op takes `backend=` and has a pure jax.numpy reference."""

from pallas_kernels.attention import attention, packed_attention
from pallas_kernels.decode_attention import QuantizedCache, decode_attention
from pallas_kernels.decode_step import decode_step
from pallas_kernels.elementwise import gelu, residual_add, softmax
from pallas_kernels.embedding import embed
from pallas_kernels.linear import linear, mlp
from pallas_kernels.logprobs import cross_entropy, greedy_token, token_logprobs
from pallas_kernels.norm import layer_norm, rms_norm
from pallas_kernels.packed import Int4Matrix, Int8Matrix
from pallas_kernels.sampling import sample

__all__ = [
    "Int4Matrix",
    "Int8Matrix",
    "QuantizedCache",
    "attention",
    "cross_entropy",
    "decode_attention",
    "decode_step",
    "embed",
    "gelu",
    "greedy_token",
    "layer_norm",
    "linear",
    "mlp",
    "packed_attention",
    "residual_add",
    "rms_norm",
    "sample",
    "softmax",
    "token_logprobs",
]
