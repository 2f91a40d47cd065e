import copy

import jax
import pytest
from flax import nnx

from gpt2_jax import LanguageModel
from gpt2_jax.chat import Chat
from gpt2_jax.engine.request import encode_chat
from gpt2_jax.tokenization import byte_tokenizer

# With only letters to say, and no end to its line, every reply is the full length and is valid text.
OPTIONS = dict(max_new_tokens=5, frequency_penalty=0.5, bad_words_ids=[[id] for id in (0, 32, *range(43, 49))])


def turn(message, reply=None):
    return f"User: {message}\nAssistant:" + ("" if reply is None else f"{reply}\n")


def assert_as_uncached(lm, stream, transcript):
    text, expected = "".join(stream), lm.generate(transcript, **OPTIONS)
    assert (text, stream.completion.tokens) == (expected.text, expected.tokens)
    assert stream.completion.logprobs == pytest.approx(expected.logprobs, abs=1e-4)
    return text


def test_turns_reuse_the_cache_until_the_oldest_must_go(lm):
    own = copy.copy(lm)
    chat = Chat(own, **OPTIONS)
    first = assert_as_uncached(lm, chat.reply("hi"), turn("hi"))
    before = own.engine.stats.prefilled_tokens
    second = assert_as_uncached(lm, chat.reply("why"), transcript := turn("hi", first) + turn("why"))
    if jax.default_backend() == "cpu":  # A GPU's page is longer than this transcript.
        assert own.engine.stats.prefilled_tokens - before <= len(lm.tokenizer.encode(transcript)) - 16
    assert_as_uncached(lm, chat.reply("ok"), turn("why", second) + turn("ok"))


@pytest.mark.parametrize("pieces", [0, 1, 2])
def test_an_abandoned_reply_counts_as_far_as_it_was_read(lm, pieces):
    chat = Chat(lm, **OPTIONS)
    abandoned = chat.reply("hi")
    shown = "".join(next(abandoned) for _ in range(pieces))
    assert_as_uncached(lm, chat.reply("why"), turn("hi", shown) + turn("why"))
    assert list(abandoned) == []


def test_a_message_too_long_is_refused_and_loses_nothing(lm):
    chat = Chat(lm, **OPTIONS)
    first = "".join(chat.reply("hi"))
    with pytest.raises(ValueError, match="past the context of 64"):
        chat.reply("x" * 50)
    assert_as_uncached(lm, chat.reply("why"), turn("hi", first) + turn("why"))


def test_beams_are_refused(lm):
    with pytest.raises(ValueError, match="num_beams"):
        Chat(lm, num_beams=2)


def test_messages_with_no_template_are_a_transcript_of_plain_text():
    messages = [{"role": "system", "content": "be brief"}, {"role": "user", "content": "a<|end|>"}]
    assert encode_chat(byte_tokenizer(special={"<|end|>": 256}), messages) == list(
        b"be brief\nUser: a<|end|>\nAssistant:"
    )


def test_one_call_gives_a_conversations_reply(lm):
    messages = [{"role": "system", "content": "no"}, {"role": "user", "content": "hi"}]
    text = assert_as_uncached(lm, Chat(lm, system="no", **OPTIONS).reply("hi"), "no\n" + turn("hi"))
    assert lm.chat(messages, **OPTIONS).text == "".join(lm.chat(messages, stream=True, **OPTIONS)) == text


def test_a_cache_from_other_weights_is_not_reused(lm):
    own = LanguageModel(nnx.clone(lm.model), lm.tokenizer)
    chat = Chat(own, **OPTIONS)
    first = "".join(chat.reply("hi"))
    own.model.h[0].ln_1.weight[...] *= 2
    assert_as_uncached(own, chat.reply("why"), turn("hi", first) + turn("why"))
