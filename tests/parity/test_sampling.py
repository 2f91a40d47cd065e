import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from pallas_kernels import sample
from pallas_kernels.ops.sampling import noise
from pallas_kernels.ops.sampling.reference import probabilities
from tests.parity.rule import KERNELS, assert_parity, needs_hopper, normal

RULES = ("temperature", "top_k", "top_p", "min_p")
OFF = dict(temperature=1.0, top_k=0, top_p=1.0, min_p=0.0)
ROWS = 12  # most tests share one shape, and so one compilation
VOCAB = 300
PADDED_VOCABULARIES = [(50, 64), (50257, 50304), (151_665, 151_680)]


def keys(seed, count):
    return jax.random.split(jax.random.key(seed), count)


def draw(logits, seed=0, backend=KERNELS, **rules):
    """With every rule compiled in, and its numbers given by row."""
    numbers = {name: np.broadcast_to(value, len(logits)) for name, value in (OFF | rules).items()}
    return np.asarray(sample(jnp.asarray(logits), keys(seed, len(logits)), **numbers, backend=backend))


def assert_frequencies_match(ids, odds):
    counts = np.bincount(ids, minlength=len(odds))
    odds = np.asarray(odds, np.float64)
    expected = odds / odds.sum() * len(ids)
    assert counts[expected == 0].sum() == 0
    # Chi-square needs several draws expected in each cell, so pool the unlikely tokens.
    cells = [np.zeros(2)]
    for token in np.argsort(expected):
        if cells[-1][1] >= 8:
            cells.append(np.zeros(2))
        cells[-1] += counts[token], expected[token]
    if cells[-1][1] < 8:
        cells[-2:] = [cells[-2] + cells[-1]]
    assert len(cells) >= 3
    assert stats.chisquare(*np.transpose(cells)).pvalue > 1e-4


def test_reference_gives_the_probabilities_of_transformers(golden):
    logits, expected, *numbers = (
        jnp.array([c[name] for c in golden["warpers"]]) for name in ("logits", "probs", *RULES)
    )
    got = probabilities(logits, *numbers)
    np.testing.assert_array_equal(got > 1e-30, expected > 1e-30)
    np.testing.assert_allclose(got, expected, atol=2e-6)


@pytest.mark.parametrize(
    ("vocab", "width"), [(VOCAB, 320), *(pytest.param(*both, marks=needs_hopper) for both in PADDED_VOCABULARIES)]
)
def test_padding_is_not_read_and_log_probabilities_are_the_models_own(vocab, width):
    logits = (normal(0, (4, width), np.float32, scale=3) - 90).at[:, vocab:].set(jnp.nan).at[3, 7].set(jnp.nan)
    rules = dict(keys=keys(0, 4), temperature=0.7, top_k=40)

    def greedy(logits, backend):
        return sample(logits, keys(0, 4), top_k=1, vocab_size=vocab, with_logprobs=True, backend=backend)[1]

    assert np.isnan(assert_parity(greedy, logits)).tolist() == [False, False, False, True]
    ids, got = sample(logits, **rules, vocab_size=vocab, with_logprobs=True, backend=KERNELS)
    np.testing.assert_array_equal(ids, sample(logits[:, :vocab], **rules, backend=KERNELS))
    np.testing.assert_allclose(got, jax.nn.log_softmax(logits[:, :vocab])[np.arange(4), ids], atol=1e-5)


def test_kernel_draws_only_what_transformers_would(golden):
    cases = golden["warpers"]
    logits = np.full((len(cases), VOCAB), -np.inf, np.float32)
    logits[:, -64:] = [case["logits"] for case in cases]
    for start in range(0, len(cases), ROWS):
        part = cases[start : start + ROWS]
        ids = draw(logits[start : start + ROWS], **{name: [case[name] for case in part] for name in RULES})
        assert all(id >= VOCAB - 64 and case["probs"][id - VOCAB] > 0 for id, case in zip(ids, part, strict=True))


@pytest.mark.parametrize("backend", [KERNELS, "reference"])
@pytest.mark.parametrize(
    "rules",
    [{}, dict(top_p=0.6), dict(temperature=1.7, top_k=20, top_p=0.9, min_p=0.35)],
    ids=["plain", "top_p", "all"],
)
def test_frequencies_match_the_probabilities_ties_included(backend, rules):
    vocab, draws = (50257, 20_480) if backend == "pallas" else (VOCAB, 60 if backend == "interpret" else 4096)
    logits = jnp.round(normal(1, (1, vocab), np.float32, scale=4)) / 2 - 90
    batch = jnp.tile(logits, (ROWS if backend == "interpret" else 1024, 1))
    if backend == "interpret":
        rules = OFF | rules  # one compilation for all
    numbers = {name: np.full(len(batch), value) for name, value in rules.items()}
    ids = [sample(batch, keys(seed, len(batch)), **numbers, backend=backend) for seed in range(draws // len(batch))]
    assert_frequencies_match(np.concatenate(ids), probabilities(logits, **rules)[0])


def test_noise_is_exponential_and_unrelated_between_neighbouring_keys_and_counters():
    seed = noise.seed_from([jnp.uint32(0), jnp.arange(500, dtype=jnp.uint32)[:, None]])
    variates = np.asarray(noise.exponential(seed, jnp.arange(1000)), np.float64)
    assert stats.kstest(variates.ravel(), "expon").pvalue > 1e-4
    for a, b in ((variates[1:], variates[:-1]), (variates[:, 1:], variates[:, :-1])):
        assert stats.pearsonr(a.ravel(), b.ravel()).pvalue > 1e-4


@pytest.mark.parametrize("vocab", [1, 1023, 50257, 57344, 151936])
def test_finds_a_token_at_either_end_of_the_row(vocab):
    wanted = np.array([0, vocab - 1, max(vocab - 82, 0)])
    logits = normal(2, (3, vocab), np.float32).at[np.arange(3), wanted].set(60)
    np.testing.assert_array_equal(sample(logits, keys(0, 3), backend=KERNELS), wanted)


def test_the_rules_on_a_row_too_long_for_shared_memory():
    logits = np.array(normal(2, (4, 57345), np.float32))
    logits[:, [5, 30000, 57344]] = 9, 9.5, np.nan
    rules = dict(temperature=[0, 1, 1, 0.1], top_k=[0, 2, 0, 0], top_p=[1, 1, 0.1, 1], min_p=[0, 0, 0, 0.5])
    ids = draw(logits, **rules)
    assert list(ids[[0, 2, 3]]) == [30000] * 3 and ids[1] in (5, 30000)


@needs_hopper
def test_frequencies_at_a_vocabulary_of_152_000():
    logits = jnp.round(normal(1, (1, 152064), np.float32, scale=4)) / 2
    rules, batch = dict(temperature=0.8, top_k=500, top_p=0.9), jnp.tile(logits, (1024, 1))
    ids = [sample(batch, keys(seed, 1024), **rules, backend=KERNELS) for seed in range(10)]
    assert_frequencies_match(np.concatenate(ids), probabilities(logits, **rules)[0])


def test_top_k_tells_neighbouring_floats_apart_at_any_temperature():
    logits = np.full((ROWS, VOCAB), 0.1, np.float32)
    logits[:, [7, 290]] = np.nextafter(np.float32(0.1), np.float32(1)), 12
    assert set(draw(logits, temperature=1e6, top_k=2)) == {7, 290}


@pytest.mark.parametrize("backend", [KERNELS, "reference"])
def test_temperature_zero_takes_the_first_of_the_likeliest(backend):
    logits = np.minimum(normal(3, (ROWS, VOCAB), np.float32), 2)
    np.testing.assert_array_equal(draw(logits, temperature=0.0, backend=backend), logits.argmax(-1))


@pytest.mark.parametrize("backend", [KERNELS, "reference"])
def test_rows_that_are_not_finite_end_normally(backend):
    logits = np.full((ROWS, VOCAB), -np.inf, np.float32)
    logits[1::2] = np.nan
    logits[2:, 277] = [5, 5, -3e38, -3e38, 3e38, 3e38, np.inf, np.inf, 0, 0]
    ids = draw(logits, top_k=5, top_p=0.5, backend=backend)
    assert ((ids[:2] >= 0) & (ids[:2] < VOCAB)).all()
    assert (ids[2:] == 277).all()


@pytest.mark.parametrize("backend", [KERNELS, "reference"])
def test_a_row_draws_the_same_wherever_it_stands(backend):
    logits, row_keys = normal(4, (ROWS, VOCAB), np.float32), keys(5, ROWS)
    numbers = dict(
        temperature=np.linspace(0, 2, ROWS), top_k=np.arange(ROWS) * 9, top_p=np.linspace(1, 0.5, ROWS),
        min_p=np.linspace(0.1, 0, ROWS),
    )  # fmt: skip
    ids = sample(logits, row_keys, **numbers, backend=backend)
    order = np.array([7, 7, 3, 11, 0, 1, 9, 9, 9, 2, 5, 4])
    moved = sample(logits[order], row_keys[order], **{name: a[order] for name, a in numbers.items()}, backend=backend)
    np.testing.assert_array_equal(moved, ids[order])


@pytest.mark.parametrize("backend", [KERNELS, "reference"])
def test_a_rule_that_is_off_draws_what_no_rule_does(backend):
    logits = normal(4, (ROWS, VOCAB), np.float32)
    expected = sample(logits, keys(0, ROWS), min_p=0.2, backend=backend)
    np.testing.assert_array_equal(draw(logits, min_p=0.2, backend=backend), expected)


@settings(max_examples=4, deadline=None, derandomize=True, database=None)
@given(seed=st.integers(0, 2**31 - 1), spread=st.sampled_from([0.01, 3, 100]), masked=st.sampled_from([0, 0.5, 0.95]))
def test_never_draws_a_token_that_the_rules_drop(seed, spread, masked):
    rng = np.random.default_rng(seed)
    logits = np.where(rng.random((ROWS, VOCAB)) < masked, -np.inf, normal(seed, (ROWS, VOCAB), np.float32, spread))
    choices = [0.1, 1, 30.0], [0, 1, 3, 40, 1000], [0, 0.1, 0.9, 1], [0, 0.05, 1]
    numbers = {name: rng.choice(values, ROWS) for name, values in zip(RULES, choices, strict=True)}
    odds = probabilities(jnp.asarray(logits), **numbers)
    assert (odds[np.arange(ROWS), draw(logits, seed, **numbers)] > 0).all()


def test_bad_arguments_are_named():
    logits = jnp.zeros((2, 5))
    with pytest.raises(ValueError, match="keys must be 2 keys"):
        sample(logits, keys(0, 3))
    with pytest.raises(ValueError, match=r"top_p must be one number.*\(3,\)"):
        sample(logits, keys(0, 2), top_p=np.ones(3))
    with pytest.raises(ValueError, match="up to 262144 logits, not 300000"):
        sample(jnp.zeros((2, 300000)), keys(0, 2), backend=KERNELS)
