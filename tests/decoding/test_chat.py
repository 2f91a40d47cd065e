import pytest

from gpt2_jax.chat import Chat
from gpt2_jax.decoding import batches, engine

# With only letters to say, and no end to its line, every reply is the full length and is valid text.
OPTIONS = dict(max_new_tokens=5, frequency_penalty=0.5, bad_words_ids=[[id] for id in (0, 32, *range(43, 49))])


def turn(message, reply=None):
    return f"User: {message}\nAssistant:" + ("" if reply is None else f"{reply}\n")


def assert_as_uncached(lm, stream, transcript):
    text, expected = "".join(stream), lm.generate(transcript, **OPTIONS)
    assert (text, stream.completion.tokens) == (expected.text, expected.tokens)
    assert stream.completion.logprobs == pytest.approx(expected.logprobs, abs=1e-4)
    return text


@pytest.fixture
def prefilled(monkeypatch):
    """How many tokens each prefill was given."""
    counts, pad_prompts = [], batches.pad_prompts
    monkeypatch.setattr(
        batches, "pad_prompts", lambda ids, *rest: counts.append(len(ids[0])) or pad_prompts(ids, *rest)
    )
    return counts


def test_turns_reuse_the_cache_until_the_oldest_must_go(lm, prefilled):
    chat = Chat(lm, **OPTIONS)
    first = assert_as_uncached(lm, chat.reply("hi"), turn("hi"))
    second = assert_as_uncached(lm, chat.reply("why"), turn("hi", first) + turn("why"))
    by_chat, from_scratch = prefilled[-2:]
    assert by_chat <= from_scratch - len(lm.tokenizer.encode(turn("hi")))
    assert_as_uncached(lm, chat.reply("ok"), turn("why", second) + turn("ok"))


@pytest.mark.parametrize("pieces", [0, 1, 2])
def test_an_abandoned_reply_counts_as_far_as_it_was_read(lm, pieces, steps_at_a_time):
    chat = Chat(lm, **OPTIONS)
    abandoned = chat.reply("hi")
    shown = "".join(next(abandoned) for _ in range(pieces))
    assert_as_uncached(lm, chat.reply("why"), turn("hi", shown) + turn("why"))
    assert list(abandoned) == []


def test_an_interrupt_that_loses_the_cache_loses_no_text(lm, monkeypatch):
    chat, run = Chat(lm, **OPTIONS), engine._run
    stream = chat.reply("hi")
    shown = next(stream)

    def interrupted(*arguments):
        run(*arguments)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(engine, "_run", interrupted)
        next(stream)
    assert_as_uncached(lm, chat.reply("why"), turn("hi", shown) + turn("why"))


def test_a_message_too_long_is_refused_and_loses_nothing(lm):
    chat = Chat(lm, **OPTIONS)
    first = "".join(chat.reply("hi"))
    with pytest.raises(ValueError, match="past the context of 64"):
        chat.reply("x" * 50)
    assert_as_uncached(lm, chat.reply("why"), turn("hi", first) + turn("why"))


def test_beams_are_refused(lm):
    with pytest.raises(ValueError, match="num_beams"):
        Chat(lm, num_beams=2)
