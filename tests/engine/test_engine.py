"""The engine on a tiny model: requests side by side, shared pages, cancelling and failures."""

import asyncio
import copy
import gc
import itertools
import json
import signal
import subprocess
import sys
import threading
import time
import weakref
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gpt2_jax
from gpt2_jax import LanguageModel, Request, devices
from gpt2_jax.engine import batch, programs, sizes
from gpt2_jax.engine.executor import Executor, Source
from tests.conftest import GOLDEN
from tests.engine.test_language_model import HOT
from tests.generation import oracle


def unused(lm):
    return list(range(lm.tokenizer.vocab_size, lm.config.vocab_size))


def settled(lm):
    """The engine's counts once it is idle."""
    while (stats := lm.engine.stats).running or stats.waiting:
        time.sleep(0.01)
    return stats


@pytest.fixture
def cpu_sized(lm, monkeypatch):
    """The model with a new engine that has a CPU's small pages and short launches, on any device."""
    monkeypatch.setattr(devices, "platform", lambda: "cpu")
    return copy.copy(lm)


def random_options(rng):
    options = {
        "repetition_penalty": rng.uniform(0.8, 2),
        "presence_penalty": rng.uniform(-1, 1),
        "frequency_penalty": rng.uniform(0, 1),
        "penalty_window": int(rng.integers(1, 12)),
        "penalize_prompt": False,
        "no_repeat_ngram_size": int(rng.integers(1, 4)),
        "min_new_tokens": int(rng.integers(8)),
        "logit_bias": {int(id): rng.uniform(-3, 3) for id in rng.integers(47, size=9)},
        "bad_words_ids": [rng.integers(47, size=size).tolist() for size in (1, 2, 2, 3)],
        "stop_ids": rng.integers(47, size=(2, 1)).tolist(),
        "eos_token_id": rng.integers(47, size=2).tolist(),
    }
    return {name: value for name, value in options.items() if rng.random() < 0.4}


@pytest.mark.parametrize("cache_tokens", [None, pytest.param(80, marks=pytest.mark.slow)])
def test_requests_with_options_of_their_own_each_follow_the_oracle(lm, cache_tokens):
    """With 80 tokens of cache, they also wait for pages and are preempted."""
    lm, rng = (
        LanguageModel(lm.model, lm.tokenizer, max_batch_size=4, cache_tokens=cache_tokens),
        np.random.default_rng(0),
    )
    stem = rng.integers(47, size=36).tolist()
    cases = [(stem[: rng.integers(1, 37)], int(rng.integers(8, 28)), random_options(rng)) for _ in range(24)]
    completions = lm.generate([Request(ids, max_new_tokens=limit, **options) for ids, limit, options in cases])
    for (ids, limit, options), completion in zip(cases, completions, strict=True):
        tokens, logprobs, reason = oracle.greedy(lm.model, ids, limit, **options, suppress_tokens=unused(lm))
        assert (completion.tokens, completion.finish_reason) == (tokens, reason)
        np.testing.assert_allclose(completion.logprobs, logprobs, atol=1e-4)
    assert lm.engine.stats.pages_in_use == 0


def test_no_option_compiles_anything(lm, compilations):
    lm.generate("not a stop")
    rng = np.random.default_rng(1)
    with compilations() as compiled:
        for seed in range(20):
            drawing = dict(temperature=seed / 10, top_k=seed, top_p=0.9, min_p=0.01, top_logprobs=seed, seed=seed)
            options = random_options(rng) | {name: value for name, value in drawing.items() if rng.random() < 0.4}
            "".join(lm.stream("no" * seed, **options, max_new_tokens=8 + seed, stop_strings=["x" * seed + "y"]))
    assert not compiled


@pytest.mark.slow
def test_after_warm_up_nothing_compiles(lm, compilations):
    lm = LanguageModel(lm.model, lm.tokenizer, max_batch_size=3, cache_tokens=160)
    lm.warm_up()
    with compilations() as compiled:
        for count, length in itertools.product((1, 2, 9), (1, 40)):
            lm.generate(["x" * length] * count, max_new_tokens=20)
    assert not compiled


def test_samples_and_later_prompts_share_a_prefix(cpu_sized):
    lm, prompt = cpu_sized, [1 + at % 7 for at in range(33)]
    lm.generate(prompt, **HOT | {"max_new_tokens": 2}, num_return_sequences=4)
    assert lm.engine.stats.prefilled_tokens == 32
    completion = lm.generate([*prompt, 9, 9], max_new_tokens=4)
    assert lm.engine.stats.prefilled_tokens == 32 + 2
    assert completion.tokens == oracle.greedy(lm.model, [*prompt, 9, 9], 4, suppress_tokens=unused(lm))[0]


def test_short_last_pages_are_read_together_after_the_prefix_that_they_share(cpu_sized, monkeypatch):
    """Only an accelerator's sizes have such a chunk. One of the six is left over for an ordinary one."""
    monkeypatch.setitem(sizes._TUNING, "cpu", sizes._TUNING["cpu"]._replace(tails=sizes.Chunk(5, 4)))
    lm, stem = cpu_sized, [1 + at % 7 for at in range(32)]
    prompts = [stem + [9 + count] * count for count in (2, 5, 6, 3, 4, 5, 2)]
    with mock.patch.object(batch, "pack_prefill", wraps=batch.pack_prefill) as packing:
        completions = lm.generate(prompts, max_new_tokens=3)
    assert [(len(pages), width) for (pages, _, width, *_), _ in packing.call_args_list] == [(2, 16), (2, 16), (5, 4)]
    for prompt, completion in zip(prompts, completions, strict=True):
        _, logprobs, _ = oracle.greedy(lm.model, prompt, 3, suppress_tokens=unused(lm))
        np.testing.assert_allclose(completion.logprobs, logprobs, atol=1e-4)


def test_prefill_chooses_a_lone_greedy_first_token(lm, monkeypatch):
    """As on an accelerator. The prompts end on each side of a page's edge, and the later ones find pages cached."""
    monkeypatch.setitem(sizes._TUNING, "cpu", sizes._TUNING["cpu"]._replace(choosing_rows=2))
    lm, stem = copy.copy(lm), [1 + at % 7 for at in range(50)]
    for length in (33, 1, 16, 17, 50):
        tokens, logprobs, _ = oracle.greedy(lm.model, stem[:length], 6, suppress_tokens=unused(lm), eos_token_id=[])
        completion = lm.generate(stem[:length], max_new_tokens=6, eos_token_id=())
        assert completion.tokens == tokens
        np.testing.assert_allclose(completion.logprobs, logprobs, atol=1e-4)
    ended = lm.generate(stem, max_new_tokens=6, eos_token_id=tokens[0])
    assert (ended.tokens, ended.finish_reason) == (tokens[:1], "eos")
    monkeypatch.setitem(programs.DECODE, False, None)
    assert lm.generate(stem, max_new_tokens=1).tokens == tokens[:1]


@pytest.mark.parametrize("has_unused_ids", [True, False])
def test_a_first_token_drawn_from_prefills_logits_is_the_one_that_a_step_draws(lm, monkeypatch, has_unused_ids):
    def draws(lm):
        options = dict(max_new_tokens=3, temperature=3.0, top_p=0.9, eos_token_id=())
        return [lm.generate([1 + at % 7 for at in range(length)], seed=length, **options) for length in (1, 16, 17, 33)]

    if not has_unused_ids:
        monkeypatch.setattr(Source, "unused_ids", None)
    expected = draws(lm)
    monkeypatch.setitem(sizes._TUNING, "cpu", sizes._TUNING["cpu"]._replace(choosing_rows=2))
    with mock.patch.object(Executor, "_draw", autospec=True, side_effect=Executor._draw) as draw:
        for got, one in zip(draws(copy.copy(lm)), expected, strict=True):
            assert got.tokens == one.tokens
            np.testing.assert_allclose(got.logprobs, one.logprobs, atol=1e-4)
    assert draw.call_count == 4


def test_other_weights_see_no_cached_prefix(lm):
    own, prompt = copy.copy(lm), list(range(1, 35))
    own.generate(prompt, max_new_tokens=4)
    own.model = jax.tree.map(lambda array: np.asarray(array)[::-1].copy(), lm.model)
    own.model = jax.device_put(own.model)
    _, logprobs, _ = oracle.greedy(own.model, prompt, 4, suppress_tokens=unused(lm))
    np.testing.assert_allclose(own.generate(prompt, max_new_tokens=4).logprobs, logprobs, atol=1e-4)


def test_a_logits_processor_sees_the_tokens_so_far(lm):
    def next_id(tokens, lengths, logits):
        return logits + 100 * jax.nn.one_hot(
            tokens[jnp.arange(len(tokens)), lengths - 1] + tokens[:, 0], logits.shape[1]
        )

    assert lm.generate([2, 5], logits_processor=next_id, max_new_tokens=6).tokens == [7, 9, 11, 13, 15, 17]
    with pytest.raises(ValueError, match="logits_processor must return logits of shape"):
        lm.generate("a", logits_processor=lambda tokens, lengths, logits: logits[:, :2])


def test_lengths_and_truncation(lm):
    options = HOT | {"max_new_tokens": None, "seed": 0}
    assert [len(one.tokens) for one in lm.generate(["a", "xyz"], **options | {"max_new_tokens": [2, 5]})] == [2, 5]
    assert [len(one.tokens) for one in lm.generate(["a", "xyz"], **options, max_length=6)] == [5, 3]
    long = [1 + at % 40 for at in range(100)]
    assert lm.generate(long, **options, truncate="left").tokens == lm.generate(long[-32:], **options).tokens


@pytest.mark.slow
def test_habits_from_transformers():
    folder = GOLDEN / "reports" / "api-habits"
    lm, expected = gpt2_jax.load(folder, dtype="float32"), json.loads((folder / "expected.json").read_bytes())
    options = {"max_new_tokens": expected["max_new_tokens"], "pad_token_id": 0}
    assert lm.generate(expected["ids"], **options).tokens == expected["greedy_ids"]
    assert lm.generate(expected["text"], max_length=expected["max_length"]).tokens == expected["max_length_ids"]
    assert (
        lm.generate(expected["text"], **options, suppress_tokens=expected["suppress_tokens"]).tokens
        == expected["suppressed_ids"]
    )


def test_results_come_as_they_finish_and_a_bad_request_fails_alone(lm):
    requests = [Request("a", **HOT), "x" * 100, Request("a", max_new_tokens=1), Request("a", top_p=2)]
    results = list(lm.generate_as_completed(iter(requests)))
    assert [index for index, _ in results] == [1, 3, 2, 0]
    assert ["past the context" in str(results[0][1]), "top_p" in str(results[1][1])] == [True, True]


def test_an_endless_input_is_read_lazily_and_dropping_the_results_frees_the_pages(lm):
    lm, read = LanguageModel(lm.model, lm.tokenizer, max_batch_size=4), itertools.count()
    results = lm.generate_as_completed(("a" for _ in read), **HOT)
    next(results)
    del results
    assert (next(read), settled(lm).pages_in_use) == (8, 0)


@pytest.fixture
def held(monkeypatch):
    """An event that each decode launch after the first waits for."""
    event, launches, decode = threading.Event(), itertools.count(), programs.DECODE[False]

    def waiting(*arguments):
        if next(launches):
            event.wait(60)
        return decode(*arguments)

    waiting.lower = decode.lower
    monkeypatch.setitem(programs.DECODE, False, waiting)
    yield event
    event.set()


@pytest.mark.parametrize("how", ["cancel", "drop"])
def test_a_stream_that_is_given_up_frees_its_pages(cpu_sized, held, how):
    lm = cpu_sized
    before, stream = settled(lm), lm.stream("a", **HOT, seed=0, suppress_tokens=range(31, 47))
    piece = next(stream)
    assert lm.engine.stats.pages_in_use
    if how == "cancel":
        threading.Thread(target=stream.cancel).start()
        assert (stream.result().text[0], stream.result().finish_reason) == (piece[0], "cancelled")
    del stream
    held.set()
    after = settled(lm)
    assert after.pages_in_use == 0 and after.generated_tokens - before.generated_tokens < HOT["max_new_tokens"]


def test_ctrl_c_returns_at_once_and_frees_the_pages(cpu_sized, held):
    lm, main = cpu_sized, threading.main_thread().ident
    if threading.get_ident() != main:
        pytest.skip("only the main thread gets signals")
    threading.Timer(0.2, signal.pthread_kill, (main, signal.SIGINT)).start()
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        lm.generate("a", **HOT)
    signal.signal(signal.SIGINT, previous)
    held.set()
    assert settled(lm).pages_in_use == 0


def test_async_streams_run_side_by_side(lm):
    async def text(seed):
        return "".join([piece async for piece in lm.stream("a", **HOT, seed=seed)])

    async def both():
        return await asyncio.gather(text(0), text(1))

    assert asyncio.run(both()) == [one.text for one in lm.generate(["a", "a"], **HOT, seed=[0, 1])]


def test_a_device_error_fails_what_is_in_flight_and_the_next_call_works(lm, monkeypatch):
    def fail(runner, pool, *arguments):
        jax.tree.map(lambda array: array.delete(), pool)
        raise RuntimeError("the device fell over")

    expected = lm.generate("not a stop" * 3, max_new_tokens=4)
    with monkeypatch.context() as patch, pytest.raises(RuntimeError, match="fell over"):
        patch.setitem(programs.DECODE, False, fail)
        lm.generate("a")
    assert lm.generate("not a stop" * 3, max_new_tokens=4) == expected


def test_a_request_that_can_never_fit_is_refused(lm):
    with pytest.raises(ValueError, match="can never fit a cache of 20 tokens"):
        LanguageModel(lm.model, lm.tokenizer, cache_tokens=20).generate("a")


def test_the_engine_goes_with_its_model(lm):
    own, before = copy.copy(lm), set(threading.enumerate())
    own.generate("a")
    engine, threads = weakref.ref(own.engine), set(threading.enumerate()) - before
    del own
    gc.collect()
    for thread in threads:
        thread.join(10)
    assert threads and not any(thread.is_alive() for thread in threads) and engine() is None


@pytest.mark.slow
def test_a_running_stream_does_not_keep_the_process_alive():
    program = f"""
import gpt2_jax
lm = gpt2_jax.load({str(GOLDEN / "checkpoints" / "layer-scaled")!r}, max_batch_size=1)
streams = [lm.stream("a", max_new_tokens=40, eos_token_id=()) for _ in range(2000)]
next(streams[0])
import atexit; atexit.register(lambda: print(lm.engine.stats.waiting > 0))
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stdout) == (0, "True\n"), done.stderr
