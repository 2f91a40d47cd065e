import jax.numpy as jnp
import pytest
from jax import ShapeDtypeStruct as Shape

from pallas_kernels import gelu, residual_add, softmax


@pytest.mark.parametrize(
    ("rows", "width", "dtype"),
    [
        (1024, 768, jnp.float16),
        (1024, 1024, jnp.bfloat16),
        (1, 1280, jnp.float16),
        (6, 1600, jnp.float32),
        (1024, 6400, jnp.float16),
        (3, 1, jnp.float16),
        (4, 50257, jnp.float32),
    ],
)
def test_each_op_is_a_kernel(build, rows, width, dtype):
    def ops(x, stream):
        return gelu(x, backend="pallas"), residual_add(x, stream, backend="pallas"), softmax(x, backend="pallas")

    text = build(ops, Shape((rows, width), dtype), Shape((rows, width), jnp.float32))
    assert text.count("custom_call @mosaic_gpu") == 3
