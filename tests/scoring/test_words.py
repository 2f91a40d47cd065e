import itertools
import math
import random

import numpy as np
import pytest

from gpt2_jax.scoring import score
from gpt2_jax.tokenization import byte_tokenizer
from tests.models import tiny_model
from tests.tokenization.kinds import KINDS

WORDS = [
    "the",
    "boats",
    "Boat's",
    "café",
    "cafe\u0301",
    "🙂",
    "👩\u200d💻!",
    "天河",
    "\ufb01ne",
    "\uff46",
    "12,",
    "작은",
]
SPACES = [" ", " ", "  ", "\n", " \n\n", "\t", "\u00a0"]


@pytest.fixture(scope="module")
def model():
    return tiny_model(vocab_size=400, n_positions=16, n_layer=1, n_embd=32)


def random_text(rng):
    parts = [part for _ in range(rng.randint(1, 6)) for part in (rng.choice(SPACES), rng.choice(WORDS))]
    return "".join(parts[rng.random() < 0.8 :]) + rng.choice(["", "", *SPACES])


@pytest.mark.parametrize("kind", KINDS)
def test_words_and_offsets_slice_the_text_and_sum_to_its_score(model, kind):
    rng, tokenizer = random.Random(0), KINDS[kind]
    texts = [random_text(rng) for _ in range(60)]
    for text, got in zip(texts, score(model, tokenizer, texts), strict=True):
        assert "".join(text[start:end] for start, end in got.offsets) == text
        assert len(got.offsets) == len(got.tokens) == len(got.logprobs)
        words = got.words()
        assert [word.text for word in words] == [text[word.start : word.end] for word in words] == text.split()
        assert sum(word.logprob for word in words) == pytest.approx(sum(got.logprobs))
        # The tokens of the words so far are those that the text up to there has by itself.
        for count, word in enumerate(words[:-1], 1):
            if got.tokens[: len(ids := tokenizer.encode(text[: word.end]))] == ids:
                assert sum(word.logprob for word in words[:count]) == pytest.approx(sum(got.logprobs[: len(ids)]))


@pytest.mark.parametrize(
    ("kind", "pieces"),
    [
        ("byte-level", ["the", " ", " ", "", "", "", "🙂"]),
        ("prefix space", ["the", " ", "", "é"]),
        ("normalizer", ["the", " \uff46\uff45\uff52\uff52\uff59"]),
        ("wordpiece", ["Böat", "s", "  🙂", " 🙂🙂", "天", " THE "]),
        ("unigram", ["", "🙂🙂", " the", "  boat"]),
    ],
)
def test_offsets_follow_the_text_through_the_tokenizers_changes(kind, pieces):
    offsets = KINDS[kind].offsets(KINDS[kind].encode(text := "".join(pieces)), text)
    assert [text[start:end] for start, end in offsets] == pieces


def test_words_that_share_a_token_count_as_one(model):
    words = score(model, byte_tokenizer(special={"b c": 256}), "a ab cd e").words()
    assert [word.text for word in words] == ["a", "ab cd", "e"]


@pytest.mark.parametrize("context", ["", "ba"])
def test_the_boundary_correction_is_pimentel_and_meisters(model, context):
    """P(word | words before) is a ratio of prefix probabilities, each of whole words: a space or the end follows."""
    vocab = {b"a": 1, b"b": 2, b" ": 3, b" a": 4, b" b": 5, b"\n": 6}
    tokenizer = byte_tokenizer(vocab, [(b" ", b"a"), (b" ", b"b")], {"<end>": 0})
    before, words = tokenizer.encode(context) or [0], [" ab" if context else "ab", " b", " aab"]
    ids = before + tokenizer.encode("".join(words))
    odds = np.exp(np.asarray(model(np.array([ids]))[0], np.float64))
    odds /= odds.sum(1, keepdims=True)

    def prefix_probability(count):
        end = len(before) + len(tokenizer.encode("".join(words[:count])))
        following = [0, 3, 4, 5, 6] if count or context else [0, 1, 2]  # The first word has no space before it.
        return odds[np.arange(len(before) - 1, end - 1), ids[len(before) : end]].prod() * odds[end - 1, following].sum()

    expected = [math.log(after / first) for first, after in itertools.pairwise(map(prefix_probability, range(4)))]
    got = score(model, tokenizer, "".join(words), context=context).words(boundary_correction=True)
    assert [word.logprob for word in got] == pytest.approx(expected, abs=1e-4)


def test_the_correction_runs_across_windows_and_leaves_a_final_space_alone(model):
    tokenizer, text = byte_tokenizer(), "ab cd " * 6
    whole, start = score(model, tokenizer, [text, text[:14]])
    corrected = [word.logprob for word in whole.words(boundary_correction=True)]
    assert corrected[:5] == pytest.approx([word.logprob for word in start.words(boundary_correction=True)], abs=1e-4)
    assert sum(corrected) == pytest.approx(sum(whole.logprobs) - whole.boundary_logprobs[0])
    assert [bool(value) for value in whole.boundary_logprobs] == [True, *(letter == " " for letter in text[1:]), False]
