import numpy as np
import pytest

from gpt2_jax import FinishReason, Sampling, beam_search, decode_step
from gpt2_jax.generation import loop
from tests.generation import oracle
from tests.generation.test_generate import LENGTHS, PROMPTS, TOKENS, rows

NEW = 10


def search(model, **options):
    return beam_search(model, TOKENS, LENGTHS, max_new_tokens=NEW, num_beams=3, num_return_sequences=3, **options)


@pytest.mark.parametrize("length_penalty", [-1.0, 0.0, 1.0, 2.5])
@pytest.mark.parametrize(("early_stopping", "steps"), [(False, 1), (True, 4), ("never", 4)])
def test_hypotheses_are_the_oracles(model, early_stopping, steps, length_penalty, monkeypatch):
    monkeypatch.setitem(loop.STEPS_PER_CHECK, loop.platform(), steps)
    options = dict(length_penalty=length_penalty, early_stopping=early_stopping, eos_token_id=[2, 11, 14])
    options |= dict(repetition_penalty=1.3, no_repeat_ngram_size=2, min_new_tokens=1, stop_ids=[[5, 1]])
    expected = [new for prompt in PROMPTS for new in oracle.beams(model, prompt, NEW, num_beams=3, **options)]
    assert rows(search(model, **options)) == expected


RULED = dict(no_repeat_ngram_size=2, bad_words_ids=[[3]], top_logprobs=1)


def test_each_hypothesis_has_its_own_logprobs_and_cache(model):
    out = search(model, **RULED)
    logits, _ = decode_step(model, [new[-1] for new in rows(out)], out.cache)
    for row, new in enumerate(rows(out)):
        steps = [oracle.next_logprobs(model, PROMPTS[row // 3] + new[:at]) for at in range(len(new) + 1)]
        expected = [steps[at][1][id] for at, id in enumerate(new)]
        np.testing.assert_allclose(np.asarray(out.logprobs)[row, : len(new)], expected, atol=1e-4)
        assert np.asarray(out.top_tokens)[row, : len(new), 0].tolist() == [step[0].argmax() for step in steps[:-1]]
        np.testing.assert_allclose(np.asarray(logits)[row], steps[-1][0], atol=1e-4)


def test_beams_with_no_token_left_end_as_they_are(model):
    out = search(model, **RULED | dict(no_repeat_ngram_size=1, bad_words_ids=[[id] for id in range(14)]))
    assert np.asarray(out.finish_reason).tolist() == [FinishReason.BANNED] * 12
    assert sorted(rows(out)[:3]) == [[], [14, 15], [15, 14]]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "needs num_beams"),
        ({"sampling": Sampling(num_beams=2), "top_p": 0.9}, "num_beams=2 cannot be combined with sampling"),
        ({"num_beams": 2, "num_return_sequences": 3}, "num_beams of at least 3"),
        ({"beams": 2}, "unknown option 'beams'"),
    ],
)
def test_bad_searches_are_refused(model, options, message):
    with pytest.raises(ValueError, match=message):
        beam_search(model, TOKENS, LENGTHS, max_new_tokens=NEW, **options)
