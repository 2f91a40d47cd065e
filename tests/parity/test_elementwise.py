import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pallas_kernels import gelu, residual_add, softmax
from tests.parity.rule import assert_parity, normal

DTYPES = [np.float32, np.float16, jnp.bfloat16]
CASES = [(1, np.float32), (127, np.float16), (129, jnp.bfloat16), (192, np.float16), (1023, np.float32)]


@pytest.mark.parametrize(("length", "dtype"), CASES)
def test_gelu(length, dtype):
    assert_parity(gelu, normal(0, (3, length), dtype, 2))


def test_gelu_is_the_tanh_formula():
    x = np.linspace(-6, 6, 101)
    expected = x / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3)))
    np.testing.assert_allclose(gelu(jnp.asarray(x), backend="reference"), expected, atol=1e-6)


def test_gelu_far_from_zero():
    x = jnp.array([-60000, -300, -12, 0, 12, 300, 60000], np.float16)
    np.testing.assert_array_equal(assert_parity(gelu, x), np.maximum(x, 0))


@pytest.mark.parametrize(("length", "dtype"), CASES)
def test_residual_add_into_a_float32_stream(length, dtype):
    assert_parity(residual_add, normal(0, (3, length), dtype), normal(1, (3, length), np.float32, 1000))


@pytest.mark.parametrize(("length", "dtype"), [*CASES, (9000, np.float32)])
def test_softmax_of_large_scores_with_a_fully_masked_row(length, dtype):
    x = (normal(0, (4, length), dtype, 3) + 280).at[1].set(-jnp.inf).at[2, : length // 2].set(-jnp.inf)
    got = assert_parity(softmax, x)
    assert not got[1].any()


@pytest.mark.slow
@settings(max_examples=3, deadline=None, derandomize=True, database=None)
@given(rows=st.lists(st.integers(1, 3), max_size=2), width=st.integers(2, 2500), dtype=st.sampled_from(DTYPES))
def test_any_shape(rows, width, dtype):
    x, y = (normal(seed, (*rows, width), dtype, 2) for seed in range(2))
    assert_parity(gelu, x)
    assert_parity(residual_add, x, y)
    assert_parity(softmax, jnp.where(y > 1, -jnp.inf, x))


def test_bad_arguments_are_named():
    with pytest.raises(ValueError, match="x must be an array of floats, got int32"):
        gelu(jnp.arange(3))
    with pytest.raises(ValueError, match=r"residual \(2,\) must have the shape of x \(3,\)"):
        residual_add(jnp.zeros(3), jnp.zeros(2))
    with pytest.raises(ValueError, match="at least one axis"):
        softmax(jnp.zeros(()))
