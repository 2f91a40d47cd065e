import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pallas_kernels import attention, packed_attention
from tests.parity.rule import KERNELS, LENGTHS, assert_parity, needs_attention, normal, seeded

pytestmark = needs_attention


def operands(q_length, kv_length=None, *, batch=1, heads=1, kv_heads=None, dim=64, dtype=np.float16, scale=1.0):
    kv_shape = (batch, kv_length or q_length, kv_heads or heads, dim)
    q = normal(0, (batch, q_length, heads, dim), dtype, scale)
    return q, normal(1, kv_shape, dtype, scale), normal(2, kv_shape, dtype)


def padded_with_nan(array, lengths):
    return jnp.where((np.arange(array.shape[1]) < np.asarray(lengths)[:, None])[..., None, None], array, jnp.nan)


@pytest.mark.parametrize("length", LENGTHS)
def test_causal(length):
    assert_parity(attention, *operands(length), causal=True)


def test_bfloat16_with_no_mask():
    assert_parity(attention, *operands(129, heads=2, dtype=jnp.bfloat16))


def test_scores_as_large_as_gpt2s():
    q, k, v = operands(192, scale=8)
    assert np.abs(np.einsum("qd,kd->qk", q[0, :, 0], k[0, :, 0], dtype=np.float32)).max() / 8 > 250
    assert_parity(attention, q, k, v, causal=True)


def test_ragged_rows_with_nan_in_their_padding():
    lengths = np.array([192, 129, 1, 0])
    arrays = [padded_with_nan(array, lengths) for array in operands(192, batch=4)]
    got = assert_parity(attention, *arrays, causal=True, kv_lengths=lengths)
    assert not np.asarray(got)[np.arange(192) >= lengths[:, None]].any()


def test_queries_that_continue_a_cache_or_see_no_key():
    q_lengths, kv_lengths = np.array([70, 3, 70]), np.array([300, 130, 20])
    q, k, v = operands(70, 320, batch=3)
    arrays = padded_with_nan(q, q_lengths), padded_with_nan(k, kv_lengths), padded_with_nan(v, kv_lengths)
    got = assert_parity(attention, *arrays, causal=True, q_lengths=q_lengths, kv_lengths=kv_lengths)
    assert not got[2, :50].any() and got[2, 50:].any(axis=-1).all()


def test_a_window_never_reads_dead_blocks():
    q, k, v = operands(64, 640)
    # A block that was loaded and only masked would turn these into NaN. The reference does, so it gets clean values.
    got = attention(q, k, v.at[:, :384].set(jnp.nan), window=(128, 0), backend=KERNELS)
    np.testing.assert_array_equal(got, assert_parity(attention, q, k, v, window=(128, 0)))


@pytest.mark.parametrize(("dim", "heads", "kv_heads"), [(40, 2, 1), (128, 4, 2), (192, 1, 1), (256, 1, 1)])
def test_other_dims_and_shared_heads(dim, heads, kv_heads):
    assert_parity(attention, *operands(129, heads=heads, kv_heads=kv_heads, dim=dim), causal=True)


def test_from_a_fused_projection():
    lengths = np.array([130, 7])
    qkv = padded_with_nan(normal(0, (2, 130, 9, 64), np.float16), lengths)
    assert_parity(packed_attention, qkv, causal=True, lengths=lengths)


def test_blocks_that_take_several_tiles(few_multiprocessors):
    assert_parity(attention, *operands(300, batch=2, heads=2), causal=True, kv_lengths=np.array([300, 150]))


@seeded
@given(st.data())
def test_any_shape_and_mask(data):
    shape = data.draw(st.tuples(st.integers(1, 200), st.integers(1, 300)))
    window = data.draw(st.tuples(*[st.none() | st.integers(0, 150)] * 2))
    lengths = [np.array([size, data.draw(st.integers(0, size))]) for size in shape]
    q, k, v = map(padded_with_nan, operands(*shape, batch=2), (*lengths, lengths[1]))
    assert_parity(attention, q, k, v, window=window, q_lengths=lengths[0], kv_lengths=lengths[1])


def test_the_reference_is_jaxs_attention():
    q, k, v = operands(40, heads=4, kv_heads=2, dtype=np.float32)
    with jax.default_matmul_precision("highest"):
        expected = jax.nn.dot_product_attention(q, k, v, local_window_size=(9, 3), implementation="xla")
    np.testing.assert_allclose(attention(q, k, v, window=(9, 3), backend="reference"), expected, atol=1e-5)


def test_gradients():
    def gradients(q, k, v, backend):
        op = functools.partial(attention, causal=True, backend=backend)
        return jax.grad(lambda *arrays: jnp.square(op(*arrays)).sum(), argnums=(0, 1, 2))(q, k, v)

    assert_parity(gradients, *operands(40))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (dict(window=5), r"window must be \(left, right\)"),
        (dict(kv_lengths=[1, 2]), r"lengths must have shape \(1,\)"),
        (dict(backend="pallas"), "takes float16 or bfloat16, not float32"),
    ],
)
def test_bad_arguments_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        attention(*operands(8, dtype=np.float32), **options)
