import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pallas_kernels import QuantizedCache, decode_attention
from pallas_kernels.ops.decode_attention import kernel
from tests.parity.attention_inputs import on_a_card, paged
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

pytestmark = pytest.mark.triton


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


def test_empty_rows_may_all_write_to_one_spare_page(kernels):
    if kernels == "interpret":
        pytest.skip("the interpreter reports those writes as a race")
    qkv, pool = normal(0, (8, 10, 64), np.float16), [normal(seed, (1, 3, 2, 64, 64), np.float16) for seed in (1, 2)]
    table, lengths = np.zeros((8, 16), np.int32), np.array([100, 0, 0, 0, 0, 0, 0, 0])
    table[0, :2] = 2, 1

    def op(*arrays, backend):
        out, keys, values = decode_attention(*arrays, lengths, page_table=table, backend=backend)
        return out, keys[:, 1:], values[:, 1:]

    assert_parity(op, qkv, *pool)


def test_a_page_outside_the_pool_gives_nan_and_spoils_no_other_row():
    pool = [normal(seed, (1, 4, 1, 16, 64), np.float16) for seed in (1, 2)]
    table = np.array([[4, 0], [1, -1], [2, 3]])  # for a token that is read, for the new one, and for neither
    out, *_ = assert_parity(decode_attention, normal(0, (3, 3, 64), np.float16), *pool, [20, 16, 20], page_table=table)
    np.testing.assert_array_equal(np.isnan(out).all((1, 2)), [True, True, False])


@pytest.mark.parametrize(
    ("bits", "table", "capacity"),
    [(16, None, 1024), (16, [[1, 0]], 32), pytest.param(8, None, 32, marks=pallas_only)],
    ids=["split", "paged", "quantised"],
)
def test_a_traced_layer_out_of_range_gives_nan_and_writes_nothing(kernels, bits, table, capacity):
    qkv, cache = normal(0, (1, 3, 64), np.float16), normal(1, (2, 2 if table else 1, 1, capacity, 64), np.float16)
    cache = cache if bits == 16 else QuantizedCache.of(cache, bits=bits)
    for backend in (kernels, "reference"):
        step = jax.jit(functools.partial(decode_attention, page_table=table, backend=backend))
        for layer in (-1, 2):
            out, *after = step(qkv, cache, cache, np.array([5]), layer=layer)
            assert np.isnan(out).all()
            jax.tree.map(np.testing.assert_array_equal, after, [cache, cache])


@pytest.mark.parametrize("wrong", [dict(lengths=[2**32]), dict(lengths=[-1]), dict(page_table=[[2**32]])], ids=str)
def test_an_index_does_not_wrap_round_onto_a_real_slot(kernels, wrong):
    qkv, cache = normal(0, (1, 3, 64), np.float16), normal(1, (1, 1, 1, 8, 64), np.float16)
    for backend in (kernels, "reference"):
        out, *after = decode_attention(
            qkv, cache, cache, **dict(lengths=[0], page_table=[[0]]) | wrong, backend=backend
        )
        assert np.isnan(out).all()
        np.testing.assert_array_equal(after, [cache, cache])


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        (dict(layer=np.int64(1)), "layer must be one integer from 0 to 0"),
        (dict(layer=np.array([0])), "layer must be one integer"),
        (dict(layer=0.5), "layer must be integers"),
        (dict(lengths=[0.5]), "lengths must be integers"),
        (dict(window=2.5), "window must be None or an integer"),
    ],
)
def test_bad_arguments_are_named(wrong, message):
    qkv, cache = np.zeros((1, 3, 8), np.float16), np.zeros((1, 1, 1, 8, 8), np.float16)
    with pytest.raises(ValueError, match=message):
        decode_attention(qkv, cache, cache, **dict(lengths=[0]) | wrong)


@pytest.mark.slow
@needs_attention
@pytest.mark.parametrize(
    ("heads", "group", "dim", "capacity"), [(3, 3, 64, 384), pytest.param(1, 4, 128, 131072, marks=on_a_card)]
)
def test_grouped_heads_in_a_sliding_window(heads, group, dim, capacity):
    check([capacity - 1], capacity, heads=heads, group=group, dim=dim, window=200)


@pallas_only
@pytest.mark.parametrize(("group", "page_size"), [(1, None), pytest.param(2, 64, marks=needs_attention)])
def test_a_long_row_is_split_and_a_short_one_is_not(group, page_size):
    lengths, tuning = np.array([1000, 1]), kernel.tuning_for(2, group, 64, 16, 1024)
    np.testing.assert_array_equal(-(-lengths // kernel.keys_per_split(jnp.asarray(lengths), 1, tuning)), [2, 1])
    check(lengths, 1024, group=group, page_size=page_size)


@pytest.mark.slow
@seeded
@given(capacity=st.integers(1, 300), window=st.none() | st.integers(0, 200), data=st.data())
def test_any_shape_and_window(capacity, window, data):
    check(data.draw(st.lists(st.integers(0, capacity - 1), min_size=1, max_size=2)), capacity, window=window)


def test_under_vmap_each_problem_gets_a_cache_of_its_own():
    def op(qkv, *cache, backend):
        return jax.vmap(lambda qkv: decode_attention(qkv, *cache, [3], backend=backend))(qkv)

    assert_parity(op, normal(0, (2, 1, 3, 64), np.float16), *random_cache(np.array([3]), layers=1, heads=1, capacity=8))


def test_a_scan_may_slice_the_caches_and_stack_them_again():
    def op(qkv, *caches, backend):
        return jax.lax.scan(lambda q, cache: (q, decode_attention(q, *cache, [3], backend=backend)), qkv, caches)[1]

    caches = random_cache(np.array([3]), layers=2, heads=1, capacity=8)
    assert_parity(op, normal(0, (1, 3, 64), np.float16), *(cache[:, None] for cache in caches))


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
