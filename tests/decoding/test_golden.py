"""The real model against transformers' outputs."""

import json

import pytest

from tests.conftest import GOLDEN

CASES = json.loads((GOLDEN / "gpt2.json").read_text(encoding="utf-8"))["generate"]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
def test_generate_equals_transformers(real_lm, case):
    completion = real_lm.generate(case["prompt"], **case["options"])
    assert completion.tokens == case["new_ids"]
    text = case["text"]
    if completion.finish_reason == "eos":
        text = text.removesuffix(real_lm.tokenizer.decode(case["new_ids"][-1:]))
    for stop in case["options"].get("stop_strings", []):
        text = text.partition(stop)[0]
    assert completion.text == text
