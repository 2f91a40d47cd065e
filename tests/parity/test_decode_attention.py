import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pallas_kernels import decode_attention
from pallas_kernels.decode_attention import plan
from tests.parity.rule import (
    KERNELS,
    LENGTHS,
    assert_parity,
    needs_attention,
    normal,
    pallas_only,
    random_cache,
    seeded,
)


def paged(cache, table):
    """[layers, B, heads, capacity, dim] -> a pool of pages, in the order of `table`."""
    layers, batch, heads, _, dim = cache.shape
    pages = np.asarray(cache).reshape(layers, batch, heads, table.shape[1], -1, dim).swapaxes(2, 3)
    return jnp.asarray(pages.reshape(layers, table.size, heads, -1, dim)[:, table.ravel().argsort()])


def check(
    lengths, capacity, *, heads=1, group=1, dim=64, page_size=None, dtype=np.float16, scale=1.0, **options
):  # fmt: skip
    """The output obeys the rule, and the cache changes in one slot a row, which takes the new key and value."""
    lengths = np.asarray(lengths)
    qkv = normal(0, (len(lengths), (group + 2) * heads, dim), dtype, scale)
    before = random_cache(lengths, layers=2, heads=heads, capacity=capacity, dim=dim, dtype=dtype, scale=scale)
    expected = [np.array(cache) for cache in before]
    for cache, added in zip(expected, np.split(np.asarray(qkv)[:, -2 * heads :], 2, axis=1), strict=True):
        for row in np.flatnonzero(lengths < capacity):
            cache[1, row, :, lengths[row]] = added[row]
    if page_size:
        table = np.random.default_rng(0).permutation(len(lengths) * capacity // page_size).reshape(len(lengths), -1)
        before, expected = ([paged(cache, table) for cache in caches] for caches in (before, expected))
        options["page_table"] = np.where(np.arange(0, capacity, page_size) <= lengths[:, None], table, -1)
    out, *after = assert_parity(decode_attention, qkv, *before, lengths, layer=1, **options)
    np.testing.assert_array_equal(np.float32(after), np.float32(expected))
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


@pytest.mark.parametrize(
    ("dim", "group"),
    [(8, 1), (96, 1), (256, 1)]
    + [pytest.param(*case, marks=needs_attention) for case in [(32, 2), (128, 4), (160, 7), (224, 64)]],
)
def test_head_dims_and_groups(dim, group):
    check([0, 70], 75, heads=1 + (group == 2), dim=dim, group=group, dtype=jnp.bfloat16 if dim == 128 else np.float16)


@pytest.mark.parametrize(
    ("page_size", "window", "group"), [(16, None, 1), (128, 70, 1), pytest.param(24, 100, 4, marks=needs_attention)]
)
def test_pages(page_size, window, group):
    check([page_size, 135], 384, heads=1 + (window == 70), page_size=page_size, window=window, group=group)


def test_a_page_outside_the_pool_gives_nan_and_spoils_no_other_row():
    pool = [normal(seed, (1, 4, 1, 16, 64), np.float16) for seed in (1, 2)]
    table = np.array([[4, 0], [1, -1], [2, 3]])  # for a token that is read, for the new one, and for neither
    out, *_ = assert_parity(decode_attention, normal(0, (3, 3, 64), np.float16), *pool, [20, 16, 20], page_table=table)
    np.testing.assert_array_equal(np.isnan(out).all((1, 2)), [True, True, False])


@pallas_only
@pytest.mark.parametrize(("group", "page_size"), [(1, None), pytest.param(2, 64, marks=needs_attention)])
def test_a_long_row_is_split_and_a_short_one_is_not(group, page_size):
    lengths, tuning = np.array([1000, 1]), plan.tuning_for(2, group, 64, 16, 1024)
    np.testing.assert_array_equal(-(-lengths // plan.keys_per_split(jnp.asarray(lengths), 1, tuning)), [2, 1])
    check(lengths, 1024, group=group, page_size=page_size)


@seeded
@given(capacity=st.integers(1, 300), window=st.none() | st.integers(0, 200), data=st.data())
def test_any_shape_and_window(capacity, window, data):
    check(data.draw(st.lists(st.integers(0, capacity - 1), min_size=1, max_size=2)), capacity, window=window)


def test_the_old_cache_is_still_valid():
    lengths = np.array([3])
    keys, values = random_cache(lengths, layers=1, heads=1, capacity=8)
    decode_attention(normal(0, (1, 3, 64), np.float16), keys, values, lengths, backend=KERNELS)
    assert np.isnan(keys[0, 0, 0, 3]).all() and np.isnan(values[0, 0, 0, 3]).all()


@pytest.mark.parametrize(
    ("heads", "cache", "dtype", "message"),
    [
        (3, (8, 64), np.float32, "float16 or bfloat16, not float32"),
        (3, (8, 20), np.float16, "multiples of 8 up to 256, not 20"),
        (3, (4, 64), np.float16, "pages of a multiple of 8 slots, not 4"),
        (131, (8, 64), np.float16, "up to 128 query heads for each key head, not 129"),
    ],
)
def test_what_the_kernel_lacks_is_named(heads, cache, dtype, message):
    qkv, keys = np.zeros((1, heads, cache[1]), dtype), np.zeros((1, 1, 1, *cache), dtype)
    with pytest.raises(ValueError, match=f"cannot run on backend 'pallas': the kernel takes .*{message}"):
        decode_attention(qkv, keys, keys, [0], page_table=[[0]], backend="pallas")
