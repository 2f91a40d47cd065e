import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pallas_kernels import layer_norm
from tests.parity.rule import LENGTHS, assert_parity, normal, seeded


def parameters(width):
    return 1 + normal(1, width, np.float32, 0.2), normal(2, width, np.float32, 0.2)


@pytest.mark.parametrize("width", [*LENGTHS, 1600, 4100])
def test_any_width(width):
    assert_parity(layer_norm, normal(0, (4, width), np.float32), *parameters(width))


@pytest.mark.parametrize("dtype", [np.float16, jnp.bfloat16])
def test_a_stream_with_gpt2s_outliers(dtype):
    x = normal(0, (2, 3, 768), np.float32, 3).at[..., 447].set(3066)
    assert_parity(layer_norm, x, *parameters(768), out_dtype=dtype)


def test_a_mean_far_larger_than_the_spread():
    assert_parity(layer_norm, 1024 + jnp.round(normal(0, (4, 256), np.float32, 4)) / 4, *parameters(256))


def test_fused_residual():
    x, stream = normal(0, (6, 1600), np.float16), normal(3, (6, 1600), np.float32, 100)
    _, total = assert_parity(layer_norm, x, *parameters(1600), residual=stream)
    np.testing.assert_array_equal(total, x + stream)


def test_nan_stays_in_its_row():
    got = assert_parity(layer_norm, normal(0, (4, 96), np.float16).at[1, 5].set(jnp.nan), *parameters(96))
    np.testing.assert_array_equal(np.isnan(got).any(1), [False, True, False, False])


@seeded
@given(rows=st.integers(1, 9), width=st.integers(2, 2500), dtype=st.sampled_from([np.float16, jnp.bfloat16]))
def test_any_shape(rows, width, dtype):
    assert_parity(layer_norm, normal(0, (rows, width), dtype), *parameters(width), epsilon=1e-3)


def test_gradients():
    def gradients(*arrays, backend):
        return jax.grad(lambda *a: jnp.sin(layer_norm(*a, backend=backend)).sum(), argnums=(0, 1, 2))(*arrays)

    assert_parity(gradients, normal(0, (4, 96), np.float16), *parameters(96))
