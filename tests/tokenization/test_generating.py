"""Generating with tokenizers in which a token's text depends on its neighbours."""

import pytest

import gpt2_jax
from tests.tokenization.kinds import REPORTS


@pytest.mark.slow
@pytest.mark.parametrize(("report", "prompt"), [("metaspace", "작은 고양이가"), ("wordpiece", "今天 boats")])
def test_text_stop_strings_and_bad_words_follow_the_prompt(report, prompt):
    lm = gpt2_jax.load(REPORTS / report, dtype="float32")
    decode, before = lm.tokenizer.decode, lm.tokenizer.encode(prompt)
    options = dict(max_new_tokens=24, temperature=5.0, seed=0, suppress_tokens=sorted(lm.tokenizer.special_ids))
    free = lm.generate(prompt, **options)
    assert decode(before) + free.text == decode(before + free.tokens)

    def text_of(count):
        return decode(before + free.tokens[:count]).removeprefix(decode(before))

    # A word with the space before it, which its token does not have when it is decoded alone.
    count = next(n for n in range(4, 24) if len(word := text_of(n)[len(text_of(n - 1)) :]) > 1 and word[0] == " ")
    stop = text_of(count)[len(text_of(count - 2)) :]
    stream = lm.stream(prompt, stop_strings=[stop], **options)
    assert "".join(stream) == free.text[: free.text.index(stop)]
    needed = next(n for n in range(25) if stop in text_of(n))
    assert (stream.completion.tokens, stream.completion.finish_reason) == (free.tokens[:needed], "stop")

    assert free.tokens[count - 1] not in lm.generate(prompt, bad_words=[word.strip()], **options).tokens
