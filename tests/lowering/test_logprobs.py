import functools

import jax
import jax.numpy as jnp
import pytest
from jax import ShapeDtypeStruct as Shape

from pallas_kernels import cross_entropy, greedy_token, token_logprobs


@pytest.mark.parametrize(("rows", "width"), [(32768, 768), (16, 1024), (4096, 1600)])
def test_the_logits_never_exist(build, rows, width):
    shapes = Shape((rows, width), jnp.float16), Shape((50304, width), jnp.float16), Shape((rows,), jnp.int32)
    text = build(functools.partial(token_logprobs, vocab_size=50257, backend="pallas"), *shapes)
    assert "custom_call @mosaic_gpu" in text
    assert "x50304xf32" not in text


@pytest.mark.slow
@pytest.mark.parametrize(("width", "vocab_size"), [(576, 49152), (2048, 128256), (4096, 152064)])
def test_llamas_heads(build, width, vocab_size):
    def heads(hidden, head, targets):
        loss = jax.grad(functools.partial(cross_entropy, backend="pallas"), (0, 1))(hidden, head, targets)
        token = greedy_token(hidden[:32], head, backend="pallas")
        return loss, token, token_logprobs(hidden, head, targets, backend="pallas")

    shapes = Shape((8192, width), jnp.float16), Shape((vocab_size, width), jnp.float16), Shape((8192,), jnp.int32)
    assert build(heads, *shapes).count("custom_call @mosaic_gpu") == 5  # of which the loss has three
