import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pallas_kernels import greedy_token, token_logprobs
from pallas_kernels.ops.logprobs import kernel
from tests.parity.rule import KERNELS, assert_parity, needs_hopper, normal


def problem(rows, width, vocab_size, dtype=np.float16, seed=0):
    """Logits near -90, as GPT-2's are, with NaN in the head's padding. Every other target is the likeliest token.

    The values are short enough that float32 sums them exactly in any order, so the rule judges the softmax.
    """
    hidden = (jnp.round(normal(seed, (rows, width), dtype, 8)) / 8).at[:, 0].set(180)
    head = normal(seed + 1, (vocab_size + -vocab_size % 128, width), dtype, 384 * width**-0.5)
    head = (jnp.round(head) / 128).at[:, 0].set(-0.5)
    logits = np.asarray(hidden, np.float64) @ np.asarray(head, np.float64)[:vocab_size].T
    targets = np.random.default_rng(seed).integers(vocab_size, size=rows)
    targets[1::2] = logits.argmax(1)[1::2]
    return hidden, head.at[vocab_size:].set(jnp.nan), jnp.asarray(targets), logits


def check(op, rows, width, vocab_size, **options):
    *arrays, logits = problem(rows, width, vocab_size, **options)
    flags = {}

    def logprobs(*arrays, backend):
        values, flags[backend] = op(*arrays, vocab_size=vocab_size, backend=backend)
        return values

    assert_parity(logprobs, *arrays)
    np.testing.assert_array_equal(flags[KERNELS], logits[np.arange(rows), arrays[2]] == logits.max(1))


@pytest.mark.parametrize(
    ("rows", "width", "vocab_size", "dtype"),
    [
        (1, 1600, 100, np.float16),
        (127, 128, 512, jnp.bfloat16),
        (129, 768, 300, np.float16),
        pytest.param(1023, 64, 100, np.float16, marks=pytest.mark.slow),
        pytest.param(300, 576, 49152, np.float16, marks=needs_hopper),
    ],
)
def test_parity(rows, width, vocab_size, dtype):
    check(token_logprobs, rows, width, vocab_size, dtype=dtype)


@pytest.mark.parametrize("cluster", [1, 2])
def test_parity_when_one_block_walks_many_tiles(cluster):
    def op(*arrays, vocab_size, backend):
        if backend == "reference":
            return token_logprobs(*arrays, vocab_size=vocab_size, backend=backend)
        options = dict(interpret=backend == "interpret", tuning=kernel.Tuning(splits=1, cluster=cluster))
        return jax.jit(functools.partial(kernel.token_logprobs, vocab_size=vocab_size, **options))(*arrays)

    check(op, 192, 192, 850)


@pytest.mark.slow
@settings(max_examples=2, deadline=None, derandomize=True, database=None)
@given(rows=st.integers(2, 128), steps=st.integers(1, 5), vocab_size=st.integers(2, 600), seed=st.integers(0, 1000))
def test_parity_at_any_shape(rows, steps, vocab_size, seed):
    check(token_logprobs, rows, 64 * steps, vocab_size, seed=seed)


@pytest.mark.parametrize("backend", [KERNELS, "reference"])
def test_a_bad_target_or_state_spoils_only_its_own_row(backend):
    hidden, head, targets, logits = problem(6, 64, 100)
    hidden, targets = hidden.at[3].set(jnp.nan), targets.at[:3].set(jnp.array([-1, 100, 5000]))
    got, is_greedy = token_logprobs(
        hidden.reshape(2, 3, 64), head, targets.reshape(2, 3), vocab_size=100, backend=backend
    )
    assert np.isnan(got.ravel()[:4]).all() and not is_greedy.ravel()[:4].any()
    expected = logits[[4, 5], targets[4:]] - np.logaddexp.reduce(logits[4:], axis=1)
    np.testing.assert_allclose(got.ravel()[4:], expected, atol=1e-4)


@pytest.mark.parametrize(("rows", "vocab_size"), [(3, 850), (256, 300)])
def test_the_greedy_token_is_the_first_of_the_likeliest(rows, vocab_size):
    hidden, head, _, logits = problem(rows, 64, vocab_size)
    twins = logits.argmax(1)[:2]  # each gets an equal at the end of the vocabulary, or of its own tile
    places = np.array([vocab_size - 1, min(twins[1] + 1, vocab_size - 2)])
    head, logits[:, places] = head.at[places].set(head[twins]), logits[:, twins]
    tokens = {}

    def logprobs(*arrays, backend):
        tokens[backend], values = greedy_token(*arrays, vocab_size=vocab_size, backend=backend)
        return values

    assert_parity(logprobs, hidden, head)
    np.testing.assert_array_equal(tokens[KERNELS], logits.argmax(1))


def test_gradient_is_that_of_log_softmax():
    hidden, head, targets, _ = problem(6, 64, 128)

    def plain(hidden):
        logits = jnp.matmul(hidden.astype(np.float32), head.T.astype(np.float32), precision="highest")
        return jax.nn.log_softmax(logits)[np.arange(6), targets].sum()

    got = jax.grad(lambda hidden: token_logprobs(hidden, head, targets, backend=KERNELS)[0].sum())(hidden)
    np.testing.assert_allclose(got, jax.grad(plain)(hidden), atol=2e-3)
