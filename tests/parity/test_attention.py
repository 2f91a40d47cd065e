import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pallas_kernels import attention, packed_attention
from pallas_kernels.ops.attention import reference
from tests.parity.attention_inputs import DIMS, interpreting_only, operands, padded_with_nan, segments
from tests.parity.rule import LENGTHS, assert_parity, needs_attention, normal, pallas_only, seeded

pytestmark = [needs_attention, pytest.mark.triton]


@pytest.mark.parametrize("length", [*LENGTHS[:-1], pytest.param(LENGTHS[-1], marks=pytest.mark.slow)])
def test_causal(length):
    assert_parity(attention, *operands(length), causal=True)


def test_bfloat16_with_padded_keys_and_no_padded_query():
    got = assert_parity(attention, *operands(129, heads=2, dtype=jnp.bfloat16), kv_lengths=np.array([100]))
    assert got.any(axis=-1).all()


@pytest.mark.parametrize(("queries", "window"), [(11, None), (12, None), (13, None), (12, (8, 2))])
def test_with_no_causal_mask_kv_lengths_mask_no_query(queries, window):
    (q, k, v), lengths = operands(queries, 12, batch=2, heads=4, kv_heads=2, dtype=np.float32), np.array([5, 12])
    with jax.default_matmul_precision("highest"):
        expected = jax.nn.dot_product_attention(q, k, v, key_value_seq_lengths=lengths, local_window_size=window)
    got = attention(q, k, v, kv_lengths=lengths, window=window, backend="reference")
    np.testing.assert_allclose(got, expected, atol=1e-5)


def test_a_window_wider_than_int32_hides_nothing():
    op = functools.partial(attention, *operands(11, 12, batch=2, heads=4, kv_heads=2), backend="reference")
    np.testing.assert_array_equal(op(window=(2**40, 2**31 - 1)), op())


def test_the_reference_holds_only_a_block_of_a_long_rows_scores(monkeypatch):
    def step(q, k, v):
        ids = jnp.arange(q.shape[1])[None] // 9
        op = functools.partial(attention, causal=True, segment_ids=ids, return_lse=True, backend="reference")
        result, pull_back = jax.vjp(op, q, k, v)
        return result, pull_back(result)

    long = [jax.ShapeDtypeStruct((1, 131072, heads, 64), np.float32) for heads in (9, 3, 3)]
    assert jax.jit(step).lower(*long).compile().memory_analysis().temp_size_in_bytes < 8 * 2**30  # all are 576 GiB

    arrays = operands(23, heads=2, kv_heads=1, dtype=np.float32)
    whole = jax.jit(step)(*arrays)
    monkeypatch.setattr(reference, "_MOST_SCORES", 2 * 23 * 5)
    with jax.default_matmul_precision("highest"):  # any other setting makes jit trace again
        assert "scan" in str(jax.make_jaxpr(step)(*arrays))
        jax.tree.map(functools.partial(np.testing.assert_allclose, atol=1e-4), jax.jit(step)(*arrays), whole)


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


def test_a_window_never_reads_dead_blocks(kernels):
    q, k, v = operands(64, 640)
    # A block that was loaded and only masked would turn these into NaN. The reference does, so it gets clean values.
    got = attention(q, k, v.at[:, :384].set(jnp.nan), window=(128, 0), backend=kernels)
    np.testing.assert_array_equal(got, assert_parity(attention, q, k, v, window=(128, 0)))


def test_segments_never_read_dead_blocks(kernels):
    (q, k, v), ids = operands(512), segments(256, 256)
    got = attention(q, k, v.at[:, :256].set(jnp.nan), segment_ids=ids, backend=kernels)
    np.testing.assert_array_equal(got[:, 256:], assert_parity(attention, q, k, v, segment_ids=ids)[:, 256:])


def test_segments_in_any_order():
    ids = np.random.default_rng(0).integers(-1, 2, (1, 150))
    assert_parity(attention, *operands(150), causal=True, segment_ids=ids)


@pytest.mark.parametrize("dim", interpreting_only({40, 128, 192, 256}, DIMS))
def test_other_dims_and_shared_heads(dim):
    assert_parity(attention, *operands(65, 129, heads=2, kv_heads=1, dim=dim), causal=True)


def test_the_log_sum_exp():
    q_lengths, kv_lengths = np.array([70, 3]), np.array([20, 130])
    options = dict(causal=True, q_lengths=q_lengths, kv_lengths=kv_lengths, return_lse=True)
    _, lse = assert_parity(attention, *operands(70, 130, batch=2, heads=2), kernel_dtype=np.float16, **options)
    assert np.isneginf(lse[0, :, :50]).all() and np.isfinite(lse[0, :, 50:]).all() and np.isneginf(lse[1, :, 3:]).all()


def test_a_float32_result():
    assert_parity(attention, *operands(70), out_dtype=np.float32, kernel_dtype=np.float16)


@pallas_only
@pytest.mark.parametrize("dim", interpreting_only({128}, [64, 128, 256]))
def test_fp8_with_scales(dim):
    fp8, lengths = jnp.float8_e4m3fn, np.array([150, 33])
    q, k, v = (padded_with_nan(a, lengths).astype(fp8) for a in operands(150, batch=2, heads=2, kv_heads=1, dim=dim))
    scales = dict(q_scale=np.array([[0.5, 1], [1.5, 2]]), k_scale=0.75, v_scale=np.array([[3], [0.25]]))
    options = dict(causal=True, kv_lengths=lengths, out_dtype=jnp.bfloat16, **scales)
    got = assert_parity(attention, q, k, v, kernel_dtype=fp8, **options).astype(np.float32)

    # The rule is loose for a type this coarse. Rounding the weights to three bits should cost under 3% on average.
    q, k, v = (a.astype(np.float32) for a in (q, k, v))
    real = q * scales["q_scale"][:, None, :, None], k * 0.75, v * scales["v_scale"][:, None, :, None]
    truth = attention(*real, causal=True, kv_lengths=lengths, backend="reference")
    assert all(np.linalg.norm(got[row] - truth[row]) < 0.03 * np.linalg.norm(truth[row]) for row in range(2))


def test_from_a_fused_projection():
    lengths = np.array([130, 7])
    qkv = padded_with_nan(normal(0, (2, 130, 9, 64), np.float16), lengths)
    assert_parity(packed_attention, qkv, causal=True, lengths=lengths)


def test_a_fused_projection_is_queries_then_keys_then_values():
    q, k, v = operands(12, batch=2, heads=4, kv_heads=2, dtype=np.float32)
    qkv = jnp.concatenate([q, k, v], axis=2)
    np.testing.assert_allclose(packed_attention(qkv, kv_heads=2), attention(q, k, v), atol=1e-6)
    for kv_heads in (None, 0, 3, 4):
        with pytest.raises(ValueError, match=r"qkv must be \[batch, length, .*heads.*, dim\], got \(2, 12, 8, 64\)"):
            packed_attention(qkv, kv_heads=kv_heads)


@pytest.mark.slow
def test_a_chunk_of_a_prompt_against_a_long_cache_and_a_sliding_window():
    q, k, v = operands(24, 131072, heads=2, kv_heads=1, dim=128)
    assert_parity(attention, q, k, v, window=(200, 0), kv_lengths=np.array([131000]))


def test_blocks_that_take_several_tiles(few_multiprocessors):
    assert_parity(attention, *operands(300, batch=2, heads=2), causal=True, kv_lengths=np.array([300, 150]))


@seeded
@given(st.data())
@pytest.mark.slow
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


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (dict(window=5), r"window must be \(left, right\)"),
        (dict(window=(2.5, 0)), "each None or an integer"),
        (dict(kv_lengths=[1, 2]), r"kv_lengths must have shape \(1,\)"),
        (dict(backend="pallas"), "float16 or bfloat16, not float32"),
        (dict(segment_ids=[[0, 1]]), r"segment_ids \(1, 2\) must be"),
        (dict(v_scale=[1.0, 2.0]), r"v_scale must be a scalar or \[batch, heads\]"),
    ],
)
def test_bad_arguments_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        attention(*operands(8, dtype=np.float32), **options)
