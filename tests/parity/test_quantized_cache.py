import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels import QuantizedCache, decode_attention
from tests.parity.rule import assert_parity, normal, random_cache
from tests.parity.test_decode_attention import paged


def assert_rounded(stored, exact, bits):
    """Each element is within half a step of its vector's range, give or take the step's own rounding to float16."""
    exact = np.float32(exact)
    spread = np.ptp(exact, axis=-1, keepdims=True)
    assert (np.abs(stored - exact) <= spread * (0.501 / (2**bits - 1)) + 1e-5).all()


@pytest.mark.parametrize(("bits", "size"), [(8, 68), (4, 36)])
def test_rounding_and_size(bits, size):
    x = (normal(0, (5, 64), np.float16) + np.float16([[0], [100], [-7], [0], [0]])).at[3].set(2.5).at[4, 9].set(6e4)
    cache = QuantizedCache.of(x, bits=bits)
    assert_rounded(cache.dequantize(), x, bits)
    assert sum(leaf.nbytes for leaf in jax.tree.leaves(cache)) == 5 * size


def test_the_reference_attends_to_the_dequantised_cache_and_the_exact_new_token():
    qkv, lengths = normal(0, (2, 8, 16), np.float32), np.array([0, 5])
    caches = [QuantizedCache.of(a, bits=4) for a in random_cache(lengths, layers=1, heads=2, capacity=7, dim=16)]
    step = functools.partial(decode_attention, qkv, lengths=lengths, backend="reference")
    np.testing.assert_allclose(step(*caches)[0], step(*(a.dequantize() for a in caches))[0], atol=1e-5)


@pytest.mark.parametrize(
    ("bits", "dim", "heads", "group", "window", "page_size"),
    [
        (8, 64, 2, 1, None, None),
        (4, 64, 1, 1, 70, None),
        (8, 96, 1, 2, 100, 32),
        pytest.param(4, 128, 2, 3, 100, None, marks=pytest.mark.slow),
    ],
)
def test_reading_and_appending(kernels, bits, dim, heads, group, window, page_size):
    lengths, table = np.array([0, 149, 160]), np.arange(15)[::-1].reshape(3, 5) if page_size else None
    qkv = normal(0, (3, (group + 2) * heads, dim), np.float16, 4)
    floats = [1 + a for a in random_cache(lengths, layers=2, heads=heads, capacity=160, dim=dim, scale=4)]
    before = [QuantizedCache.of(paged(a, table) if page_size else a, bits=bits) for a in floats]

    def op(*arrays, backend):
        out, *after[backend] = decode_attention(*arrays, layer=1, page_table=table, window=window, backend=backend)
        return out

    after = {}
    assert_parity(op, qkv, *before, lengths)
    jax.tree.map(np.testing.assert_array_equal, after[kernels], after["reference"])
    page, slot = (table[1, 4], 21) if page_size else (1, 149)
    assert_rounded(after[kernels][1].dequantize()[1, page, :, slot], qkv[1, -heads:], bits)


@pytest.mark.parametrize(
    ("slots", "dim", "bits", "message"),
    [
        (8, 64, (8, 2), "8 or 4 bits, not 2"),
        (8, 12, (4, 4), "multiple of 8, not 12"),
        (8, 64, (8, 4), "quantised alike, got float16, 8 bits and 4 bits"),
        (8, 16, (4, 4), "head dims in 4 bits that are multiples of 32 up to 256, not 16"),
        (6, 64, (8, 8), "rows in 8 bits of a multiple of 4 slots, not 6"),
    ],
)
def test_what_is_not_taken_is_named(slots, dim, bits, message):
    with pytest.raises(ValueError, match=message):
        caches = [QuantizedCache.zeros((1, 1, 1, slots, dim), bits=each) for each in bits]
        decode_attention(jnp.zeros((1, 3, dim), jnp.float16), *caches, [0], backend="pallas")
