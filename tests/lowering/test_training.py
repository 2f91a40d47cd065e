import dataclasses
import functools

import jax
import jax.numpy as jnp
import pytest
from jax import ShapeDtypeStruct as Shape

from gpt2_jax import training
from gpt2_jax.models import SIZES, GPT2Config
from tests import hopper
from tests.lowering.conftest import needs_compiler
from tests.lowering.test_model import PREFILL, kernels_in
from tests.models import shapes_only

KERNELS = PREFILL | {"linear", "softmax_head", "layer_norm_backward", "flash_attention_dq", "flash_attention_dkv"}
LLAMA_KERNELS = {"flash_attention", "flash_attention_dq", "flash_attention_dkv", "softmax_head"}


def step_with_every_option(size, dtype, mesh=None):
    """(the step, its state, its batch)."""
    depth = "n_layer" if isinstance(SIZES[size], GPT2Config) else "num_hidden_layers"
    model = shapes_only(dataclasses.replace(SIZES[size], **{depth: 1}), backend="pallas", dtype=dtype)
    optimizer, tokens = training.adamw(1e-4), Shape((16, 1025), jnp.int32)
    state = jax.eval_shape(functools.partial(training.TrainState.create, optimizer=optimizer), model)
    step = functools.partial(training.train_step, optimizer=optimizer, accumulate=2, dropout=0.1, remat=True, mesh=mesh)
    return step, state, training.Batch(tokens, Shape((16,), jnp.int32), tokens)


@needs_compiler
def test_a_step_compiles():
    assert kernels_in(hopper.compiled(*step_with_every_option("1558M", "bfloat16")).as_text()) >= KERNELS


@needs_compiler
@pytest.mark.slow
def test_a_llamas_step_compiles():
    assert kernels_in(hopper.compiled(*step_with_every_option("Llama-1B", "bfloat16")).as_text()) >= LLAMA_KERNELS


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="the devices are virtual CPUs")
def test_a_sharded_step_runs_the_kernels_on_each_devices_rows():
    text = hopper.lowered_text(*step_with_every_option("124M", "float16", jax.make_mesh((4,), ("data",))))
    assert kernels_in(text) >= KERNELS
    assert "reduce_scatter" in text
    assert "tensor<2x1024x768xf32>" in text and "tensor<8x1024x768xf32>" not in text
