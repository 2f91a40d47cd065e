import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels import cross_entropy
from pallas_kernels.ops.logprobs import loss
from tests.parity.rule import assert_parity, normal
from tests.parity.test_logprobs import problem


def by_hand(hidden, head, targets, mask, vocab_size):
    """The loss and its two gradients, in float64."""
    hidden, head = np.asarray(hidden, np.float64)[mask], np.asarray(head, np.float64)[:vocab_size]
    logits, wanted = hidden @ head.T, np.asarray(targets)[mask][:, None] == np.arange(vocab_size)
    logprobs = logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)
    return -logprobs[wanted].sum(), (np.exp(logprobs) - wanted) @ head, (np.exp(logprobs) - wanted).T @ hidden


def loss_and_gradients(hidden, head, targets, **options):
    return jax.value_and_grad(cross_entropy, argnums=(0, 1))(hidden, head, targets, **options)


@pytest.mark.parametrize(("rows", "vocab_size", "dtype"), [(130, 600, np.float16), (5, 100, jnp.bfloat16)])
def test_parity_of_the_loss_and_its_gradients(rows, vocab_size, dtype):
    hidden, head, targets, _ = problem(rows, 64, vocab_size, dtype)
    mask = jnp.arange(rows) % 5 != 2
    arrays = jnp.where(mask[:, None], hidden, jnp.nan), jnp.nan_to_num(head, nan=1), jnp.where(mask, targets, -7)
    value, _ = assert_parity(loss_and_gradients, *arrays, mask=mask, vocab_size=vocab_size, kernel_dtype=dtype)
    np.testing.assert_allclose(value, by_hand(*arrays, np.asarray(mask), vocab_size)[0], rtol=1e-5)


def test_the_reference_in_uneven_chunks(monkeypatch):
    monkeypatch.setattr(loss, "LOGITS_AT_ONCE", dict.fromkeys(loss.LOGITS_AT_ONCE, 4 * 128))
    hidden, head, targets = normal(0, (11, 16), np.float32), normal(1, (128, 16), np.float32), jnp.arange(11) * 9
    options = dict(mask=np.arange(11) != 3, vocab_size=100)
    value, (d_hidden, d_head) = loss_and_gradients(hidden, head, targets, **options, backend="reference")
    alone = cross_entropy(hidden, head, targets, **options, backend="reference")
    expected = by_hand(hidden, head, targets, **options)
    for got, want in zip((alone, value, d_hidden[options["mask"]], d_head[:100]), expected[:1] + expected, strict=True):
        np.testing.assert_allclose(got, want, rtol=1e-5, atol=1e-5)
    assert not d_hidden[3].any() and not d_head[100:].any()


@pytest.mark.parametrize("use_kernel", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_negative_target_counts_for_nothing_and_one_past_the_vocabulary_spoils_all(kernels, use_kernel):
    hidden, head = normal(0, (5, 64), np.float16), normal(1, (128, 64), np.float16, 0.1)
    options, targets = (
        dict(vocab_size=100, backend=kernels if use_kernel else "reference"),
        np.array([7, -100, 3, -1, 99]),
    )
    value, (d_hidden, d_head) = loss_and_gradients(hidden, head, jnp.asarray(targets), **options)
    expected = by_hand(hidden, head, targets, targets >= 0, 100)
    for got, want in zip((value, d_hidden[::2], d_head[:100]), expected, strict=True):
        np.testing.assert_allclose(got, want, atol=4e-3)
    assert not d_hidden[1::2].any()
    spoilt = loss_and_gradients(hidden, head, jnp.asarray(targets).at[0].set(100), **options)
    assert all(np.isnan(part).all() for part in jax.tree.leaves(spoilt))


@pytest.mark.parametrize("use_kernel", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_mask_of_floats_weighs_each_row(kernels, use_kernel):
    hidden, head = normal(0, (5, 64), np.float16).at[1].set(jnp.nan), normal(1, (128, 64), np.float16, 0.1)
    targets, weights = jnp.array([7, 2, 3, -100, 99]), np.float32([100, 0, -30, 1, 0.5])
    options = dict(vocab_size=100, backend=kernels if use_kernel else "reference")
    value, (d_hidden, d_head) = loss_and_gradients(hidden, head, targets, mask=weights, **options)
    rows = [[weights[row] * a for a in by_hand(hidden, head, targets, np.arange(5) == row, 100)] for row in (0, 2, 4)]
    losses, d_rows, d_heads = zip(*rows, strict=True)
    np.testing.assert_allclose(
        [value, cross_entropy(hidden, head, targets, mask=weights, **options)], sum(losses), 1e-4
    )
    np.testing.assert_allclose(d_hidden[::2], np.concatenate(d_rows), rtol=4e-3, atol=0.02)
    np.testing.assert_allclose(d_head[:100], sum(d_heads), rtol=4e-3, atol=0.02)
    nothing = loss_and_gradients(hidden, head, targets, mask=0 * weights, **options)
    assert not any(part.any() for part in jax.tree.leaves(nothing))


@pytest.mark.parametrize("rows", [6, pytest.param(600, marks=pytest.mark.slow)])
def test_rows_whose_likeliest_token_is_neither_common_nor_their_target(rows):
    """Their first exponentials overflow 16 bits, or even 32. The head also has a whole tile of padding."""
    head, targets = normal(1, (1536, 64), np.float16, 0.125), jnp.resize(jnp.array([3, 1100, 7, 1050, 9, 1100]), rows)
    hidden = normal(0, (rows, 64), np.float16).at[-6:].add(head[1100] * np.float16([0, 30, 11, 30, 150, 0])[:, None])
    assert_parity(loss_and_gradients, hidden, head, targets, vocab_size=1200, kernel_dtype=np.float16)


def test_float16_keeps_the_gradient_of_unlikely_tokens(kernels):
    """Each has a probability of 1e-8, below float16's least number."""
    hidden = jnp.zeros((8, 64), np.float16).at[:, 0].set(128)
    head, targets = jnp.zeros((128, 64), np.float16).at[0, 0].set(0.144), jnp.ones(8, int)
    expected = by_hand(hidden, head, targets, np.ones(8, bool), 128)[2]
    for backend in (kernels, "reference"):
        np.testing.assert_allclose(
            loss_and_gradients(hidden, head, targets, backend=backend)[1][1], expected, rtol=0.02
        )
