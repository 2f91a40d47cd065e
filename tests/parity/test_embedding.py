import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels import embed
from tests.parity.rule import assert_parity, normal


@pytest.mark.parametrize(("width", "dtype"), [(768, np.float16), (1600, np.float16), (64, np.float32)])
def test_parity_and_nan_for_an_index_outside_its_table(width, dtype):
    tokens, positions = jnp.array([[0, 99, 7], [100, -1, 7]]), jnp.array([[0, 15, 3], [0, 0, 16]])
    tables = normal(0, (128, width), dtype), normal(1, (16, width), dtype)
    got = assert_parity(embed, tokens, positions, *tables, vocab_size=100)
    np.testing.assert_array_equal(got[0, 1], tables[0][99].astype(np.float32) + tables[1][15])
    assert np.isnan(got[1]).all()


def test_with_no_position_table():
    def both(table, backend):
        out, pull_back = jax.vjp(lambda table: embed(jnp.array([3, 3, 8]), None, table, None, backend=backend), table)
        return out, *pull_back(jnp.ones_like(out))

    table = normal(0, (8, 576), np.float16)
    out, gradient = assert_parity(both, table)
    np.testing.assert_array_equal(out, [table[3], table[3], np.full(576, np.nan)])
    np.testing.assert_array_equal(gradient[:, 0], 2 * (np.arange(8) == 3))


def test_a_frequent_tokens_gradient_is_summed_in_float32():
    zeros, table = jnp.zeros(3000, int), normal(0, (2, 64), np.float16)
    gradient = jax.grad(lambda table: embed(zeros, zeros + 1, table, table, backend="reference").sum())(table)
    np.testing.assert_array_equal(gradient, 3000)  # adding 1 in float16 stops at 2,048


def test_parity_of_gradients_whose_rows_differ_greatly_in_size():
    def gradients(cotangent, *tables, backend):
        return jax.vjp(lambda *tables: embed(tokens, positions, *tables, backend=backend), *tables)[1](cotangent)

    tokens, positions, sizes = jnp.arange(12) % 3, jnp.arange(12) // 2, np.float32([1e-20, 1, 1e20])
    cotangent, table = normal(0, (12, 64), np.float32) * sizes[np.asarray(tokens), None], normal(1, (8, 64), np.float32)
    got, _ = assert_parity(gradients, cotangent, table, table)
    np.testing.assert_allclose(got[:3] / sizes[:, None], cotangent.reshape(4, 3, 64).sum(0) / sizes[:, None], atol=1e-6)
    assert not got[3:].any()
