"""The whole model: kernels against the reference, and the cache against no cache."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gpt2_jax
from gpt2_jax import KVCache, decode_step, prefill, runner
from tests.models import FAMILIES, shapes_only, tiny_config, tiny_model
from tests.parity.rule import KERNELS, assert_within_rule, needs_attention

TOKENS = np.random.default_rng(0).integers(200, size=(2, 12))
LENGTHS = np.array([8, 3])
forward = jax.jit(lambda model, tokens: model(tokens))


def cached_logits(model, steps):
    """The logits [2, 1 + steps, V] after each row's ragged prompt, and after each of its next tokens."""
    logits, cache = prefill(model, TOKENS[:, :8], KVCache.create(model, 2, 13), LENGTHS)
    found = [logits]
    for step in range(steps):
        logits, cache = decode_step(model, TOKENS[[0, 1], LENGTHS + step], cache)
        found.append(logits)
    return jnp.stack(found, axis=1)


def uncached_logits(model, steps):
    return forward(model, TOKENS)[np.arange(2)[:, None], LENGTHS[:, None] - 1 + np.arange(1 + steps)]


@pytest.mark.parametrize(("family", "window"), [("gpt2", None), ("llama", 4)])
def test_cached_logits_equal_uncached_at_every_step(family, window):
    model = tiny_model(family, window=window)
    np.testing.assert_allclose(cached_logits(model, 4), uncached_logits(model, 4), atol=1e-4)


@needs_attention
@pytest.mark.parametrize(
    "options",
    [dict(window=4, scale_attn_by_inverse_layer_idx=True), dict(family="llama", model_type="glm")],
    ids=["persistent", "op by op"],
)
def test_kernels_against_the_reference(options):
    model, plain = (tiny_model(dtype="float16", backend=backend, **options) for backend in (KERNELS, "reference"))
    truth = uncached_logits(tiny_model(**options), 2)
    assert_within_rule(cached_logits(model, 2), uncached_logits(plain, 2), truth, kernel_dtype=np.float16)


def test_a_window_hides_what_is_older():
    model = tiny_model(window=2)  # over two layers, a token sees four before it
    changed = np.where(np.arange(12) == 0, 199 - TOKENS, TOKENS)
    differs = (forward(model, TOKENS) != forward(model, changed)).any(axis=(0, 2))
    np.testing.assert_array_equal(differs, np.arange(12) <= 4)


def test_a_long_prompt_is_read_in_chunks(monkeypatch):
    monkeypatch.setattr(runner, "PREFILL_CHUNK", dict.fromkeys(runner.PREFILL_CHUNK, 5))
    model, lengths = tiny_model("llama", window=4), np.array([11, 3])
    logits, cache = prefill(model, TOKENS, KVCache.create(model, 2, 13), lengths)
    after, _ = decode_step(model, TOKENS[[0, 1], lengths], cache)
    expected = np.asarray(forward(model, TOKENS))
    np.testing.assert_allclose([logits, after], expected[[0, 1], [lengths - 1, lengths]], atol=1e-4)


def test_a_row_alone_equals_itself_in_a_batch():
    model = tiny_model()
    alone, _ = prefill(model, TOKENS[1:, :3], KVCache.create(model, 1, 13))
    np.testing.assert_allclose(alone[0], cached_logits(model, 0)[1, 0], atol=1e-4)


def test_a_forked_cache_gives_two_independent_continuations():
    model = tiny_model()
    _, shared = prefill(model, TOKENS[:, :4], KVCache.create(model, 2, 13))
    branches = [prefill(model, tail, shared)[0] for tail in (TOKENS[:, 4:8], TOKENS[:, 8:], TOKENS[:, 4:8])]
    np.testing.assert_array_equal(branches[0], branches[2])
    expected = forward(model, np.concatenate([TOKENS[:, :4], TOKENS[:, 8:], TOKENS[:, :4]], axis=1))[:, 7]
    np.testing.assert_allclose(branches[1], expected, atol=1e-4)


def test_a_full_cache_raises_or_inside_jit_gives_nan():
    model = tiny_model()
    _, cache = prefill(model, TOKENS[:, :5], KVCache.create(model, 2, 5), np.array([5, 4]))
    with pytest.raises(ValueError, match="6 tokens, but the cache has room for 5"):
        decode_step(model, TOKENS[:, 5], cache)
    logits, _ = jax.jit(decode_step)(model, TOKENS[:, 5], cache)
    np.testing.assert_array_equal(np.isnan(logits).all(1), [True, False])


@pytest.mark.parametrize("family", FAMILIES)
def test_every_parameter_has_a_gradient(family):
    gradients = jax.jit(jax.grad(lambda model: jax.nn.log_softmax(model(TOKENS))[..., 0].mean()))(tiny_model(family))
    assert all(np.isfinite(leaf).all() and leaf.any() for leaf in jax.tree.leaves(gradients))


def test_the_default_model_has_124m_parameters():
    config = gpt2_jax.GPT2Config()
    count = sum(leaf.size for leaf in jax.tree.leaves(shapes_only(config)))
    assert count - (config.padded_vocab_size - config.vocab_size) * config.n_embd == 124_439_808


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="tests/lowering checks the GPU's program")
def test_a_step_on_a_cpu_does_not_copy_the_cache():
    model = tiny_model(n_layer=3)
    step = jax.jit(decode_step, donate_argnames="cache").lower(model, TOKENS[:1, 0], KVCache.create(model, 1, 88))
    makers = re.findall(r"= f32\[3,1,2,88,64\]\S* ([\w-]+)\(", step.compile().as_text())
    assert "fusion" in makers and "copy" not in makers


@pytest.mark.parametrize(
    ("family", "fields", "message"),
    [
        ("gpt2", {"n_layer": 10**6}, "n_layer must be an integer from 1 to 1,024"),
        ("gpt2", {"layer_norm_epsilon": "small"}, "layer_norm_epsilon must be a number"),
        ("gpt2", {"tie_word_embeddings": 1}, "must be true or false"),
        ("llama", {"hidden_act": "mish"}, "hidden_act='mish' is not supported"),
        ("llama", {"num_key_value_heads": 3}, "must be a multiple of num_key_value_heads=3"),
        ("llama", {"head_dim": 7}, "cannot rotate 7"),
        ("llama", {"rope_parameters": {"rope_type": "longrope"}}, "rope_type='longrope' is not supported"),
        ("llama", {"rope_parameters": {"rope_type": "linear"}}, "needs factor to be a positive number"),
    ],
)
def test_bad_configs_are_refused(family, fields, message):
    with pytest.raises(ValueError, match=message):
        tiny_config(family, **fields)
