import jax
import jax.numpy as jnp
import pytest
from jax import ShapeDtypeStruct as Shape

from pallas_kernels import sample


@pytest.mark.parametrize(
    ("batch", "vocab", "rules"),
    [
        (1, 50257, ["top_p"]),
        (32, 50257, ["temperature", "top_k", "top_p", "min_p"]),
        (2, 57344, []),
        (32, 152064, ["temperature", "top_k", "top_p"]),
        (3, 50, ["min_p"]),
    ],
)
def test_sampling_is_one_kernel_and_no_sort(build, batch, vocab, rules):
    numbers = {name: Shape((batch,), jnp.int32 if name == "top_k" else jnp.float32) for name in rules}
    shapes = Shape((batch, vocab), jnp.float32), Shape((batch,), jax.random.key(0).dtype), numbers
    text = build(lambda logits, keys, numbers: sample(logits, keys, **numbers, backend="pallas"), *shapes)
    assert text.count("custom_call @mosaic_gpu") == 1
    assert "stablehlo.sort" not in text
