"""The real model against transformers' outputs."""

import json

import numpy as np
import pytest

from tests.conftest import GOLDEN

CASES = json.loads((GOLDEN / "gpt2.json").read_text(encoding="utf-8"))["generate"]

# Values that change nothing. Given to every case that has a rule, they let those cases share a few programs.
NEUTRAL = dict(repetition_penalty=1, no_repeat_ngram_size=0, min_new_tokens=0, bad_words_ids=[[1, 2, 3, 4]])


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
def test_generate_equals_transformers(real_lm, case):
    options = case["options"]
    if options.keys() != {"max_new_tokens"}:
        options = NEUTRAL | {"stop_strings": "never-seen"} | options
        options["eos_token_id"] = np.resize(options.get("eos_token_id", real_lm.config.eos_token_id), 3)
    completion = real_lm.generate(case["prompt"], **options)
    assert completion.tokens == case["new_ids"]
    text = case["text"]
    if completion.finish_reason == "eos":
        text = text.removesuffix(real_lm.tokenizer.decode(case["new_ids"][-1:]))
    for stop in case["options"].get("stop_strings", []):
        text = text.partition(stop)[0]
    assert completion.text == text
