"""Quantised weights and caches, from the model's side. tests/parity holds the kernels to their references."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gpt2_jax
from gpt2_jax import KVCache, LanguageModel
from gpt2_jax.cache import bytes_per_token
from gpt2_jax.chat import Chat
from gpt2_jax.models import SIZES
from gpt2_jax.quantize import QuantizationConfig, calibration, quality, quantize
from gpt2_jax.quantize.calibration import Moments, input_moments
from gpt2_jax.quantize.rounding import round_matrix
from gpt2_jax.runner import Runner
from gpt2_jax.tokenization import byte_tokenizer
from tests.models import shapes_only, tiny_model
from tests.parity.rule import KERNELS, needs_pallas

SMALL = dict(n_layer=1, n_head=1, n_embd=64, n_positions=64)  # every row is as long, so little compiles twice
TEXT = "Pack my box with five dozen liquor jugs. " * 8
TOKENS = np.random.default_rng(0).integers(200, size=(2, 64))
OPTIONS = dict(max_new_tokens=6, bad_words_ids=[[id] for id in (*range(32), *range(127, 200))])
INT8, INT4 = QuantizationConfig(8, None), QuantizationConfig(4, 32)


def language_model(model):
    return LanguageModel(model, byte_tokenizer({bytes([byte]): byte for byte in range(200)}))


@functools.cache
def original(family="gpt2"):
    return language_model(tiny_model(family, **SMALL))


@functools.cache
def quantized(kind, family="gpt2"):
    return original(family).quantize(kind, calibration=TEXT if kind == "int4" else None)


def logprobs_of(lm, prompt, new):
    """By the forward pass, which has no cache."""
    ids = lm.tokenizer.encode(prompt) + new
    logits = quality._forward(lm.model, np.pad(ids, (0, 64 - len(ids)))[None])[0]
    return np.asarray(jax.nn.log_softmax(logits))[np.arange(len(ids) - len(new), len(ids)) - 1, new]


def test_calibration_halves_the_error_where_inputs_vary_together():
    rng, scheme = np.random.default_rng(0), QuantizationConfig(4, 64)
    weight, bias, mixing = (
        rng.standard_normal((24, 100), np.float32),
        np.ones(24, np.float32),
        rng.normal(size=(10, 100)),
    )
    weight[3] = 0
    seen, unseen = np.float32(rng.normal(1, size=(2, 4000, 10)) @ mixing + 0.3 * rng.normal(size=(2, 4000, 100)))
    seen[:, 7] = unseen[:, 7] = 0

    def error(moments):
        matrix, new_bias = round_matrix(weight, bias, moments, scheme)
        return unseen @ (np.asarray(matrix.dequantize(np.float32)) - weight).T + np.asarray(new_bias) - bias

    plain, calibrated = error(None), error(Moments(len(seen), seen.sum(0), seen.T @ seen))
    step = 2 * np.abs(weight).max() / (2**scheme.bits - 1)
    assert np.sqrt((plain**2).mean()) < step / 12**0.5 * np.sqrt((unseen**2).sum(1).mean())
    assert calibrated.std() < plain.std() / 2 and np.abs(calibrated.mean(0)).max() < calibrated.std() / 5
    assert not calibrated[:, 3].any()


def test_moments_are_those_of_each_matrixs_input():
    model = original().model
    qkv, out, up, down = input_moments(model, TOKENS)
    x = np.asarray(model.h[0].ln_1(model.wte[...][TOKENS] + model.wpe[...][:64])).reshape(-1, 64)
    np.testing.assert_allclose(qkv.second, x.T @ x, atol=1e-3)
    np.testing.assert_allclose(qkv.first, x.sum(0), atol=1e-3)
    assert [(m.count, len(m.first)) for m in (out, up, down)] == [(128, 64), (128, 64), (128, 256)]


def test_calibration_holds_a_bounded_and_even_sample_of_a_long_text(monkeypatch):
    monkeypatch.setattr(calibration, "_MOST_RUNS", 8)
    parts = (letter * 640 for letter in "abcdefgh")
    rows = calibration.windows(original().model, original().tokenizer, parts, 10_000, "")
    assert len(rows) <= 8 and np.ptp(rows) >= 6


@pytest.mark.parametrize(("kind", "most"), [("int8", 1e-3), ("int4", 0.1)])
def test_a_quantised_model_is_close_and_the_original_untouched(kind, most):
    assert 0 < quality.compare(quantized(kind).model, original().model, TOKENS).kl < most
    assert QuantizationConfig.of(original().model) is None


@pytest.mark.slow
def test_calibration_helps_a_model_with_no_biases():
    lm = original("llama")
    tokens = np.array([lm.tokenizer.encode(TEXT)[:64]])
    fitted, rounded = (
        quality.compare(q.model, lm.model, tokens).kl for q in (quantized("int4", "llama"), lm.quantize("int4"))
    )
    assert fitted < rounded / 2


@pytest.mark.parametrize(("scheme", "most"), [(INT8, 0.53), (INT4, 0.40)], ids=["int8", "int4"])
def test_the_124m_models_size(scheme, most):
    shapes = shapes_only(SIZES["124M"], dtype="float16")
    assert quality.float16_size(shapes) == quality.size(shapes)
    assert quality.size(jax.eval_shape(functools.partial(quantize, scheme=scheme), shapes)) <= most * quality.size(
        shapes
    )


def test_generating_streaming_and_scoring_agree_with_the_forward_pass():
    lm = quantized("int4", "llama")
    completion = lm.generate("Hello", **OPTIONS)
    logprobs = logprobs_of(lm, "Hello", completion.tokens)
    np.testing.assert_allclose(completion.logprobs, logprobs, atol=1e-4)
    np.testing.assert_allclose(lm.score(completion.text, context="Hello").logprobs, logprobs, atol=1e-4)
    assert "".join(lm.stream("Hello", **OPTIONS)) == completion.text


def test_an_id_outside_the_vocabulary_gives_nan_inside_jit():
    logits = quality._forward(quantized("int8").model, jnp.array(TOKENS[:1]).at[0, 0].set(200))
    assert np.isnan(logits).all()


def test_no_float_matrix_is_kept_between_steps():
    model = quantized("int8").model
    generate = jax.jit(functools.partial(gpt2_jax.generate, max_new_tokens=4))
    text = generate.lower(model, TOKENS[:, :2]).compile().as_text()
    loops = "".join(re.findall(r"= (\(.*\)) while\(", text))
    assert "s8[256,64]" in loops and not re.search(r"f\d\d\[(256,64|64,256|192,64)\]", loops)


@needs_pallas
@pytest.mark.slow
def test_the_persistent_kernel_steps_a_quantised_model():
    model, reference = (
        quantize(tiny_model(backend=name, dtype="float16", **SMALL), INT8) for name in (KERNELS, "reference")
    )
    assert Runner.for_decoding(model, 1).stack is Runner.for_decoding(model, 2).stack is not None
    got, expected = (gpt2_jax.decode_step(m, np.array([5]), KVCache.create(m, 1))[0] for m in (model, reference))
    np.testing.assert_allclose(got, expected, atol=0.02)
    assert Runner.for_decoding(model, 1, KVCache.create(model, 1, dtype="int8")).is_persistent


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        ("int2", {}, "'int8' or 'int4', got 'int2'"),
        (8, {}, "got 8"),
        ("int8", {"group_size": 32}, "drop the group size of 32"),
        ("int4", {"group_size": 48}, "32, 64, 128, got 48"),
        ("int4", {"group_size": 32.0}, "got 32.0"),
        ("int4", {"calibration": "corpus.txt"}, "has 10 tokens.*not the name of a file"),
        ("int4", {"calibration": [TEXT]}, "must be a string, got list"),
    ],
)
def test_bad_options(kind, options, message):
    with pytest.raises(ValueError, match=message):
        original().quantize(kind, **options)


def test_a_quantised_model_is_neither_quantised_again_nor_fine_tuned():
    with pytest.raises(ValueError, match="quantised already"):
        quantized("int8").quantize("int4")
    with pytest.raises(ValueError, match="cannot be fine-tuned"):
        gpt2_jax.finetune(quantized("int8"), [TEXT], sequence_length=16)


@pytest.mark.parametrize(("bits", "share"), [(8, 0.54), (4, 0.30)])
def test_a_quantised_caches_size(bits, share):
    model = shapes_only(SIZES["124M"], dtype="float16", cache_dtype=f"int{bits}")
    ours, half = (KVCache.create(model, 1, 8, dtype) for dtype in (None, "float16"))
    assert quality.size((ours.keys, ours.values)) == 8 * bytes_per_token(model) <= share * quality.size(half)


def test_a_quantised_cache_holds_the_floats_rounded_and_is_read_as_such():
    """In one layer, the keys and values do not depend on the cache."""
    model, caches = original().model, []
    for dtype in ("int4", "float32"):
        _, cache = gpt2_jax.prefill(model, TOKENS[:, :11], KVCache.create(model, 2, 32, dtype))
        caches.append(gpt2_jax.prefill(model, TOKENS[:, 11:22], cache)[1].take_rows(jnp.array([1, 0])))
    ours, exact = caches
    rounded = exact.holding(ours.keys.dequantize(), ours.values.dequantize(), ours.lengths)
    for got, floats in ((rounded.keys, exact.keys), (rounded.values, exact.values)):
        assert (np.abs(got - floats).max(-1) <= 0.52 * np.ptp(floats, axis=-1) / 15).all()
    got, expected = (gpt2_jax.decode_step(model, TOKENS[:, 22], cache)[0] for cache in (ours, rounded))
    np.testing.assert_allclose(got, expected, atol=1e-4)


def test_chat_with_int8_weights_and_an_int8_cache():
    lm = language_model(tiny_model(cache_dtype="int8", **SMALL)).quantize("int8")
    chat = Chat(lm, **OPTIONS)
    first, second = "".join(chat.reply("hi")), chat.reply("why")
    assert len("".join(second)) == 6 and lm.engine._executor._pool.keys.bits == 8
    expected = logprobs_of(
        quantized("int8"), f"User: hi\nAssistant:{first}\nUser: why\nAssistant:", second.completion.tokens
    )
    np.testing.assert_allclose(second.completion.logprobs, expected, atol=0.03)


def test_an_unknown_cache_dtype():
    with pytest.raises(ValueError, match=r"cache's dtype must be one of .*int4, got 'int2'"):
        tiny_model(cache_dtype="int2")
