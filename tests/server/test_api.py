"""The official client gets the library's own results."""

from typing import Literal

import openai
import pydantic
import pytest

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # as the client calls /v1/completions

REASONS = {"eos": "stop", "stop": "stop", "length": "length"}
PROMPTS = ["the fox", "é dog"]
HELLO = [{"role": "system", "content": "Hi"}, {"role": "user", "content": "the fox"}]
# Each pair is OpenAI's fields, and the library's options that they mean.
CASES = [
    ({}, {}),
    (dict(temperature=0), dict(temperature=0)),
    (dict(top_p=0.5, stop=["e", "o"], n=3), dict(top_p=0.5, stop_strings=["e", "o"], num_return_sequences=3)),
    (dict(logit_bias={"0": 3}, n=2), dict(logit_bias={0: 3}, num_return_sequences=2)),
    (
        dict(temperature=0, presence_penalty=-2, frequency_penalty=0.5),
        dict(temperature=0, presence_penalty=-2, frequency_penalty=0.5, penalize_prompt=False),
    ),
    (dict(extra_body=dict(top_k=3, regex="[a-z]+", tools=[], user="x", stop=None)), dict(top_k=3, regex="[a-z]+")),
]


def joined(chunks, text_of):
    """Each choice's text and finish reason, which only its last chunk has."""
    choices = {}
    for choice in (choice for chunk in chunks for choice in chunk.choices):
        text, reason = choices.get(choice.index, ("", None))
        assert reason is None
        choices[choice.index] = text + text_of(choice), choice.finish_reason
    assert len({chunk.id for chunk in chunks}) == 1
    return [choices[index] for index in range(len(choices))]


@pytest.mark.parametrize(("fields", "options"), CASES)
def test_completions(client, lm, fields, options):
    options = dict(temperature=1, max_new_tokens=16, num_return_sequences=1, seed=2**64 - 5) | options
    expected = [one for samples in lm.generate(PROMPTS, **options) for one in samples]
    texts = [(one.text, REASONS[one.finish_reason]) for one in expected]
    fields = dict(model="tiny", prompt=PROMPTS, seed=-5, **fields)

    reply = client.openai.completions.create(**fields)
    type(reply).model_validate(reply.model_dump())
    assert [(choice.text, choice.finish_reason) for choice in reply.choices] == texts
    read, new = sum(len(lm.tokenizer.encode(text)) for text in PROMPTS), sum(len(one.tokens) for one in expected)
    assert reply.usage.to_dict() == dict(prompt_tokens=read, completion_tokens=new, total_tokens=read + new)

    chunks = list(client.openai.completions.create(**fields, stream=True, stream_options={"include_usage": True}))
    assert joined(chunks, lambda choice: choice.text) == texts
    assert [chunk.usage for chunk in chunks] == [None] * (len(chunks) - 1) + [reply.usage]


def test_chat(client, lm):
    expected = lm.chat(HELLO, temperature=1, seed=1, max_new_tokens=9, top_logprobs=2)
    parts = [{"type": "text", "text": text} for text in ("the", " fox")]
    messages = [{"role": "developer", "content": "Hi"}, {"role": "user", "content": parts}]
    fields = dict(model="tiny", messages=messages, seed=1, max_completion_tokens=9, logprobs=True, top_logprobs=2)

    reply = client.openai.chat.completions.create(**fields)
    type(reply).model_validate(reply.model_dump())
    (choice,) = reply.choices
    assert (choice.message.role, choice.message.content, choice.finish_reason) == ("assistant", expected.text, "length")
    assert [
        (bytes(one.bytes), one.logprob, [top.logprob for top in one.top_logprobs]) for one in choice.logprobs.content
    ] == [
        (lm.tokenizer.token_bytes(id), logprob, list(top.values()))
        for id, logprob, top in zip(expected.tokens, expected.logprobs, expected.top_logprobs, strict=True)
    ]

    chunks = list(client.openai.chat.completions.create(**fields, stream=True))
    assert type(chunks[0]).model_validate(chunks[0].model_dump()).choices[0].delta.role == "assistant"
    assert joined(chunks, lambda choice: choice.delta.content) == [(expected.text, "length")]
    assert [one for chunk in chunks for one in chunk.choices[0].logprobs.content] == choice.logprobs.content


def test_a_chat_may_fill_the_context_and_take_back_its_own_reply(client, lm):
    first = client.openai.chat.completions.create(model="tiny", messages=HELLO[1:], max_tokens=1, temperature=0)
    messages = [HELLO[1], first.choices[0].message, HELLO[1]]
    reply = client.openai.chat.completions.create(model="tiny", messages=messages, extra_body={"eos_token_id": []})
    assert (reply.usage.total_tokens, reply.choices[0].finish_reason) == (64, "length")


class Pet(pydantic.BaseModel):
    kind: Literal["cat", "dog"]
    old: bool


def test_response_formats(client):
    fields = dict(model="tiny", messages=HELLO[1:], seed=0)
    assert isinstance(
        client.openai.chat.completions.parse(**fields, response_format=Pet).choices[0].message.parsed, Pet
    )
    with pytest.raises(openai.LengthFinishReasonError):
        client.openai.chat.completions.parse(**fields, response_format=Pet, max_tokens=4)
    reply = client.openai.chat.completions.create(**fields, response_format={"type": "json_object"}, max_tokens=3)
    assert reply.choices[0].message.content.startswith("{")


def test_echo_scores_the_prompt(client, lm):
    ids = lm.tokenizer.encode(text := "é the fox")
    score = lm.score(ids, bos=False, top_logprobs=2)
    after = lm.generate(ids, max_new_tokens=3, regex="[a-z]+")
    fields = dict(model="tiny", echo=True, logprobs=2, temperature=0, extra_body={"regex": "[a-z]+"})
    for prompt in (text, ids, [ids]):
        (choice,) = client.openai.completions.create(**fields, prompt=prompt, max_tokens=3).choices
        found = choice.logprobs
        assert (choice.text, found.tokens[:2]) == (text + after.text, ["bytes:\\xc3", "bytes:\\xa9"])
        assert found.token_logprobs == [None, *score.logprobs[1:], *after.logprobs]
        assert found.top_logprobs[0] is None
        for top, ours, logprob in zip(found.top_logprobs[1:], score.top_logprobs[1:], score.logprobs[1:], strict=False):
            assert set(top.values()) == {*ours.values(), logprob}
        assert all(map(choice.text.startswith, found.tokens[2:], found.text_offset[2:]))

    chunks = list(client.openai.completions.create(**fields, prompt=text, max_tokens=3, stream=True))
    assert [at for chunk in chunks for at in chunk.choices[0].logprobs.text_offset] == found.text_offset
    alone = client.openai.completions.create(**fields, prompt=text, max_tokens=0)
    assert alone.choices[0].logprobs.token_logprobs == found.token_logprobs[: len(ids)]
    assert (alone.choices[0].text, alone.choices[0].finish_reason, alone.usage.completion_tokens) == (text, "length", 0)


def test_a_prompt_that_nothing_follows_may_fill_the_context(client):
    assert client.openai.completions.create(model="tiny", prompt=[5] * 64, max_tokens=0).usage.prompt_tokens == 64


@pytest.mark.slow
def test_beams(client, lm):
    expected = lm.generate(PROMPTS, num_beams=3, num_return_sequences=2, max_new_tokens=16)
    reply = client.openai.completions.create(model="tiny", prompt=PROMPTS, n=2, extra_body={"num_beams": 3})
    assert [choice.text for choice in reply.choices] == [beam.text for beams in expected for beam in beams]


def test_models(client):
    assert list(client.openai.models.list()) == [client.openai.models.retrieve("tiny")]
    with pytest.raises(openai.NotFoundError, match="ask for 'tiny'"):
        client.openai.models.retrieve("some/other")


def test_the_tokenizer(client, lm):
    ids = lm.tokenizer.encode("é fox")
    assert client.ask("/tokenize", {"prompt": "é fox"}) == (200, {"tokens": ids, "count": len(ids)})
    assert client.ask("/detokenize", {"tokens": ids}) == (200, {"prompt": "é fox"})
    assert client.ask("/detokenize", {"tokens": [-1]})[0] == 400
    assert lm.tokenizer.encode(client.ask("/tokenizer_info")[1]["eos_token"]) == [lm.tokenizer.eos_token_id]


def test_metrics(client):
    before = client.metrics()
    client.openai.completions.create(model="tiny", prompt="a", max_tokens=5, n=2, extra_body={"eos_token_id": []})
    after = client.metrics()
    for name, more in [
        ("generated_tokens_total", 10),
        ("time_to_first_token_seconds_count", 1),
        ('requests_total{status="200"}', 1),
    ]:
        assert after[f"gpt2_jax_{name}"] - before.get(f"gpt2_jax_{name}", 0) == more
    assert after["gpt2_jax_pages"] > after["gpt2_jax_pages_in_use"] == after["gpt2_jax_waiting"] == 0
