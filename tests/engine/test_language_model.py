"""The text-level API on a tiny model: text, stop strings, streams, seeds and batching."""

import concurrent.futures
import subprocess
import sys

import jax
import numpy as np
import pytest
from flax import nnx

import gpt2_jax
from gpt2_jax.engine import static
from gpt2_jax.engine.executor import Source
from gpt2_jax.engine.sequence import Sequence
from tests.generation import oracle
from tests.models import shapes_only

# Hot enough that every token turns up.
HOT = dict(max_new_tokens=40, temperature=3.0, eos_token_id=(), stop_strings="never seen")
PROMPTS = ["abc", "", "not a stop", "a", "the quick brown fox jumps", "abc", "no"]


def test_a_list_that_changes_between_calls_is_read_again(lm):
    banned, options = [], dict(max_new_tokens=1, eos_token_id=())
    for _ in range(3):
        banned += lm.generate("a", suppress_tokens=banned, **options).tokens
    assert len(set(banned)) == 3


def test_greedy_text_is_the_oracles(lm):
    padding = [[id] for id in range(lm.tokenizer.vocab_size, lm.config.vocab_size)]
    for prompt, completion in zip(PROMPTS, lm.generate(PROMPTS, max_new_tokens=39, top_logprobs=2), strict=True):
        ids = lm.tokenizer.encode(prompt) or [lm.config.bos_token_id]
        tokens, logprobs, reason = oracle.greedy(lm.model, ids, 39, bad_words_ids=padding)
        assert (completion.tokens, completion.finish_reason) == (tokens, reason)
        assert completion.text == lm.tokenizer.decode(tokens[:-1] if reason == "eos" else tokens)
        np.testing.assert_allclose(completion.logprobs, logprobs, atol=1e-4)
        first = oracle.next_logprobs(lm.model, ids)[1]
        assert completion.top_logprobs[0] == pytest.approx({id: first[id] for id in np.argsort(-first)[:2]}, abs=1e-4)
        assert len(completion.top_logprobs) == len(tokens)


@pytest.mark.parametrize("seed", range(12))
def test_a_stop_string_ends_the_row_in_the_token_that_completes_it(lm, seed):
    free = lm.generate("no", **HOT, seed=seed)
    rng = np.random.default_rng(seed)
    pieces = [free.text[at : at + size] for at in range(8, len(free.text)) for size in (1, 2, 3, 5)]
    stops = [*rng.choice([piece for piece in pieces if "\ufffd" not in piece], 2).tolist(), "never seen"]
    count = next(n for n in range(41) if any(stop in lm.tokenizer.decode(free.tokens[:n]) for stop in stops))
    uncut = lm.tokenizer.decode(free.tokens[:count])

    options = HOT | {"stop_strings": stops, "seed": seed}
    stopped = lm.generate("no", **options)
    assert (stopped.tokens, stopped.finish_reason) == (free.tokens[:count], "stop")
    assert stopped.text == uncut[: min(uncut.index(stop) for stop in stops if stop in uncut)]
    stream = lm.stream("no", **options)
    assert "".join(stream) == stream.completion.text == stopped.text
    assert (stream.completion.tokens, stream.completion.finish_reason) == (stopped.tokens, "stop")


def test_a_stop_string_cannot_begin_in_the_prompt(lm):
    free = lm.generate("quiz", **HOT, seed=1)
    stop = "quiz" + free.text[0]
    assert "\ufffd" not in stop
    assert lm.generate("quiz", **HOT | {"stop_strings": [stop, "never seen"]}, seed=1) == free


def test_a_stream_splits_no_character_and_releases_false_starts(lm):
    texts = []
    for seed in range(40):
        options = HOT | {"stop_strings": ["a never seen", "sto never"], "seed": seed, "max_new_tokens": seed + 1}
        whole = lm.generate("a", **options)
        assert "".join(lm.stream("a", **options)) == whole.text == lm.tokenizer.decode(whole.tokens)
        texts.append(whole.text)
    assert any("é" in text or "🙂" in text for text in texts)


def test_a_stream_can_be_abandoned(lm):
    whole, stream = lm.generate("a", **HOT, seed=3), lm.stream("a", **HOT, seed=3)
    shown = next(stream) + next(stream)
    stream.close()
    assert list(stream) == []
    assert (stream.completion.text, stream.completion.finish_reason) == (shown, None)
    assert whole.text.startswith(shown)
    assert lm.generate("a", **HOT, seed=3) == whole


def test_beams_give_a_list_for_each_prompt_and_stream_the_best(lm):
    padding = [[id] for id in range(lm.tokenizer.vocab_size, lm.config.vocab_size)]
    found = lm.generate(PROMPTS[2:5], max_new_tokens=6, num_beams=3, num_return_sequences=2)
    for prompt, completions in zip(PROMPTS[2:5], found, strict=True):
        expected = oracle.beams(lm.model, lm.tokenizer.encode(prompt), 6, num_beams=3, bad_words_ids=padding)
        assert [completion.tokens for completion in completions] == expected[:2]
    assert "".join(lm.stream(PROMPTS[2], max_new_tokens=6, num_beams=3)) == found[0][0].text


def test_bad_words_are_banned_with_and_without_a_space(lm):
    options = HOT | {"seed": 0, "num_return_sequences": 8}
    banned = {*lm.tokenizer.encode("ab"), *lm.tokenizer.encode(" ab")}
    assert len(banned) == 2
    assert banned <= {id for completion in lm.generate("a", **options) for id in completion.tokens}
    assert not banned & {id for one in lm.generate("a", **options, bad_words=["ab"]) for id in one.tokens}


def tokens_of(completions):
    return [completion.tokens for completion in completions]


def test_draws_do_not_depend_on_batching(lm):
    options = HOT | {"max_new_tokens": 30, "seed": 2**40 + 5}
    together = tokens_of(lm.generate(PROMPTS, **options))
    assert together[0] != together[5]  # equal prompts
    one_by_one = gpt2_jax.LanguageModel(
        lm.model, lm.tokenizer, max_batch_size=1, cache_tokens=lm.engine.stats.pages * 16
    )
    assert tokens_of(one_by_one.generate_iter(iter(PROMPTS), **options)) == together


def test_each_prompt_may_have_its_own_seed_and_numbers(lm):
    options, temperatures = HOT | {"max_new_tokens": 30}, [3.0, 0.0, 1.0, 0.5, 2.0, 3.0, 9.0]
    together = lm.generate(PROMPTS, **options | {"temperature": temperatures}, seed=list(range(7)))
    for seed, (prompt, temperature) in enumerate(zip(PROMPTS, temperatures, strict=True)):
        assert lm.generate(prompt, **options | {"temperature": temperature}, seed=seed).tokens == together[seed].tokens


def test_samples_and_unseeded_calls_differ(lm):
    samples = tokens_of(lm.generate("a", **HOT, seed=0, num_return_sequences=8))
    assert len(set(map(tuple, samples))) == 8
    assert samples[0] == lm.generate("a", **HOT, seed=0).tokens
    assert lm.generate("a", **HOT).tokens != lm.generate("a", **HOT).tokens


def test_threads_share_one_model(lm):
    def both(seed):
        return lm.generate("a", **HOT, seed=seed).text, "".join(lm.stream("no", **HOT, seed=seed))

    alone = [both(seed) for seed in range(16)]
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert list(pool.map(both, range(16))) == alone


def test_parameters_updated_in_place_take_effect(lm):
    own = gpt2_jax.LanguageModel(nnx.clone(lm.model), lm.tokenizer)
    assert own.generate("a", **HOT, seed=0) == lm.generate("a", **HOT, seed=0)
    own.model.lm_head[...] = jax.numpy.zeros_like(own.model.head)
    assert own.generate("a", **HOT, seed=0).logprobs == pytest.approx([-np.log(lm.config.vocab_size)] * 40, abs=1e-5)


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="the budget is a CPU's")
def test_beam_searches_are_sorted_and_within_the_memory_budget(lm):
    source, settings = (
        Source.of(shapes_only(gpt2_jax.GPT2Config()), lm.tokenizer),
        lm.call({"num_beams": 2}, 1).settings,
    )
    sequences = [Sequence([0] * length, 24, settings) for length in np.random.default_rng(0).integers(1, 1001, 500)]
    batches = static.batches(source, sequences, None)
    assert sorted(id(one) for batch in batches for one in batch) == sorted(map(id, sequences))
    for lengths in ([len(one.ids) for one in batch] for batch in batches):
        assert max(lengths) - min(lengths) < 100
        assert 2 * 2 * len(lengths) * (max(lengths) + 24) * 2 * 12 * 768 * 4 <= 320 * 2**20


@pytest.mark.parametrize("terminal", [False, True])
def test_progress_shows_on_a_terminal_only(lm, terminal, capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: terminal)
    monkeypatch.setenv("TERM", "xterm")
    lm.generate(PROMPTS, **HOT | {"max_new_tokens": 2})
    out, err = capsys.readouterr()
    assert not out
    assert "/7" in err if terminal else not err


def test_no_prompts_give_no_completions(lm):
    assert lm.generate([]) == []


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"temperature": -1}, "temperature must be .* got -1"),
        ({"temperature": float("nan")}, "temperature must be .* got nan"),
        ({"temperature": "hot"}, "temperature must be .* got 'hot'"),
        ({"top_p": 1.5}, "top_p must be a number from 0 to 1, got 1.5"),
        ({"top_k": 2.5}, "top_k must be an integer"),
        ({"top_k": 2**40}, "top_k must be an integer"),
        ({"min_p": [0.1]}, "min_p must be one number, or one for each of 2 prompts"),
        ({"repetition_penalty": 0}, "repetition_penalty must be .* above 0"),
        ({"frequency_penalty": float("inf")}, "frequency_penalty must be a finite"),
        ({"penalty_window": 0}, "penalty_window must be"),
        ({"num_beams": 2, "do_sample": True}, "num_beams=2 cannot be combined with sampling"),
        ({"num_beams": 0}, "num_beams must be"),
        ({"early_stopping": "soon"}, "early_stopping must be"),
        ({"num_return_sequences": 2}, "num_return_sequences=2 needs sampling"),
        ({"min_new_tokens": 9, "max_new_tokens": 8}, "min_new_tokens=9 is above max_new_tokens=8"),
        ({"max_new_tokens": 62}, "index 1 of 3 tokens plus max_new_tokens=62 is past the context of 64"),
        ({"bad_words_ids": [3, 4]}, "bad_words_ids must be a list of non-empty lists"),
        ({"bad_words_ids": [[-1]]}, "bad_words_ids must be"),
        ({"stop_ids": [[]]}, "stop_ids must be"),
        ({"eos_token_id": 99}, "eos_token_id holds the id 99"),
        ({"stop_strings": [""]}, "stop_strings must be a non-empty string"),
        ({"stop_strings": "\ud800"}, "stop_strings .* surrogate"),
        ({"bad_words": [3]}, "bad_words must be"),
        ({"seed": -1}, "seed must be"),
        ({"seed": [1, 2, 3]}, "seed must be one integer, or one for each of 2 prompts"),
        ({"max_tokens": 5}, "unknown option 'max_tokens': .*max_new_tokens"),
        ({"max_length": 3}, "index 1 of 3 tokens leaves no room under max_length=3"),
        ({"suppress_tokens": [99]}, "suppress_tokens holds the id 99"),
        ({"top_k": 5, "num_return_sequences": 10**9}, "num_return_sequences must be an integer from 1 to 65,536"),
        *(({"prompts": prompts}, "prompts must be a string or a list") for prompts in ({"a": 1}, {"a"}, b"a", 3)),
        *(({"prompts": ["a", [1, id]]}, "index 1 must be a str or a list of ids, got list") for id in (2.5, True)),
        ({"prompts": ["a", [1, -1]]}, "index 1 holds the token id -1"),
        ({"prompts": ["a", [1, 99]]}, "index 1 holds the token id 99"),
        ({"logit_bias": {99: 1}}, "logit_bias holds the id 99"),
        ({"logit_bias": {1: float("nan")}}, "logit_bias must be a dict"),
        ({"truncate": True}, "truncate must be 'left'"),
        ({"pad_token_id": 99}, "pad_token_id must be"),
    ],
)
def test_bad_input_is_named_before_anything_compiles(lm, options, message, compilations):
    with compilations() as compiled, pytest.raises(ValueError, match=message):
        lm.generate_iter(**{"prompts": ["a", "xyz"]} | options)
    assert not compiled


def test_a_stream_is_one_text(lm):
    with pytest.raises(ValueError, match="num_return_sequences=2"):
        lm.stream("a", top_k=5, num_return_sequences=2)


def test_the_package_imports_jax_only_on_demand():
    check = "import sys, gpt2_jax; sys.exit('jax' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", check]).returncode == 0
    assert all(getattr(gpt2_jax, name).__name__ == name for name in gpt2_jax.__all__)


@pytest.mark.parametrize(
    ("defaults", "given", "as_if"),
    [
        (HOT, {}, HOT),
        (HOT, {"temperature": 1.0, "top_k": None}, HOT | {"temperature": 1.0}),
        (HOT | {"do_sample": False}, {"temperature": 2.0}, HOT | {"temperature": 2.0}),
        (HOT | {"do_sample": False}, {"do_sample": True}, HOT),
        (HOT | {"do_sample": True}, {"do_sample": False}, HOT | {"temperature": 0}),
        (HOT | {"num_beams": 1, "max_new_tokens": 2048}, {}, HOT | {"max_new_tokens": 63}),
        (HOT, {"max_length": 41}, HOT),
        ({"num_beams": 2}, HOT, HOT),
    ],
)
def test_a_calls_options_win_over_the_defaults(lm, defaults, given, as_if):
    with_defaults = gpt2_jax.LanguageModel(lm.model, lm.tokenizer, generation_defaults=defaults)
    assert with_defaults.generate("a", **given, seed=0).tokens == lm.generate("a", **as_if, seed=0).tokens


def test_bad_defaults_are_refused_with_the_way_out(lm):
    with pytest.raises(ValueError, match=r"in the generation defaults, top_p must be .* generation_defaults=\{\}"):
        gpt2_jax.LanguageModel(lm.model, lm.tokenizer, generation_defaults={"top_p": 2})
