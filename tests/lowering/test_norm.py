import jax
import jax.numpy as jnp
import pytest
from jax import ShapeDtypeStruct as Shape

from pallas_kernels import layer_norm, rms_norm


@pytest.mark.parametrize(
    ("norm", "rows", "width"),
    [(layer_norm, 32768, 768), (layer_norm, 1024, 1600), (layer_norm, 3, 1023), (rms_norm, 1024, 8192)],
)
def test_a_checkpointed_norm_has_a_kernel_each_way(build, norm, rows, width):
    @jax.checkpoint
    def loss(x, stream, parameters):
        out, total = norm(x, *parameters, residual=stream, backend="pallas")
        return (out * total).sum()

    parameters = [Shape((width,), jnp.float32)] * (1 + (norm is layer_norm))
    arrays = Shape((rows, width), jnp.float16), Shape((rows, width), jnp.float32), parameters
    assert build(jax.grad(loss, argnums=(0, 1, 2)), *arrays).count("custom_call @mosaic_gpu") == 2
