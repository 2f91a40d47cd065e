"""How the model feeds the persistent kernel. tests/parity holds the kernel itself to its reference."""

import gc
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gpt2_jax
from gpt2_jax import FinishReason, KVCache, LanguageModel, Request, description, runner
from gpt2_jax.engine import sizes
from gpt2_jax.models.rope import RopeConfig
from gpt2_jax.runner import Runner
from gpt2_jax.tokenization import byte_tokenizer
from pallas_kernels.common.backend import Choice, on_hopper
from tests.generation import oracle
from tests.models import tiny_model
from tests.parity.rule import KERNELS, needs_attention, needs_hopper, needs_pallas

pytestmark = needs_pallas

SMALL = dict(n_layer=1, n_head=1, n_embd=64, dtype="float16")
YARN = RopeConfig(rope_type="yarn", factor=4.0, original_max_position_embeddings=24)


def stack_for(model, rows, cache):
    return Runner.for_decoding(model, rows, cache).stack


def test_small_parameters_are_stacked_once_and_never_stale_and_no_matrix_is_copied():
    model = tiny_model(backend=KERNELS, **SMALL)
    first = stack_for(model, 1, None)
    assert stack_for(model, 8, None) is first
    assert sum(leaf.size for leaf in jax.tree.leaves(first)) < model.h[0].attn.c_proj.weight.size

    model.h[0].mlp.c_fc.bias[...] += 1
    assert (stack_for(model, 1, None).numbers - first.numbers).sum() == pytest.approx(256)


def test_the_stack_goes_with_its_model():
    model = tiny_model(backend=KERNELS, **SMALL)
    copy = weakref.ref(stack_for(model, 1, None).numbers)
    assert copy() is not None
    del model
    gc.collect()
    assert copy() is None


def test_a_callers_scan_stacks_once_before_its_first_step(monkeypatch):
    def loop(model):
        cache = KVCache.create(model, 1, 8)
        return jax.lax.scan(lambda cache, token: gpt2_jax.decode_step(model, token, cache)[::-1], cache, tokens)[1]

    model, tokens = tiny_model(n_layer=1), jnp.array([[3], [4]])
    expected = jax.jit(type(model).__call__)(model, tokens.T)[0]
    monkeypatch.setattr(runner, "choose", lambda op, *_, **__: Choice(op, "pallas", ""))
    traced = jax.jit(loop).trace(model)
    assert [equation.params.get("name") for equation in traced.jaxpr.eqns].count("_stacked") == 1
    np.testing.assert_allclose(traced.lower().compile()(model)[:, 0], expected, atol=1e-4)


def test_other_models_and_batches_go_op_by_op():
    model = tiny_model(backend=KERNELS, **SMALL)
    assert stack_for(model, 64, None) is not None and stack_for(model, 256, None) is None
    assert stack_for(model, 1, KVCache.create(model, 1, dtype="bfloat16")) is None
    assert Runner.for_decoding(model, 1, length=100_000).stack is None
    for config in (dict(model_type="glm"), dict(head_dim=32)):
        assert stack_for(tiny_model("llama", backend=KERNELS, **config, **SMALL), 1, None) is None


@pytest.mark.parametrize(
    "config",
    [
        dict(n_inner=80, activation_function="gelu"),
        dict(family="llama", intermediate_size=200, attention_bias=True, mlp_bias=True, tie_word_embeddings=False),
        dict(family="llama", model_type="mistral", sliding_window=3, rope_parameters=YARN),
        dict(family="llama", model_type="qwen3", head_dim=128),
    ],
    ids=["gpt2", "llama", "mistral", "qwen3"],
)
def test_the_kernels_description_of_a_model_is_that_model(monkeypatch, config):
    """By the kernel's reference, and in float32, where the least difference shows."""
    monkeypatch.setattr(runner, "choose", lambda op, *_, **__: Choice(op, "pallas", ""))
    model, tokens = tiny_model(**config), np.arange(5, 17).reshape(2, 6)
    _, cache = gpt2_jax.prefill(model, tokens[:, :-1], KVCache.create(model, 2, 8))
    assert stack_for(model, 2, cache) is not None
    logits, _ = jax.jit(gpt2_jax.decode_step)(model, tokens[:, -1], cache)
    np.testing.assert_allclose(logits, jax.jit(type(model).__call__)(model, tokens)[:, -1], atol=1e-4)


def test_the_kernels_own_loop_ends_rows_as_single_steps_do(monkeypatch):
    """By the kernel's reference: at EOS, at the limit, and at a NaN."""
    model, prompts = tiny_model(vocab_size=256, n_layer=1, n_positions=16), np.arange(48).reshape(4, 12)
    model.wte[...] = model.wte[...].at[:].multiply(0.1)  # or it would only repeat its last token

    def run(model, eos):
        sampling = gpt2_jax.Sampling(eos_token_id=eos)
        call = jax.jit(lambda n: gpt2_jax.generate(model, prompts, n, max_new_tokens=8, sampling=sampling))
        return call(np.array([2, 12, 5, 1]))

    eos = int(run(model, 255).tokens[0, 2])
    model.wpe[...] = model.wpe[...].at[13].set(jnp.nan)
    expected = run(model, eos)
    monkeypatch.setattr(runner, "choose", lambda op, *_, **__: Choice(op, "pallas", ""))
    monkeypatch.setattr(description, "obstacle", lambda *_: None)
    got = run(model, eos)
    assert len(set(np.asarray(expected.finish_reason))) == 3
    for field in ("tokens", "lengths", "finish_reason", "logprobs"):
        np.testing.assert_allclose(getattr(got, field), getattr(expected, field), atol=1e-4)
    np.testing.assert_array_equal(got.cache.lengths, expected.cache.lengths)


@pytest.mark.parametrize("skipped", [[], pytest.param([5, 7, 29], marks=pytest.mark.slow)])
def test_the_engine_gives_the_same_tokens_in_the_kernels_loop_as_in_its_single_steps(monkeypatch, skipped):
    """By the kernel's reference. A launch takes that loop unless some row needs more than a temperature.

    The model's favourite ids are ones that the tokenizer lacks.
    """
    monkeypatch.setattr(runner, "choose", lambda op, *_, **__: Choice(op, "pallas", ""))
    monkeypatch.setitem(sizes._TUNING, "cpu", sizes._TUNING["cpu"]._replace(rows=(4,), steps=(8, 8, 8)))
    model, unused = tiny_model(vocab_size=300, n_layer=1), [*skipped, *range(256, 300)]
    model.wte[...] = (model.wte[...] * 0.1).at[np.array(unused)].multiply(3)  # At 1, it only repeats its last token.
    lm, prompts = LanguageModel(model, byte_tokenizer(), max_batch_size=4), [[5], [*range(30)], [7] * 16]
    monkeypatch.setattr(type(lm.tokenizer), "unused_ids", lambda *_: unused)
    eos = oracle.greedy(model, prompts[1], 11, eos_token_id=[], suppress_tokens=unused)[0][-1:]
    for neighbour in ({"temperature": 0.7}, {"repetition_penalty": 2.0}, {"top_logprobs": 1}):
        *completions, _ = lm.generate([*prompts, Request("a", **neighbour)], max_new_tokens=20, eos_token_id=eos)
        assert {one.finish_reason for one in completions} == {"eos", "length"}
        for prompt, completion in zip(prompts, completions, strict=True):
            tokens, logprobs, reason = oracle.greedy(model, prompt, 20, eos_token_id=eos, suppress_tokens=unused)
            assert (completion.tokens, completion.finish_reason) == (tokens, reason)
            np.testing.assert_allclose(completion.logprobs, logprobs, atol=1e-4)


def test_an_odd_batch_is_padded_for_the_matmuls_unless_a_hook_would_see_that(monkeypatch):
    monkeypatch.setattr(runner, "on_hopper", lambda: True)
    model, tokens, seen = tiny_model(**SMALL), np.arange(2 * 131).reshape(2, 131) % 50, set()
    hooked = gpt2_jax.with_hooks(model, {"embed": lambda x, _: seen.add(len(x)) or x})

    def steps(model):
        step = jax.jit(lambda cache, token: gpt2_jax.decode_step(model, token, cache)[::-1])
        start = KVCache.create(model, 131, 8)
        return "[136,1," in str(jax.make_jaxpr(step)(start, tokens[0])), jax.lax.scan(step, start, tokens)

    (is_padded, got), (_, expected) = steps(model), steps(hooked)
    assert is_padded and seen == {131}
    jax.tree.map(lambda *pair: np.testing.assert_allclose(*pair, atol=1e-2 if on_hopper() else 1e-5), got, expected)


@needs_hopper
@pytest.mark.parametrize("temperature", [0.0, 0.8])
def test_a_request_draws_the_same_in_the_kernels_loop_as_beside_one_with_a_filter(temperature):
    lm = LanguageModel(tiny_model(vocab_size=300, **SMALL), byte_tokenizer())
    options = dict(max_new_tokens=40, temperature=temperature, seed=[3, 4], eos_token_id=())
    plain, beside = (lm.generate(["ab", Request("c", top_p=p)], **options)[0] for p in (1.0, 0.5))
    ranked = lm.generate(["ab", "c"], top_logprobs=1, **options)[0]
    alone = lm.generate("ab", **options | {"seed": 3})
    assert plain.tokens == beside.tokens == ranked.tokens == alone.tokens
    np.testing.assert_allclose(plain.logprobs, beside.logprobs, atol=1e-4)


@needs_attention
@pytest.mark.parametrize("options", [{}, {"repetition_penalty": 5.0, "top_k": 1}], ids=["greedy", "rules"])
@pytest.mark.slow
def test_generate_gives_the_references_tokens(options):
    got, expected = (
        gpt2_jax.generate(
            tiny_model(backend=backend, **SMALL),
            np.array([[5, 6, 7]]),
            max_new_tokens=4,
            sampling=gpt2_jax.Sampling(eos_token_id=(), **options),
            key=jax.random.key(0),
        )
        for backend in (KERNELS, "reference")
    )
    np.testing.assert_array_equal(got.tokens, expected.tokens)
    np.testing.assert_allclose(got.logprobs, expected.logprobs, atol=0.02)


@pytest.fixture
def times_out(monkeypatch):
    """Makes models whose persistent kernel, which its reference stands in for, gives up from the fifth position on."""

    def choose(op, backend, unsupported):
        return Choice(op, "reference" if unsupported else "pallas", "")

    def give_up(*arguments, **options):
        step, late = decode_step(*arguments, **options), arguments[-1][0] >= 4
        return step._replace(timed_out=late, token=jax.tree.map(lambda token: jnp.where(late, 0, token), step.token))

    decode_step = runner.ops.decode_step
    monkeypatch.setattr(runner, "choose", choose)
    monkeypatch.setattr(runner.ops, "decode_step", give_up)
    return lambda: tiny_model(seed=1, vocab_size=256, **SMALL)


def test_a_timeout_is_an_error_or_inside_jit_a_finish_reason(times_out):
    prompt = np.array([[5, 6, 7, 8]])
    for call in (
        lambda model: gpt2_jax.generate(model, prompt, max_new_tokens=3),
        lambda model: gpt2_jax.beam_search(model, prompt, max_new_tokens=3, num_beams=2),
        lambda model: gpt2_jax.decode_step(model, [5], KVCache.create(model, 1).with_lengths(jnp.array([4]))),
    ):
        with pytest.raises(TimeoutError, match="blocks could not all run at once"):
            call(model := times_out())
        assert stack_for(model, 1, None) is None
    out = jax.jit(lambda model: gpt2_jax.generate(model, prompt, max_new_tokens=3))(times_out())
    assert (out.finish_reason[0], out.lengths[0]) == (FinishReason.TIMED_OUT, 1)


def test_after_a_timeout_the_text_api_goes_on_op_by_op(times_out, caplog):
    options = dict(max_new_tokens=9, eos_token_id=(), repetition_penalty=2.0)
    lm, streamed = (LanguageModel(times_out(), byte_tokenizer()) for _ in range(2))
    first, pieces = lm.generate("a", **options), streamed.stream("a", **options)
    assert "".join(pieces) == first.text
    assert pieces.completion.tokens == first.tokens == lm.generate("a", **options).tokens
    assert (len(first.tokens), caplog.text.count("decoding op by op from now on")) == (9, 2)
