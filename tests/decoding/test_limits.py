"""What a checkpoint's tokens ask of generation, and input and use at their extremes."""

import copy
import gc
import sys

import jax
import pytest

from gpt2_jax import GPT2Config, LanguageModel
from gpt2_jax.chat import Chat
from gpt2_jax.decoding import loop
from gpt2_jax.decoding.sampling import Sampling
from tests.decoding.test_chat import OPTIONS, assert_as_uncached, turn
from tests.decoding.test_language_model import HOT


def test_padding_rows_are_never_sampled(lm):
    drawn = {id for seed in range(40) for id in lm.generate("a", **HOT, seed=seed).tokens}
    assert drawn == set(range(lm.tokenizer.vocab_size)) < set(range(lm.config.vocab_size))


def test_each_of_the_models_eos_ids_ends_a_row():
    config = GPT2Config(eos_token_id=3, other_eos_token_ids=(5, 4))
    assert loop.eos_ids(config, Sampling()).tolist() == [3, 5, 4]


def test_a_model_that_wants_a_bos_gets_it_once(lm):
    (tokenizer := copy.copy(lm.tokenizer)).prompt_start = [0]
    wanting = LanguageModel(lm.model, tokenizer)
    assert wanting.generate("a", **HOT, seed=0) == lm.generate("<|end|>a", **HOT, seed=0)
    chat = Chat(wanting, **OPTIONS)
    first = assert_as_uncached(lm, chat.reply("hi"), "<|end|>" + turn("hi"))
    assert_as_uncached(lm, chat.reply("why"), "<|end|>" + turn("hi", first) + turn("why"))


@pytest.mark.parametrize(
    ("unit", "count", "message"),
    [
        ("a", 100_000_000, "has more than 1,000,000 characters"),
        (" ", 1_000_000, "has more than 500,000 white-space characters"),
        ("\ud800", 1, "has a surrogate"),
    ],
    ids=["100 MB", "spaces", "surrogate"],
)
def test_a_hopeless_prompt_is_named_before_it_is_tokenised(lm, unit, count, message):
    with pytest.raises(ValueError, match=f"the prompt at index 1 {message}"):
        lm.generate(["a", unit * count])


def test_a_thousand_calls_keep_nothing(lm):
    def kept_after(calls):
        for seed in calls:
            lm.generate(
                "a", **HOT | {"temperature": 1 + seed / 1000, "stop_strings": ["a", f"no {seed:04}"]}, seed=seed
            )
        gc.collect()
        return len(jax.live_arrays()), sys.getallocatedblocks()

    arrays, blocks = kept_after(range(5))
    arrays_later, blocks_later = kept_after(range(5, 1005))
    assert arrays_later <= arrays
    assert blocks_later < blocks + 1000  # not even one object a call
