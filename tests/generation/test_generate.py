"""The array-level `generate`: rules, stops, seeds and the cache."""

import dataclasses
import functools

import jax
import numpy as np
import pytest

from gpt2_jax import FinishReason, KVCache, Sampling, beam_search, decode_step, generate, prefill
from gpt2_jax.generation import loop
from tests.generation import oracle

PROMPTS = [[3, 5, 3, 5, 7, 3], [9], [1, 2, 1, 4], [6, 6, 6]]
LENGTHS = np.array([len(prompt) for prompt in PROMPTS])
TOKENS = np.array([prompt + [8] * (6 - len(prompt)) for prompt in PROMPTS])  # no rule may count the padding
NEW = 20
NO_EOS = Sampling(eos_token_id=())
PER_ROW = {
    "repetition_penalty": [1.5, 3.0, 0.7, 1.0],
    "presence_penalty": [0.5, 2.0, -0.5, 0.0],
    "frequency_penalty": [0.3, 1.0, -0.1, 0.0],
    "penalty_window": [1, 3, 5, 1000],
    "no_repeat_ngram_size": [2, 3, 0, 1],
    "penalize_prompt": [True, False, False, True],
    "min_new_tokens": [0, 4, 9, NEW],
}


def run(model, sampling=NO_EOS, **options):
    return generate(model, TOKENS, LENGTHS, max_new_tokens=NEW, sampling=sampling, **options)


def rows(out):
    return [row[:length].tolist() for row, length in zip(np.asarray(out.tokens), np.asarray(out.lengths), strict=True)]


def assert_as_oracle(model, out, options):
    for row, prompt in enumerate(PROMPTS):
        own = {name: value[row] if name in PER_ROW else value for name, value in options.items()}
        tokens, logprobs, reason = oracle.greedy(model, prompt, NEW, **own)
        assert rows(out)[row] == tokens
        assert FinishReason(int(np.asarray(out.finish_reason)[row])).name.lower() == reason
        np.testing.assert_allclose(np.asarray(out.logprobs)[row], logprobs + [0] * (NEW - len(tokens)), atol=1e-4)
    np.testing.assert_array_equal(out.cache.lengths, LENGTHS + np.asarray(out.lengths) - 1)


@pytest.fixture(scope="module")
def plain(model):
    return rows(run(model))


def test_greedy_follows_the_uncached_model(model):
    assert_as_oracle(model, run(model), {"eos_token_id": ()})


@pytest.mark.parametrize(
    "rule", ["repetition_penalty", "presence_penalty", "frequency_penalty", "no_repeat_ngram_size"]
)
def test_a_rule_alone(model, plain, rule):
    options = {rule: PER_ROW[rule], "eos_token_id": ()}
    out = run(model, Sampling(**options))
    assert rows(out) != plain
    assert_as_oracle(model, out, options)


@pytest.mark.parametrize("seed", range(8))
def test_all_rules_together(model, seed):
    rng = np.random.default_rng(seed)
    options = {name: rng.permutation(values).tolist() for name, values in PER_ROW.items()}
    options["bad_words_ids"] = [rng.integers(16, size=size).tolist() for size in (1, 2, 2, 3)]
    options["suppress_tokens"] = rng.integers(16, size=2).tolist()
    options["logit_bias"] = dict(zip(rng.permutation(16)[:3].tolist(), rng.normal(size=3), strict=True))
    options["stop_ids"] = rng.integers(16, size=(4, 2)).tolist()
    options["eos_token_id"] = rng.integers(16, size=2).tolist()
    assert_as_oracle(model, run(model, Sampling(**options)), options)


def test_bad_words_may_begin_in_the_prompt(model, plain):
    words = [[7, 3, plain[0][0]], [8, 9, plain[1][0]], plain[2][1:3], [0]]
    options = {"bad_words_ids": words, "eos_token_id": ()}
    out = run(model, Sampling(**options))
    assert rows(out)[0][0] != plain[0][0]
    assert_as_oracle(model, out, options)


def test_stop_ids_match_new_tokens_only(model, plain):
    options = {"stop_ids": [[3, plain[0][0]], plain[2][2:5]], "eos_token_id": ()}
    out = run(model, Sampling(**options))
    assert len(rows(out)[0]) > 1
    assert np.asarray(out.finish_reason)[2] == FinishReason.STOP
    assert_as_oracle(model, out, options)


def test_a_row_stops_when_every_token_is_banned(model):
    out = run(model, Sampling(no_repeat_ngram_size=[1] * 4, eos_token_id=()))
    assert np.asarray(out.finish_reason).tolist() == [FinishReason.BANNED] * 4
    for prompt, new in zip(PROMPTS, rows(out), strict=True):
        assert sorted([*set(prompt), *new]) == list(range(16))


@pytest.mark.parametrize("steps", [1, 8])
def test_rows_that_end_early_are_padded_and_can_go_on(model, plain, steps, monkeypatch):
    monkeypatch.setitem(loop.STEPS_PER_CHECK, loop.platform(), steps)
    # A static option that changes nothing else keeps the two programs apart.
    options = {"eos_token_id": [plain[0][3], plain[1][1]]}
    out = run(model, Sampling(**options, top_logprobs=steps))
    assert_as_oracle(model, out, options)
    assert len({len(row) for row in rows(out)}) > 1
    logits, _ = decode_step(model, [row[-1] for row in rows(out)], out.cache)
    for row, new in enumerate(rows(out)):
        assert set(np.asarray(out.tokens)[row, len(new) :]) <= {plain[0][3]}
        np.testing.assert_allclose(
            np.asarray(logits)[row], oracle.next_logprobs(model, PROMPTS[row] + new)[0], atol=1e-4
        )
        expected = oracle.next_logprobs(model, PROMPTS[row] + new[:-1])[1]
        best = np.argsort(-expected)[:steps]
        np.testing.assert_array_equal(np.asarray(out.top_tokens)[row, len(new) - 1], best)
        np.testing.assert_allclose(np.asarray(out.top_logprobs)[row, len(new) - 1], expected[best], atol=1e-4)


def test_prompts_are_joined_to_their_completions(model, plain):
    out = run(model, Sampling(eos_token_id=[plain[0][3], plain[1][1]], top_logprobs=1))
    ids, lengths, mask = jax.device_get(jax.jit(type(out).joined)(out, TOKENS, LENGTHS))
    for row, (prompt, new) in enumerate(zip(PROMPTS, rows(out), strict=True)):
        assert (ids[row, : lengths[row]].tolist(), ids[row, mask[row]].tolist()) == (prompt + new, new)


def test_a_cache_can_be_forked_continued_and_donated(model):
    prefix = [2, 11, 4]
    _, cache = prefill(model, [prefix], KVCache.create(model, 1))
    options = dict(max_new_tokens=5, sampling=NO_EOS)
    for token in (1, 13):
        out = generate(model, [[token]], cache=cache, **options)
        more = generate(model, np.asarray(out.tokens)[:, -1:], cache=out.cache, donate=True, **options)
        assert rows(out)[0] + rows(more)[0] == oracle.greedy(model, [*prefix, token], 10, eos_token_id=())[0]
        assert out.cache.keys.is_deleted()


def test_inside_a_callers_jit(model):
    @jax.jit
    def caller(model, tokens, lengths, penalty):
        sampling = Sampling(repetition_penalty=penalty, eos_token_id=())
        return generate(model, tokens, lengths, max_new_tokens=NEW, sampling=sampling)

    options = {"repetition_penalty": [1.5] * 4, "eos_token_id": ()}
    assert_as_oracle(model, caller(model, TOKENS, LENGTHS, 1.5), options)
    out = jax.device_get(caller(model, np.where(TOKENS == 9, 16, TOKENS), LENGTHS, 1.5))
    assert (out.finish_reason[1], out.lengths[1], (logprobs := out.logprobs).shape) == (
        FinishReason.NOT_FINITE,
        0,
        (4, NEW),
    )
    assert np.isnan(logprobs).all(1).tolist() == np.isnan(logprobs).any(1).tolist() == [False, True, False, False]


@pytest.mark.parametrize(("slots", "beams"), [(32, None), (24, None), (24, 2)], ids=["context", "cache", "beams"])
def test_inside_jit_a_row_ends_where_its_room_does(model, slots, beams):
    tokens, lengths = np.resize(TOKENS, (3, 32)), np.array([20, 24, 32])
    call = functools.partial(beam_search if beams else generate, sampling=dataclasses.replace(NO_EOS, num_beams=beams))
    out = jax.jit(lambda *given: call(model, *given[:2], max_new_tokens=9, cache=given[2]))(
        tokens, lengths, KVCache.create(model, 3, slots)
    )
    assert out.finish_reason.tolist() == [FinishReason.LENGTH] * 3
    assert out.lengths.tolist() == ([9, 8, 0] if slots == 32 else [5, 1, 0])
    if not beams:
        assert rows(out)[0] == oracle.greedy(model, tokens[0, :20].tolist(), int(out.lengths[0]), eos_token_id=())[0]


WARM = Sampling(temperature=1.5, top_k=0, top_p=0.95, min_p=0.0, repetition_penalty=1.0, eos_token_id=())


def test_a_row_draws_alone_what_it_draws_in_a_batch(model):
    keys = jax.random.split(jax.random.key(1), 4)
    alone = generate(model, [PROMPTS[2]], max_new_tokens=NEW, sampling=WARM, key=keys[2])
    assert rows(alone)[0] == rows(run(model, WARM, key=keys))[2]


def test_equal_rows_and_successive_steps_draw_differently(model):
    hot = dataclasses.replace(WARM, temperature=1000.0)
    out = generate(model, TOKENS[[0] * 4], LENGTHS[[0] * 4], max_new_tokens=NEW, sampling=hot, key=jax.random.key(0))
    assert len({tuple(row) for row in rows(out)}) == 4
    assert all(len(set(row)) > 6 for row in rows(out))


@pytest.mark.parametrize("narrow", [{"temperature": 0}, {"top_k": 1}, {"top_p": 0}, {"min_p": 1}])
def test_each_warper_at_its_limit_is_greedy(model, plain, narrow):
    assert rows(run(model, dataclasses.replace(WARM, **narrow), key=jax.random.key(0))) == plain


def test_other_values_compile_nothing(model, compilations):
    first, other_key = run(model, WARM, key=jax.random.key(0)), jax.random.key(1)
    other = dataclasses.replace(WARM, temperature=1, top_k=5, top_p=0.5, min_p=0.1, repetition_penalty=2)
    with compilations() as compiled:
        assert rows(run(model, other, key=other_key)) != rows(first)
        assert not compiled
        jax.jit(lambda x: x + 1)(1)
        assert len(compiled) == 1  # the counter counts


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_new_tokens": 27}, "6 tokens plus max_new_tokens=27 is past the context of 32.* to 26"),
        ({"max_new_tokens": 0}, "max_new_tokens must be"),
        ({"tokens": TOKENS + 8}, "token id 17 is outside"),
        ({"lengths": [6, 0, 1, 1]}, "row 1 has no tokens"),
        ({"sampling": Sampling(top_k=5)}, "needs a key"),
        ({"sampling": Sampling(top_k=5), "key": 7}, "key must be"),
        ({"sampling": Sampling(num_beams=2)}, "call beam_search"),
        ({"sampling": Sampling(min_new_tokens=9)}, "min_new_tokens=9 is above max_new_tokens=8"),
        ({"sampling": Sampling(presence_penalty=[1, 2])}, "presence_penalty.* 4 prompts, got 2"),
        ({"sampling": Sampling(stop_ids=[[16]])}, "stop_ids holds the id 16"),
        ({"sampling": Sampling(top_logprobs=17)}, "top_logprobs must be at most"),
        ({"sampling": {"top_k": 5}}, "must be a gpt2_jax.Sampling"),
    ],
)
def test_bad_calls_are_refused(model, options, message):
    with pytest.raises(ValueError, match=message):
        generate(model, **{"tokens": TOKENS, "lengths": LENGTHS, "max_new_tokens": 8} | options)


def test_a_cache_without_room_is_refused(model):
    with pytest.raises(ValueError, match="would hold 25 tokens, but the cache has room for 24"):
        run(model, cache=KVCache.create(model, 4, 24))
