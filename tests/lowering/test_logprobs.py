import functools

import jax.numpy as jnp
import pytest
from jax import ShapeDtypeStruct as Shape

from pallas_kernels import token_logprobs


@pytest.mark.parametrize(("rows", "width"), [(32768, 768), (16, 1024), (1000, 1280), (4096, 1600)])
def test_the_logits_never_exist(build, rows, width):
    shapes = Shape((rows, width), jnp.float16), Shape((50304, width), jnp.float16), Shape((rows,), jnp.int32)
    text = build(functools.partial(token_logprobs, vocab_size=50257, backend="pallas"), *shapes)
    assert "custom_call @mosaic_gpu" in text
    assert "x50304xf32" not in text
