"""Looking inside a model: traces, hooks, embeddings as input, and other dtypes and weights."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.tree_util import Partial

import gpt2_jax
from gpt2_jax import KVCache, LanguageModel
from gpt2_jax.models import abstract_model, parameters
from gpt2_jax.tokenization import byte_tokenizer
from tests import changes
from tests.conftest import GOLDEN
from tests.models import FAMILIES, tiny_model

SMALL = dict(n_embd=32, n_positions=16, vocab_size=256)
TOKENS, LENGTHS = np.random.default_rng(0).integers(200, size=(2, 6)), np.array([6, 4])
forward = jax.jit(lambda model, *inputs: model(*inputs))


@pytest.fixture(scope="module", params=FAMILIES)
def model(request):
    return tiny_model(request.param, window=3, **SMALL)


@pytest.fixture(scope="module")
def lm():
    return LanguageModel(tiny_model(window=3, **SMALL), byte_tokenizer())


def without_head(head, heads, positions):
    return heads.at[:, :, head].set(0)


def test_a_traces_parts_add_up(model):
    out = jax.device_get(gpt2_jax.trace(model, TOKENS, LENGTHS))
    np.testing.assert_allclose(out.logits, forward(model, TOKENS, LENGTHS), atol=1e-5)
    np.testing.assert_allclose(jax.jit(type(model).unembed)(model, out.hidden_states[-1]), out.logits, atol=1e-5)
    added = out.activations["h.1.attn.out"] + out.activations["h.1.mlp.out"]
    np.testing.assert_allclose(out.hidden_states[1] + added, out.hidden_states[2], atol=1e-5)

    block = model.h[1]
    qkv = np.asarray(jax.jit(lambda x: block.attn.qkv(block.ln_1(x)))(out.hidden_states[1]))
    values = np.broadcast_to(qkv[:, :, -model.config.num_key_value_heads :], (2, 6, 2, 16))
    heads = np.einsum("bhqk,bkhd->bqhd", out.attentions[1], values)
    np.testing.assert_allclose(heads, out.activations["h.1.attn.heads"], atol=1e-5)


def test_only_the_sites_asked_for_are_kept_and_after_their_hooks(lm):
    ablated = lm.with_hooks({"h.0.attn.heads": Partial(without_head, 1)})
    out = gpt2_jax.trace(ablated.model, TOKENS, sites=["h.0.attn.heads"])
    assert (list(out.activations), out.hidden_states, out.attentions) == (["h.0.attn.heads"], None, None)
    assert np.asarray(out.activations["h.0.attn.heads"]).any(axis=(0, 1, 3)).tolist() == [True, False]
    assert not lm.model.hooks and parameters(ablated.model).keys() == parameters(lm.model).keys()


def test_the_real_models_trace_is_transformers(real_lm):
    with np.load(GOLDEN / "gpt2-trace.npz") as expected:
        out = gpt2_jax.trace(real_lm.model, expected["ids"])
        hidden_states = [*out.hidden_states[:-1], out.activations["ln_f"]]  # transformers norms the last
        for ours, theirs in zip(
            [*hidden_states, *out.attentions], [*expected["hidden"], *expected["attentions"]], strict=True
        ):
            # Each token by its own size, since the first one's is a hundred times the others'.
            assert (np.abs(ours - theirs).max(-1) <= 1e-3 * np.abs(theirs).max(-1)).all()


def test_ablating_each_head_compiles_once_a_layer(lm, compilations):
    plain, scores = lm.score("Hello", context="a"), set()
    with compilations() as compiled:
        for layer, head in np.ndindex(2, 2):
            scores.add(
                sum(
                    lm.with_hooks({f"h.{layer}.attn.heads": Partial(without_head, head)})
                    .score("Hello", context="a")
                    .logprobs
                )
            )
    assert len(scores - {sum(plain.logprobs)}) == 4
    assert len(compiled) <= 2


def test_a_gradient_reaches_a_hooks_arrays(lm):
    @jax.jit
    @jax.value_and_grad
    def loss(amount):
        hook = Partial(lambda amount, x, _: x.at[..., 0].add(amount), amount)
        return gpt2_jax.with_hooks(lm.model, {"h.0": hook})(TOKENS)[0, -1, 0]

    np.testing.assert_allclose(loss(0.0)[1], (loss(0.01)[0] - loss(-0.01)[0]) / 0.02, rtol=0.02)


@pytest.mark.parametrize(
    ("hooks", "message"),
    [
        ({"h.2": without_head}, r"unknown site 'h.2': .* from 0 to 1, h.N.attn.heads"),
        ({"h.0.mlp.out": lambda x, _: x[0]}, r"hook at 'h.0.mlp.out' must return .* \(2, 6, 32\), got \(6, 32\)"),
        ({"embed": lambda x, _: None}, "hook at 'embed' must return .* got None"),
        ({"ln_f": 3}, "hook at 'ln_f' must be a function"),
        ({"h.1.mlp.hidden": lambda x, _: x}, "hook at 'h.1.mlp.hidden' never ran"),
    ],
)
def test_bad_hooks_name_their_site(hooks, message):
    model = tiny_model(**SMALL)
    model.h[1].mlp = changes.Scaled(model.h[1].mlp)
    with pytest.raises(ValueError, match=message):
        jax.eval_shape(gpt2_jax.with_hooks(model, hooks), TOKENS)


def test_embeddings_stand_in_for_tokens(model):
    embeds = np.asarray(model.wte[...])[TOKENS]
    embeds[1, 4:] = np.nan
    logits = np.asarray(forward(model, TOKENS, LENGTHS))
    np.testing.assert_allclose(forward(model, None, LENGTHS, embeds)[:, :4], logits[:, :4], atol=1e-5)
    last, _ = gpt2_jax.prefill(model, None, KVCache.create(model, 2), LENGTHS, inputs_embeds=embeds)
    np.testing.assert_allclose(last, logits[[0, 1], LENGTHS - 1], atol=1e-4)
    out = gpt2_jax.generate(model, lengths=LENGTHS, inputs_embeds=embeds, max_new_tokens=2)
    np.testing.assert_array_equal(np.asarray(out.tokens)[:, 0], np.asarray(last).argmax(1))


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({}, "got neither"),
        ({"tokens": TOKENS, "inputs_embeds": np.zeros((2, 6, 32))}, "got both"),
        ({"inputs_embeds": np.zeros((2, 6, 31))}, r"\[batch, length, 32\]"),
    ],
)
@pytest.mark.parametrize("call", [gpt2_jax.Model.__call__, gpt2_jax.trace, gpt2_jax.prefill, gpt2_jax.generate])
def test_either_tokens_or_embeddings(lm, call, inputs, message):
    with pytest.raises(ValueError, match=message):
        call(lm.model, **inputs)


def test_astype_gives_what_loading_in_that_dtype_gives(model):
    cast = jax.eval_shape(lambda: LanguageModel(model, byte_tokenizer()).astype("bfloat16").model)
    expected = abstract_model(model.config, dtype="bfloat16", backend="reference", window=3)
    assert jax.tree.flatten(cast) == jax.tree.flatten(expected)
    assert model.dtype == jnp.float32


def test_other_weights_compile_nothing(compilations):
    first, second = (tiny_model(seed=seed, window=3, **SMALL) for seed in range(2))
    lm = LanguageModel(first, byte_tokenizer())
    before = lm.generate("a", max_new_tokens=3)
    with compilations() as compiled:
        lm.model = second
        after = lm.generate("a", max_new_tokens=3)
    assert not compiled
    assert before != after == LanguageModel(second, lm.tokenizer).generate("a", max_new_tokens=3)
