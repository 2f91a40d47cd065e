"""Real models against transformers' outputs."""

import json

import pytest

import gpt2_jax
from tests.conftest import GOLDEN

CASES = json.loads((GOLDEN / "gpt2.json").read_text(encoding="utf-8"))["generate"]


def is_slow(case):
    return "num_beams" in case["options"] or "context_limit" in case["name"]


@pytest.mark.parametrize(
    "case",
    [pytest.param(case, id=case["name"], marks=[pytest.mark.slow] * is_slow(case)) for case in CASES],
)
def test_generate_equals_transformers(real_lm, case):
    completion = real_lm.generate(case["prompt"], **case["options"])
    assert completion.tokens == case["new_ids"]
    text = case["text"]
    if completion.finish_reason == "eos":
        text = text.removesuffix(real_lm.tokenizer.decode(case["new_ids"][-1:]))
    for stop in case["options"].get("stop_strings", []):
        text = text.partition(stop)[0]
    assert completion.text == text


@pytest.mark.slow
def test_smollm2s_replies_equal_transformers(real_chat_lm):
    for case in json.loads((GOLDEN / "smollm2.json").read_text(encoding="utf-8"))["chats"]:
        reply = real_chat_lm.chat(case["messages"], max_new_tokens=len(case["new_ids"]))
        assert (reply.tokens, reply.text) == (case["new_ids"], case["text"].removesuffix("<|im_end|>"))


def test_a_templates_reply_equals_transformers():
    folder = GOLDEN / "reports" / "chat-template"
    lm, expected = gpt2_jax.load(folder, dtype="float32"), json.loads((folder / "expected.json").read_bytes())
    assert lm.chat(expected["messages"], max_new_tokens=len(expected["greedy_ids"])).tokens == expected["greedy_ids"]
