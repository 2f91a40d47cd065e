"""The ops of a Llama block, at the shapes of SmolLM2 135M and Llama 3.2 1B."""

import jax.numpy as jnp
import pytest
from jax import ShapeDtypeStruct as Shape

from pallas_kernels import linear, rms_norm, rope
from pallas_kernels.common.backend import Preferred


@pytest.mark.parametrize(
    ("width", "hidden", "heads", "kv_heads"),
    [(576, 1536, 9, 3), pytest.param(2048, 8192, 32, 8, marks=pytest.mark.slow)],
)
@pytest.mark.parametrize(("rows", "kernels"), [(1, 5), (32, 3), pytest.param(4096, 5, marks=pytest.mark.slow)])
def test_each_op_is_one_kernel_unless_xlas_matmul_is_faster(build, rows, kernels, width, hidden, heads, kv_heads):
    def block(x, positions, scale, frequencies, qkv, up, down):
        best = {"backend": Preferred("pallas")}
        normed = rms_norm(x, scale, out_dtype=qkv.dtype, **best)
        fused = linear(normed, qkv, **best).reshape(rows, 1, -1, 64)
        rotated = rope(fused, positions, frequencies, heads=heads + kv_heads, **best)
        return rotated, linear(linear(normed, up, gate="silu", **best), down, residual=x, **best)

    matrices = (64 * (heads + 2 * kv_heads), width), (2 * hidden, width), (width, hidden)
    vectors = Shape((width,), jnp.float32), Shape((32,), jnp.float32)
    inputs = Shape((rows, 1, width), jnp.float32), Shape((rows, 1), jnp.int32)
    text = build(block, *inputs, *vectors, *(Shape(shape, jnp.float16) for shape in matrices))
    assert text.count("custom_call @mosaic_gpu") == kernels and "stablehlo.pad" not in text
