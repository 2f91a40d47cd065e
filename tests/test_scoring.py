import math

import jax
import numpy as np
import pytest

from gpt2_jax.scoring import Score, perplexity, score, score_tokens
from tests.models import TINY, tiny_model
from tests.parity.rule import KERNELS, needs_attention

SIZE = TINY["n_positions"]
TEXT = "".join(map(chr, np.random.default_rng(0).integers(1, 200, 300)))


class Characters:
    @staticmethod
    def encode(text):
        return list(map(ord, text))


@pytest.fixture(scope="module")
def model():
    return tiny_model()


@jax.jit
def all_logprobs(model, tokens):
    return jax.nn.log_softmax(model(tokens[None])[0])


def oracle(model, text):
    """The logprob of each character but the first, from the full logits."""
    ids = Characters.encode(text)
    return np.asarray(all_logprobs(model, np.pad(ids, (0, SIZE - len(ids)))))[np.arange(len(ids) - 1), ids[1:]]


def test_real_weights_give_the_logprobs_of_transformers(real_lm, golden):
    for case in golden["logits"]:
        if case["model"] == "openai-community/gpt2" and len(case["ids"]) in (23, 1024):
            logprobs, _ = score_tokens(real_lm.model, [case["ids"]])
            np.testing.assert_allclose(logprobs[0], case["token_logprobs"], atol=1e-3)


def test_lists_come_back_in_order_and_no_context_is_bos(model):
    texts = [TEXT[i : i + length] for i, length in enumerate([3, 70, 0, 1, 20, 90] * 3)]
    contexts = ["", "ab", "c"] * 6
    for got, text, context in zip(score(model, Characters, texts, context=contexts), texts, contexts, strict=True):
        before = context or "\0"
        assert got.tokens == Characters.encode(text)
        np.testing.assert_allclose(got.logprobs, oracle(model, before + text)[len(before) - 1 :], atol=1e-4)


def test_is_greedy_needs_every_token_to_be_the_likeliest(model):
    text = "ab"
    for _ in range(3):
        ids = np.pad(Characters.encode(text), (0, SIZE - len(text)))
        text += chr(int(all_logprobs(model, ids)[len(text) - 1].argmax()))
    spoilt = text[2:4] + chr(ord(text[4]) ^ 1)
    assert [got.is_greedy for got in score(model, Characters, [text[2:], spoilt], context="ab")] == [True, False]
    assert score(model, Characters, "") == Score([], [], True)


def test_a_long_context_keeps_its_end_and_a_long_text_slides(model):
    got = score(model, Characters, TEXT[-5:], context=TEXT[:-5])
    np.testing.assert_allclose(got.logprobs, oracle(model, TEXT[-SIZE:])[-5:], atol=1e-4)
    whole = "\0" + TEXT[:150]
    expected = [*oracle(model, whole[:96]), *oracle(model, whole[48:144])[-48:], *oracle(model, whole[-96:])[-7:]]
    np.testing.assert_allclose(score(model, Characters, whole[1:]).logprobs, expected, atol=1e-4)


@pytest.mark.parametrize(("length", "stride"), [(2, None), (193, None), (300, None), (300, 40), (100, 1)])
def test_perplexity_scores_each_token_in_the_first_window_that_holds_it(model, length, stride):
    text, seen = TEXT[:length], {}
    for start in range(0, length - 1, stride or SIZE):
        for position, logprob in enumerate(oracle(model, text[start : start + SIZE]), start + 1):
            seen.setdefault(position, float(logprob))
    expected = math.exp(-sum(seen.values()) / len(seen))
    assert perplexity(model, Characters, text, stride=stride) == pytest.approx(expected, rel=1e-4)


@needs_attention
def test_kernels_agree_with_the_reference_and_padding_is_neutral():
    tokens, lengths = np.array([Characters.encode(TEXT[:20])] * 2), np.array([20, 7])
    tokens[1, 7:] = -5
    (got, is_greedy), (expected, _) = (
        score_tokens(tiny_model(dtype="float16", backend=backend, n_layer=1), tokens, lengths)
        for backend in (KERNELS, "reference")
    )
    np.testing.assert_allclose(got, expected, atol=2e-2)
    assert not got[1, 6:].any() and is_greedy[1, 6:].all()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: perplexity(m, Characters, "a"), "at least 2 tokens, got 1"),
        (lambda m: perplexity(m, Characters, "abc", stride=97), "stride must be .* 96, got 97"),
        (lambda m: score(m, Characters, ["a", "b"], context=["c"]), "2 texts and 1 contexts"),
        (lambda m: score(m, Characters, [1, 2]), "only strings can be scored, got int"),
        (lambda m: score(m, Characters, chr(200)), "token id 200 is outside"),
        (lambda m: score(tiny_model(bos_token_id=None), Characters, "a"), "no BOS token"),
    ],
)
def test_bad_input_is_named(model, call, message):
    with pytest.raises(ValueError, match=message):
        call(model)
