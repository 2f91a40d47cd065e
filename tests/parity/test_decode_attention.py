import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pallas_kernels import decode_attention
from pallas_kernels.decode_attention import split_kv
from tests.parity.rule import KERNELS, LENGTHS, assert_parity, normal, random_cache, seeded


def check(lengths, capacity, *, heads=1, dim=64, dtype=np.float16, scale=1.0, op=decode_attention, **options):
    """The output obeys the rule, and the cache changes in one slot a row, which takes the new key and value."""
    lengths = np.asarray(lengths)
    qkv = normal(0, (len(lengths), 3 * heads, dim), dtype, scale)
    before = random_cache(lengths, layers=2, heads=heads, capacity=capacity, dim=dim, dtype=dtype, scale=scale)
    out, *after = assert_parity(op, qkv, *before, lengths, layer=1, **options)
    for old, new, added in zip(before, after, np.split(np.asarray(qkv), 3, axis=1)[1:], strict=True):
        expected = np.array(old)
        for row in np.flatnonzero(lengths < capacity):
            expected[1, row, :, lengths[row]] = added[row]
        np.testing.assert_array_equal(new.astype(np.float32), expected.astype(np.float32))
    return out


@pytest.mark.parametrize("window", [None, 128])
def test_ragged_rows(window):
    check([0, *LENGTHS], 1024, window=window)


def test_scores_as_large_as_gpt2s():
    check([192], 200, heads=2, scale=8)


def test_bfloat16_and_dim_128():
    check([129], 130, dim=128, dtype=jnp.bfloat16)


def test_a_full_row_gives_nan_and_spoils_no_other():
    out = check([70, 69], 70)
    assert np.isnan(out[0]).all() and np.isfinite(out[1]).all()


def test_many_splits_of_which_some_are_empty():
    def op(qkv, keys, values, lengths, *, layer, backend):
        if backend == "reference":
            return decode_attention(qkv, keys, values, lengths, layer=layer, backend=backend)
        options = dict(window=None, scale=0.125, interpret=backend == "interpret", tuning=split_kv.Tuning(64, 2, 3))
        return jax.jit(functools.partial(split_kv.decode_attention, **options))(qkv, keys, values, lengths, layer)

    check([500, 1], 512, op=op)


@seeded
@given(capacity=st.integers(1, 300), window=st.none() | st.integers(0, 200), data=st.data())
def test_any_shape_and_window(capacity, window, data):
    check(data.draw(st.lists(st.integers(0, capacity - 1), min_size=1, max_size=2)), capacity, window=window)


def test_the_old_cache_is_still_valid():
    lengths = np.array([3])
    keys, values = random_cache(lengths, layers=1, heads=1, capacity=8)
    decode_attention(normal(0, (1, 3, 64), np.float16), keys, values, lengths, backend=KERNELS)
    assert np.isnan(keys[0, 0, 0, 3]).all() and np.isnan(values[0, 0, 0, 3]).all()
