import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels import rope
from tests.parity.rule import assert_parity, normal

POSITIONS = np.array([[0, 1, 700]])


def frequencies(pairs):
    return np.float32(10000.0 ** -(np.arange(pairs) / pairs))


@pytest.mark.parametrize(
    ("all_heads", "heads", "dim", "pairs", "interleaved", "dtype"),
    [
        (15, 12, 64, 32, False, np.float16),
        (3, 2, 32, 8, True, np.float16),
        (2, None, 96, 12, False, jnp.bfloat16),
        pytest.param(48, 40, 128, 64, False, np.float16, marks=pytest.mark.slow),
    ],
)
def test_results_and_gradients(all_heads, heads, dim, pairs, interleaved, dtype):
    def both(x, cotangent, backend):
        options = dict(scale=1.25, heads=heads, backend=backend)
        out, pull_back = jax.vjp(lambda x: rope(x, POSITIONS, frequencies(pairs), interleaved, **options), x)
        return out, *pull_back(cotangent)

    x, cotangent = (normal(seed, (1, 3, all_heads, dim), dtype) for seed in range(2))
    out, _ = assert_parity(both, x, cotangent)
    np.testing.assert_array_equal(out[..., 2 * pairs :], x[..., 2 * pairs :])
    np.testing.assert_array_equal(out[:, :, heads or all_heads :], x[:, :, heads or all_heads :])


@pytest.mark.parametrize("interleaved", [False, True])
def test_the_reference_multiplies_each_pair_by_a_complex_number(interleaved):
    x = normal(0, (1, 3, 3, 10), np.float32)
    got = rope(x, POSITIONS, frequencies(3), interleaved, scale=1.25, heads=2, backend="reference")
    real, imaginary = (np.s_[0:6:2], np.s_[1:6:2]) if interleaved else (np.s_[:3], np.s_[3:6])
    expected = np.array(x)
    turned = expected[:, :, :2]
    pairs = (
        (turned[..., real] + 1j * turned[..., imaginary])
        * 1.25
        * np.exp(1j * POSITIONS[..., None, None] * frequencies(3))
    )
    turned[..., real], turned[..., imaginary] = pairs.real, pairs.imag
    np.testing.assert_allclose(got, expected, atol=1e-4)


@pytest.mark.parametrize(
    ("positions", "pairs", "options", "message"),
    [
        (POSITIONS[0], 4, {}, r"positions \[batch, length\], got .* and \[3\]"),
        (POSITIONS, 5, {}, "a vector of 1 to 4 numbers"),
        (POSITIONS, 4, {"heads": 3}, "heads must be from 0 to the 2 that x has"),
        (POSITIONS, 3, {"backend": "pallas"}, "multiples of 8, not 8 and 6"),
    ],
)
def test_bad_arguments_are_named(positions, pairs, options, message):
    with pytest.raises(ValueError, match=message):
        rope(jnp.zeros((1, 3, 2, 8)), positions, frequencies(pairs), **options)
