import jax
import jax.numpy as jnp
import pytest
from jax import ShapeDtypeStruct as Shape

from pallas_kernels import QuantizedCache, decode_attention


@pytest.mark.parametrize(
    ("batch", "group", "dim", "page_size", "bits"),
    [(64, 1, 192, 16, 16), (1, 8, 96, None, 16), (64, 128, 256, 256, 16), (1, 2, 256, 32, 8), (64, 1, 64, None, 4)],
)
def test_long_caches_have_a_kernel(build, batch, group, dim, page_size, bits):
    def step(qkv, keys, values, lengths, table):
        return decode_attention(qkv, keys, values, lengths, page_table=table, backend="pallas")

    cache = Shape((2, 1000, 8, page_size, dim) if page_size else (2, batch, 8, 32768, dim), jnp.bfloat16)
    if bits < 16:
        cache = jax.eval_shape(lambda floats: QuantizedCache.of(floats, bits=bits), cache)
    table = page_size and Shape((batch, 32768 // page_size), jnp.int32)
    qkv = Shape((batch, 8 * (group + 2), dim), jnp.bfloat16)
    assert build(step, qkv, cache, cache, Shape((batch,), jnp.int32), table).count("custom_call @mosaic_gpu") == 1
