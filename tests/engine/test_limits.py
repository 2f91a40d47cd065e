"""What a checkpoint's tokens ask of generation, and input and use at their extremes."""

import copy
import gc
import sys

import jax
import numpy as np
import pytest
from flax import nnx

import gpt2_jax
from gpt2_jax import GPT2Config, LanguageModel, devices
from gpt2_jax.cache import bytes_per_token
from gpt2_jax.chat import Chat
from gpt2_jax.engine.scheduler import Scheduler
from gpt2_jax.engine.sequence import Sequence
from gpt2_jax.engine.sizes import Sizes
from gpt2_jax.generation import loop
from gpt2_jax.generation.sampling import Sampling
from gpt2_jax.models import SIZES, abstract_model
from tests.engine.test_chat import OPTIONS, assert_as_uncached, turn
from tests.engine.test_language_model import HOT
from tests.models import shapes_only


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


@pytest.mark.slow
def test_a_thousand_calls_keep_nothing(lm):
    def kept_after(calls):
        for seed in calls:
            lm.generate(
                "a", **HOT | {"temperature": 1 + seed / 1000, "stop_strings": ["a", f"no {seed:04}"]}, seed=seed
            )
        lm.engine._planner.submit(int).result()  # A launch may still have been queued.
        gc.collect()
        return len(jax.live_arrays()), sys.getallocatedblocks()

    arrays, blocks = kept_after(range(5))
    arrays_later, blocks_later = kept_after(range(5, 1005))
    assert arrays_later <= arrays
    assert blocks_later < blocks + 1000  # not even one object a call


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_weight_that_is_not_finite_is_named(lm, value):
    broken = LanguageModel(nnx.clone(lm.model), lm.tokenizer)
    broken.model.lm_head[7:9, 3] = np.array([value, -value])
    for call in (
        lambda: broken.generate("a", **HOT),
        lambda: broken.generate("a", max_new_tokens=39),
        lambda: list(broken.stream("a", **HOT)),
        lambda: broken.generate("not a stop", max_new_tokens=6, num_beams=3),
        lambda: gpt2_jax.generate(broken.model, [[1]], max_new_tokens=1),
        lambda: broken.quantize("int8"),
    ):
        with pytest.raises(FloatingPointError, match="because lm_head holds NaN or infinity"):
            call()


def test_an_overflow_names_the_dtype_to_use(lm):
    half = lm.astype("float16")
    half.model.h[0].ln_2.weight[...] *= 1e4
    with pytest.raises(FloatingPointError, match=r"overflowed float16\. Use dtype='bfloat16'"):
        half.generate("a")


def test_a_cache_is_sized_by_the_request_and_not_by_a_long_context():
    model = shapes_only(SIZES["Llama-1B"])
    assert jax.eval_shape(lambda: gpt2_jax.KVCache.create(model, 1)).max_length == 4096
    sizes = Sizes.choose(model, None, None)
    assert sizes.tables[0] * sizes.page_size == 1024
    assert sizes.pools[0] * sizes.page_size * bytes_per_token(model) < 1.5e9


def test_on_a_gpu_only_a_small_models_lone_unwatched_request_gets_a_long_launch(lm, monkeypatch):
    def steps(size="124M", streams=False, generated=0, **options):
        scheduler, settings = Scheduler(64, 8), lm.call(options, 1).settings
        scheduler.add(Sequence([1], 500, settings, streams=streams, logprobs=[0.0] * generated))
        with monkeypatch.context() as patch:
            patch.setattr(devices, "platform", lambda: "accelerator")
            return Sizes.choose(abstract_model(SIZES[size], dtype="float16"), None, 1024).launch(scheduler)[0]

    assert steps(streams=True, repetition_penalty=2.0) == steps(top_p=0.9) == steps() == 1  # from prefill's logits
    assert steps(streams=True, generated=1) == steps(stop_strings=".", generated=1) == steps("1558M", generated=1) == 64
    assert steps(generated=1) == steps(repetition_penalty=2.0) == 256
