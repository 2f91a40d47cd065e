import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pallas_kernels import attention, packed_attention
from tests.parity.attention_inputs import DIMS, interpreting_only, on_a_card, operands, padded_with_nan, segments
from tests.parity.rule import LENGTHS, assert_parity, needs_attention, normal, pallas_only, seeded

pytestmark = [needs_attention, pytest.mark.triton]


def gradients_of(op):
    """The gradients under a fixed random cotangent, which float16 and bfloat16 both hold exactly."""

    def gradients(*arrays, **options):
        def cotangent(result):
            return jnp.round(normal(3, result.shape, np.float32) * 16).astype(result.dtype) / 16

        result, pull_back = jax.vjp(functools.partial(op, **options), *arrays)
        return pull_back(jax.tree.map(cotangent, result))

    return gradients


gradients = gradients_of(attention)


@pytest.mark.slow
@pytest.mark.parametrize("length", interpreting_only({129}, LENGTHS[1:]))
def test_causal(length):
    assert_parity(gradients, *operands(length), causal=True)


@pytest.mark.slow
def test_bfloat16_with_no_mask_and_grouped_heads():
    assert_parity(gradients, *operands(40, 70, heads=4, kv_heads=2, dtype=jnp.bfloat16))


@pytest.mark.slow
@pytest.mark.parametrize("dim", interpreting_only({160}, DIMS))
def test_other_dims(dim):
    assert_parity(gradients, *operands(40, dim=dim), causal=True)


def test_rows_that_are_padded_or_see_no_key():
    q_lengths, kv_lengths = np.array([70, 1, 5]), np.array([20, 130, 0])
    arrays = map(padded_with_nan, operands(70, 130, batch=3), (q_lengths, kv_lengths, kv_lengths))
    dq, dk, dv = assert_parity(gradients, *arrays, causal=True, q_lengths=q_lengths, kv_lengths=kv_lengths)
    assert all(np.isfinite(gradient).all() and not gradient[2].any() for gradient in (dq, dk, dv))
    assert not dq[0, :50].any() and not dk[0, 20:].any() and dv[0, :20].any(axis=-1).all()


def test_segments_of_a_fused_projection(few_multiprocessors):
    lengths, ids = np.array([200, 1]), segments(5, 140, 55).repeat(2, axis=0)
    qkv = padded_with_nan(normal(0, (2, 200, 4, 64), np.float16), lengths)
    assert_parity(gradients_of(packed_attention), qkv, kv_heads=1, causal=True, lengths=lengths, segment_ids=ids)


@on_a_card
@pytest.mark.parametrize(("heads", "kv_heads", "dim"), [(12, 12, 64), (9, 3, 64), (32, 8, 128), (14, 2, 160)])
def test_grouped_heads_of_a_fused_projection_in_a_sliding_window(heads, kv_heads, dim):
    qkv = normal(0, (1, 100, heads + 2 * kv_heads, dim), np.float16)
    assert_parity(gradients_of(packed_attention), qkv, kv_heads=kv_heads, window=(40, 0))


@pytest.mark.slow
def test_through_the_log_sum_exp_with_queries_past_the_last_key():
    dq, dk, _ = assert_parity(gradients, *operands(70), window=(20, 5), kv_lengths=np.array([40]), return_lse=True)
    assert dq[0, :60].any(axis=-1).all() and not dq[0, 60:].any() and not dk[0, 40:].any()


@on_a_card
@seeded
@given(st.data())
def test_any_shape_and_mask(data):
    shape = data.draw(st.tuples(st.integers(2, 200), st.integers(2, 300)))
    window = data.draw(st.tuples(*[st.none() | st.integers(1, 150)] * 2))
    lengths = [np.array([size, data.draw(st.integers(0, size))]) for size in shape]
    q, k, v = map(padded_with_nan, operands(*shape, batch=2), (*lengths, lengths[1]))
    assert_parity(gradients, q, k, v, window=window, q_lengths=lengths[0], kv_lengths=lengths[1])


@on_a_card
@pytest.mark.parametrize(("dim", "length", "causal"), [(64, 3000, True), (128, 3000, True), (128, 4096, False)])
def test_long_rows_which_take_other_tiles(dim, length, causal):
    arrays = operands(length, batch=2, heads=4, kv_heads=2, dim=dim)
    options = dict(causal=causal, kv_lengths=np.array([length, 2111]))
    assert_parity(attention, *arrays, **options)
    first = assert_parity(gradients, *arrays, **options)
    again = assert_parity(gradients, *arrays, **options)
    assert all(map(np.array_equal, first, again))


def mapped(q, k, v, **options):
    """Two sets of queries against the same keys."""
    return jax.vmap(lambda q: attention(q, k, v, **options))(jnp.stack([q, -q]))


def checkpointed(q, k, v, **options):
    return jax.checkpoint(functools.partial(attention, **options))(q, k, v)


def sharded(q, k, v, **options):
    mesh, rows = jax.sharding.Mesh(jax.devices()[:1], "rows"), jax.P("rows")
    return jax.shard_map(functools.partial(attention, **options), mesh=mesh, in_specs=rows, out_specs=rows)(q, k, v)


@pytest.mark.slow
@pytest.mark.parametrize("op", [mapped, sharded, checkpointed])
def test_under_transformations(op, kernels):
    if op is checkpointed and kernels == "interpret":
        pytest.skip("the interpreter cannot run under jax.checkpoint")
    assert_parity(gradients_of(op), *operands(40), causal=True)


@pallas_only
def test_a_named_back_end_refuses_the_gradient_of_fp8(kernels):
    arrays = [array.astype(jnp.float8_e4m3fn) for array in operands(8)]
    with pytest.raises(ValueError, match="backward kernel takes float16 or bfloat16"):
        jax.eval_shape(functools.partial(gradients, backend=kernels), *arrays)
