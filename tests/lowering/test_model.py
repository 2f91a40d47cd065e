import dataclasses
import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import ShapeDtypeStruct as Shape

import gpt2_jax
from gpt2_jax.models import SIZES
from gpt2_jax.quantize import QuantizationConfig, quantize
from tests import hopper
from tests.lowering.conftest import needs_compiler
from tests.models import shapes_only

PREFILL = {"embed", "layer_norm", "flash_attention"}
WIDTHS = ["124M", "355M", "774M", "1558M"]  # distilgpt2 has the first one's


def model_of(size, **options):
    """More layers would only repeat the same kernels."""
    layers = "n_layer" if isinstance(SIZES[size], gpt2_jax.GPT2Config) else "num_hidden_layers"
    return shapes_only(dataclasses.replace(SIZES[size], **{layers: 2}), backend="pallas", **options)


def kernels_in(text):
    return set(re.findall(r"(\w+)/mpmd_map", text))


def generate(model, tokens, **options):
    sampling = gpt2_jax.Sampling(**options)
    return gpt2_jax.generate(model, tokens, max_new_tokens=64, sampling=sampling, key=jax.random.key(0))


@pytest.mark.parametrize(("size", "batch"), [*((size, 1) for size in WIDTHS), ("124M", 32), ("1558M", 8)])
def test_a_small_batch_decodes_in_the_persistent_kernel(build, size, batch):
    kernels = kernels_in(build(generate, model_of(size), Shape((batch, 100), jnp.int32)))
    assert kernels >= PREFILL | {"decode_step"} and "decode_attention" not in kernels


@pytest.mark.parametrize("size", WIDTHS)
def test_a_large_batch_decodes_op_by_op(build, size):
    kernels = kernels_in(build(generate, model_of(size), Shape((256, 100), jnp.int32)))
    assert kernels == PREFILL | {"linear", "decode_attention", "greedy_token"}


@pytest.mark.parametrize(
    ("size", "shape", "decodes"),
    [
        ("SmolLM2-135M", (32, 100), "decode_step"),
        ("Llama-8B", (1, 100), "decode_step"),
        ("Llama-1B", (32, 100), "decode_attention"),
        ("SmolLM2-135M", (1, 3000), "decode_attention"),
    ],
)
def test_a_llama_decodes_in_the_persistent_kernel_unless_its_rows_are_many_or_long(build, size, shape, decodes):
    kernels = kernels_in(build(generate, model_of(size), Shape(shape, jnp.int32)))
    assert kernels >= {"flash_attention", "rope"} and kernels & {"decode_step", "decode_attention"} == {decodes}


def quantized(model, scheme):
    return jax.eval_shape(functools.partial(quantize, scheme=scheme), model)


def test_the_widest_quantised_model_decodes_in_the_persistent_kernel(build):
    kernels = kernels_in(
        build(generate, quantized(model_of("1558M"), QuantizationConfig(4, 128)), Shape((32, 16), jnp.int32))
    )
    assert kernels >= PREFILL | {"quantized_linear", "decode_step"}


def test_quantised_weights_and_a_quantised_cache_step_in_kernels(build):
    model = quantized(model_of("124M", cache_dtype="int8"), QuantizationConfig(8, None))
    cache = jax.eval_shape(lambda: gpt2_jax.KVCache.create(model, 256))
    kernels = kernels_in(build(gpt2_jax.decode_step, model, Shape((256,), jnp.int32), cache))
    assert kernels == {"embed", "layer_norm", "quantized_linear", "decode_attention"}


def test_a_step_in_a_callers_jit_is_the_persistent_kernel_even_in_quantised_bfloat16_over_a_quantised_cache(build):
    model = quantized(model_of("124M", dtype="bfloat16", cache_dtype="int4"), QuantizationConfig(8, None))
    cache = jax.eval_shape(lambda: gpt2_jax.KVCache.create(model, 1))
    assert kernels_in(build(gpt2_jax.decode_step, model, Shape((1,), jnp.int32), cache)) == {"decode_step"}


@pytest.mark.parametrize("batch", [1, 32])
def test_sampling_in_bfloat16_with_a_window(build, batch):
    model = model_of("124M", dtype="bfloat16", window=128)
    kernels = kernels_in(build(functools.partial(generate, top_p=0.9), model, Shape((batch, 100), jnp.int32)))
    assert kernels >= PREFILL | {"decode_step", "sample"}


@needs_compiler
@pytest.mark.parametrize(("batch", "top_p"), [(1, 0.9), (256, None)])
def test_no_step_copies_the_cache_or_a_matrix(batch, top_p):
    program = functools.partial(generate, top_p=top_p)
    text = hopper.compiled(program, model_of("124M"), Shape((batch, 100), jnp.int32)).as_text()
    (step,) = (
        part
        for part in text.split("\n\n")
        if kernels_in(part) & {"decode_step", "decode_attention"} and "custom-call(" in part
    )
    made = re.findall(r"= f16\[([\d,]+)\]\S* (?:copy|fusion|transpose)\(", step)
    smallest = min(768 * 768, 2 * batch * 768 * 164)  # of the matrices and the cache
    assert all(np.prod(list(map(int, shape.split(",")))) < smallest for shape in made), made


@needs_compiler
def test_a_loop_in_the_kernel_copies_neither_the_cache_nor_a_matrix():
    """It shares a computation with prefill, which writes the keys and the values in place."""
    text = hopper.compiled(generate, model_of("124M"), Shape((1, 8), jnp.int32)).as_text()
    (entry,) = (part for part in text.split("\n\n") if part.startswith("ENTRY"))
    made = re.findall(r" %([\w.]+) = f16\[([\d,]+)\]\S* (?:copy|fusion|transpose)\(", entry)
    large = [name for name, shape in made if np.prod(list(map(int, shape.split(",")))) >= 2 * 768 * (8 + 63)]
    assert "decode_step" in kernels_in(entry)
    assert len(large) == 2 and all("dynamic_update_slice" in name for name in large), large


@needs_compiler
def test_float32_does_not_leave_gelu_to_cublas():
    model = shapes_only(dataclasses.replace(SIZES["124M"], n_layer=1), dtype="float32", backend="reference")
    text = hopper.compiled(gpt2_jax.GPT2.__call__, model, Shape((1, 256), jnp.int32)).as_text()
    assert set(re.findall(r'"epilogue":"(\w+)"', text)) == {"DEFAULT", "BIAS"}
