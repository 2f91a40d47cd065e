"""Whatever a user changes in a model, every way of running it sees the change."""

import jax
import numpy as np
import pytest

import gpt2_jax
from gpt2_jax import KVCache, LanguageModel, training
from gpt2_jax.models import differences
from gpt2_jax.runner import Runner
from gpt2_jax.scoring import score_tokens
from gpt2_jax.tokenization import byte_tokenizer
from tests import changes
from tests.models import FAMILIES, tiny_model
from tests.parity.rule import KERNELS, needs_pallas

SMALL = dict(n_embd=32, n_positions=16)
PROMPT, NEW = "Hello", 4
TOKENS = np.random.default_rng(0).integers(200, size=(1, len(PROMPT) + NEW))
forward = jax.jit(lambda model, tokens: model(tokens))


def assert_every_path_agrees(lm):
    """Returns the logits of TOKENS."""
    model, start = lm.model, len(PROMPT)
    completion = lm.generate(PROMPT, max_new_tokens=NEW, eos_token_id=(), suppress_tokens=range(128, 200))
    tokens = np.array([lm.tokenizer.encode(PROMPT) + completion.tokens])
    logits = np.asarray(forward(model, tokens))[0]
    logprobs = (logits - np.logaddexp.reduce(logits, axis=1, keepdims=True))[np.arange(tokens.size - 1), tokens[0, 1:]]

    prefilled, cache = gpt2_jax.prefill(model, tokens[:, :-1], KVCache.create(model, 1), all_logits=True)
    stepped, _ = gpt2_jax.decode_step(model, tokens[:, -1], cache)
    loss, _ = jax.jit(training.evaluate)(training.TrainState.create(model, training.adamw(0)), training.Batch(tokens))
    np.testing.assert_allclose(np.concatenate([prefilled[0], stepped]), logits, atol=1e-4)
    np.testing.assert_allclose(completion.logprobs, logprobs[start - 1 :], atol=1e-4)
    np.testing.assert_allclose(lm.score(completion.text, context=PROMPT).logprobs, logprobs[start - 1 :], atol=1e-4)
    np.testing.assert_allclose(loss, -logprobs.sum(), rtol=1e-5)
    return np.asarray(forward(model, TOKENS))


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 7))])
def test_every_path_sees_every_change(seed):
    """A change before the first call, and another after it. The seeds together make every change."""
    rng, tokenizer = np.random.default_rng(seed), byte_tokenizer({bytes([byte]): byte for byte in range(200)})
    lm = LanguageModel(tiny_model(FAMILIES[seed % 2], **SMALL), tokenizer)
    before = np.asarray(forward(lm.model, TOKENS))
    for change in (changes.EVERY[seed + 7], changes.EVERY[seed]):
        lm.model = change(lm.model, rng) or lm.model
        after = assert_every_path_agrees(lm)
        assert np.abs(after - before).max() > 1e-2
        before = after


@pytest.mark.slow
def test_every_path_uses_a_subclasses_own_logits():
    class Capped(gpt2_jax.GPT2):
        def logits(self, hidden):
            return jax.numpy.tanh(super().logits(hidden))

    model = tiny_model(**SMALL)
    object.__setattr__(model, "__class__", Capped)
    logits = assert_every_path_agrees(LanguageModel(model, byte_tokenizer({bytes([n]): n for n in range(200)})))
    logprobs, is_greedy = score_tokens(model, TOKENS, temperature=0.5)
    expected = jax.nn.log_softmax(2 * logits[0])[np.arange(TOKENS.size - 1), TOKENS[0, 1:]]
    assert np.abs(logits).max() <= 1 and (is_greedy == (logits.argmax(2)[:, :-1] == TOKENS[:, 1:])).all()
    np.testing.assert_allclose(logprobs[0], expected, atol=1e-4)


@needs_pallas
@pytest.mark.parametrize("change", changes.EVERY)
def test_only_a_stock_model_is_saved_or_runs_in_the_persistent_kernel(change):
    model = tiny_model(backend=KERNELS, dtype="float16", n_head=1, n_embd=64)
    assert Runner.for_decoding(model, 1).is_persistent
    model = change(model, np.random.default_rng(0)) or model
    is_stock = change not in changes.STRUCTURAL
    assert (Runner.for_decoding(model, 1).is_persistent, not differences(model)) == (is_stock, is_stock)


def test_differences_are_named():
    model = tiny_model(**SMALL)
    model.h[1].ln_1.epsilon, model.h[0].mlp = 0.5, changes.Scaled(model.h[0].mlp)
    assert differences(model) == [
        "h.0.mlp is a Scaled, where the config gives a MLP",
        "h.1.ln_1.epsilon is 0.5, where the config gives 1e-05",
    ]


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-4), ("float16", 2e-2)])
@pytest.mark.parametrize(("branch", "name"), changes.MATRICES)
def test_lora_gives_the_merged_weights_logits(branch, name, dtype, tolerance):
    adapted, merged = (tiny_model(dtype=dtype, n_layer=1, **SMALL) for _ in range(2))
    plain, module = forward(merged, TOKENS), getattr(adapted.h[0], branch)
    setattr(module, name, adapter := changes.lora(getattr(module, name), np.random.default_rng(0)))
    update = np.asarray(adapter.lora_a[...]) @ np.asarray(adapter.lora_b[...])
    getattr(getattr(merged.h[0], branch), name).weight[...] += update.T.astype(dtype)
    np.testing.assert_allclose(forward(adapted, TOKENS), forward(merged, TOKENS), atol=tolerance)
    assert np.abs(forward(merged, TOKENS) - plain).max() > 5 * tolerance


def test_a_block_that_attends_twice_cannot_use_a_cache():
    class Twice(changes.Scaled):
        def __call__(self, x, attend, **options):
            return self.base(self.base(x, attend), attend)

    model = tiny_model(**SMALL)
    model.h[1] = Twice(model.h[1])
    with pytest.raises(ValueError, match="block 1 attends twice"):
        gpt2_jax.prefill(model, TOKENS, KVCache.create(model, 1))
