"""Pallas GPU kernels for transformers. Every op takes `backend=` and has a pure jax.numpy reference."""

from pallas_kernels.common.quantized import Int4Matrix, Int8Matrix
from pallas_kernels.ops.attention.api import attention, packed_attention
from pallas_kernels.ops.decode_attention import QuantizedCache
from pallas_kernels.ops.decode_attention.api import decode_attention
from pallas_kernels.ops.decode_step import decode_step
from pallas_kernels.ops.elementwise.api import gelu, residual_add, softmax
from pallas_kernels.ops.embedding.api import embed
from pallas_kernels.ops.linear.api import linear, mlp
from pallas_kernels.ops.logprobs.api import cross_entropy, greedy_token, token_logprobs
from pallas_kernels.ops.norm.api import layer_norm, rms_norm
from pallas_kernels.ops.paged_attention.api import paged_attention, write_pages
from pallas_kernels.ops.rope.api import rope
from pallas_kernels.ops.sampling.api import sample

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
    "paged_attention",
    "residual_add",
    "rms_norm",
    "rope",
    "sample",
    "softmax",
    "token_logprobs",
    "write_pages",
]
