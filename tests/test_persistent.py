"""How the model feeds the persistent kernel. tests/parity holds the kernel itself to its reference."""

import gc
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gpt2_jax
from gpt2_jax import FinishReason, KVCache, LanguageModel, Tokenizer, persistent
from tests.models import tiny_model
from tests.parity.rule import KERNELS, needs_attention, needs_pallas

pytestmark = needs_pallas

SMALL = dict(n_layer=1, n_head=1, n_embd=64, dtype="float16")


def test_parameters_are_stacked_once_and_never_stale():
    model = tiny_model(backend=KERNELS, **SMALL)
    first = persistent.stack_for(model, 1, None)
    assert persistent.stack_for(model, 8, None) is first

    model.h[0].mlp.c_fc.bias[...] += 1
    assert (persistent.stack_for(model, 1, None).biases - first.biases).sum() == pytest.approx(256)
    doubled = jax.tree.map(lambda array: array * 2, model)
    np.testing.assert_array_equal(persistent.stack_for(doubled, 1, None).matrices, first.matrices * 2)


def test_the_copy_goes_with_its_model():
    model = tiny_model(backend=KERNELS, **SMALL)
    copy = weakref.ref(persistent.stack_for(model, 1, None).matrices)
    assert copy() is not None
    del model
    gc.collect()
    assert copy() is None


def test_other_models_and_batches_go_op_by_op():
    model = tiny_model(backend=KERNELS, **SMALL)
    assert persistent.stack_for(model, 256, None) is None
    assert persistent.stack_for(model, 1, KVCache.create(model, 1, dtype="bfloat16")) is None
    assert persistent.stack_for(tiny_model(backend=KERNELS, n_inner=64, **SMALL), 1, None) is None
    assert persistent.stack_for(tiny_model(backend=KERNELS, activation_function="gelu", **SMALL), 1, None) is None


@needs_attention
@pytest.mark.parametrize("options", [{}, {"repetition_penalty": 5.0, "top_k": 1}], ids=["greedy", "rules"])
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


def test_a_timeout_is_an_error_or_inside_jit_a_finish_reason(monkeypatch):
    model, prompt = tiny_model(seed=1, vocab_size=201, **SMALL), np.array([[5, 6]])
    stack, step = persistent.stack_for(tiny_model(backend=KERNELS, **SMALL), 1, None), persistent.step
    monkeypatch.setattr(persistent, "stack_for", lambda *_: stack)
    monkeypatch.setattr(persistent, "step", lambda *given: step(*given)._replace(timed_out=jnp.array(True)))
    lm = LanguageModel(model, Tokenizer({bytes([byte]): byte for byte in range(201)}))
    for call in (
        lambda: gpt2_jax.generate(model, prompt, max_new_tokens=3),
        lambda: gpt2_jax.beam_search(model, prompt, max_new_tokens=3, num_beams=2),
        lambda: gpt2_jax.decode_step(model, prompt[0, :1], KVCache.create(model, 1)),
        lambda: list(lm.stream("a", max_new_tokens=3)),
    ):
        with pytest.raises(TimeoutError, match="blocks could not all run at once"):
            call()
    out = jax.jit(lambda model: gpt2_jax.generate(model, prompt, max_new_tokens=3))(model)
    assert (out.finish_reason[0], out.lengths[0]) == (FinishReason.TIMED_OUT, 1)
