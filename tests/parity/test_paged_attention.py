import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels import QuantizedCache, attention, decode_attention, paged_attention, write_pages
from pallas_kernels.ops.paged_attention import reference
from tests.parity.attention_inputs import on_a_card
from tests.parity.rule import assert_parity, needs_attention, normal
from tests.parity.test_decode_attention import paged

TABLE = np.random.default_rng(0).permutation(12)[None]


def pools(size, kv_heads, dim, dtype):
    """The keys and values [2, 1, kv_heads, 12 * size, dim] of one prompt, and the same in the pages of TABLE."""
    dense = [normal(seed, (2, 1, kv_heads, 12 * size, dim), dtype) for seed in (1, 2)]
    return dense, [paged(cache, TABLE) for cache in dense]


def tables(columns):
    """For rows whose queries are in those columns of TABLE. Later entries are outside the pool."""
    return np.where(np.arange(12) <= np.array(columns)[:, None], TABLE, 99)


@needs_attention
@pytest.mark.parametrize(
    ("size", "heads", "kv_heads", "dim", "window", "dtype"),
    [(64, 2, 1, 64, None, np.float16), pytest.param(128, 2, 2, 128, 70, jnp.bfloat16, marks=pytest.mark.slow)]
    + [
        pytest.param(*case, marks=on_a_card)
        for case in [
            (64, 32, 8, 128, 100, np.float16),
            (64, 96, 12, 64, None, jnp.bfloat16),
            (64, 7, 1, 96, 0, np.float16),
        ]
    ],
)
def test_the_kernel(size, heads, kv_heads, dim, window, dtype):
    q, columns = normal(0, (2, size, heads, dim), dtype), np.array([5, 0])
    given = *pools(size, kv_heads, dim, dtype)[1], tables(columns), columns * size
    assert_parity(paged_attention, q, *given, layer=1, window=window)


@pytest.mark.parametrize(
    ("size", "kv_heads", "dim", "dtype"),
    [(16, 2, 64, np.float16), pytest.param(64, 12, 64, np.float16, marks=on_a_card), (16, 1, 128, jnp.bfloat16)],
)
def test_written_pages_hold_their_rows_tokens_and_then_zeros(kernels, size, kv_heads, dim, dtype):
    pool = [normal(seed, (2, 5, kv_heads, size, dim), dtype) for seed in (1, 2)]
    qkv = normal(0, (4, size, 4 * kv_heads, dim), dtype).at[1, 3:].set(jnp.nan)
    rows = np.array([3, 0, -1, 5]), np.array([size, 3, size, size])
    written = assert_parity(write_pages, qkv, *pool, *rows, layer=1)
    for got, old, new in zip(written, pool, jnp.split(qkv.swapaxes(1, 2), 4, axis=1)[2:], strict=True):
        np.testing.assert_array_equal(got, old.at[1, 3].set(new[0]).at[1, 0].set(jnp.nan_to_num(new[1])))
    for backend in (kernels, "reference"):
        op = jax.jit(functools.partial(write_pages, qkv, *pool, *rows, backend=backend))
        np.testing.assert_array_equal(np.float32([op(layer=-1), op(layer=2)]), np.float32([pool, pool]))


@needs_attention
def test_an_index_out_of_range_gives_nan_and_spoils_no_other_row(kernels):
    q, (_, cache), table = normal(0, (6, 64, 1, 64), np.float16), pools(64, 1, 64, np.float16), TABLE.repeat(6, 0)
    table[0, 0], table[1, 1] = -1, 12  # just before the first row's window, and at the start of the second's
    starts = np.array([128, 128, 768, -64, 3, 0])
    for backend in (kernels, "reference"):
        op = jax.jit(functools.partial(paged_attention, q, *cache, table, starts, window=64, backend=backend))
        np.testing.assert_array_equal(np.isnan(op(layer=1)).mean((1, 2, 3)), [0, 1, 1, 1, 1, 0])
        assert np.isnan(op(layer=2)).all()


@pytest.mark.parametrize(("window", "bits", "platform"), [(None, None, "cpu"), (20, 4, "cpu"), (70, None, "gpu")])
def test_the_loop_over_pages_is_attention_to_the_whole_prompt(monkeypatch, window, bits, platform):
    monkeypatch.setattr(reference, "default_device", lambda: type("Device", (), {"platform": platform}))
    monkeypatch.setattr(reference, "_BLOCK", 48)
    (dense, cache), q, columns = (
        pools(16, 2, 8, np.float32),
        normal(0, (1, 192, 6, 8), np.float32),
        np.array([11, 0, 6]),
    )
    if bits:
        dense, cache = ([QuantizedCache.of(a, bits=bits) for a in pair] for pair in (dense, cache))
    floats = [(a.dequantize() if bits else a)[1].swapaxes(1, 2) for a in dense]
    options = dict(layer=1, window=window, backend="reference")
    expected = attention(q, *floats, window=(window, 0), backend="reference").reshape(12, 16, 6, 8)[columns]
    got = paged_attention(q.reshape(12, 16, 6, 8)[columns], *cache, tables(columns), 16 * columns, **options)
    np.testing.assert_allclose(got, expected, atol=1e-5)

    def decode(qkv, *cache, **table):
        out, pull_back = jax.vjp(lambda qkv: decode_attention(qkv, *cache, [150], **table, **options)[0], qkv)
        return out, pull_back(out)

    qkv = normal(3, (1, 10, 8), np.float32)
    got, expected = jax.jit(decode)(qkv, *cache, page_table=tables([9])), jax.jit(decode)(qkv, *dense)
    jax.tree.map(functools.partial(np.testing.assert_allclose, atol=1e-5), got, expected)


def test_the_loop_over_pages_copies_neither_the_pool_nor_a_rows_whole_table():
    def layers(keys, values, qkv, table, lengths):
        for layer in range(2):
            out, keys, values = decode_attention(qkv, keys, values, lengths, layer=layer, page_table=table, **plain)
            out = paged_attention(out[:, None].repeat(16, 1), keys, values, table, lengths, layer=layer, **plain)
            qkv += out.sum()
        return keys, values, qkv

    # Only shapes, and so large that a GPU's fixed workspace for matmuls is nothing beside them.
    plain, pool = dict(backend="reference"), jax.ShapeDtypeStruct((2, 2**17, 2, 16, 64), np.float32)
    rest = np.zeros((2, 8, 64), np.float32), np.zeros((2, 2**16), np.int32), np.zeros(2, np.int32)
    memory = jax.jit(layers, donate_argnums=(0, 1)).lower(pool, pool, *rest).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 4 * pool.size / 8


@pytest.mark.parametrize(
    ("q", "starts", "message"),
    [
        ((1, 8, 2, 64), [0], r"need q \(1, 16, heads, 64\)"),
        ((1, 16, 3, 64), [0], "heads is a multiple of 2"),
        ((1, 16, 2, 64), [0, 0], r"starts \(1,\)"),
        ((1, 16, 2, 64), [0], "pages of a multiple of 64 slots, not 16"),
    ],
)
def test_bad_arguments_are_named(q, starts, message):
    pool = np.zeros((1, 1, 2, 16, 64), np.float16)
    with pytest.raises(ValueError, match=message):
        paged_attention(np.zeros(q, np.float16), pool, pool, [[0]], starts, backend="pallas")
