"""Every Triton kernel compiles to a cubin for each kind of card, and fits that card's shared memory."""

import functools

import jax
import jax.numpy as jnp
import pytest
from jax import ShapeDtypeStruct as Shape

import gpt2_jax
from pallas_kernels import attention, decode_attention, layer_norm, linear, rms_norm
from tests import hopper
from tests.lowering.conftest import needs_compiler
from tests.models import TINY, shapes_only

pytestmark = needs_compiler

# The most that one block may have, from the table of compute capabilities in NVIDIA's CUDA programming guide.
SHARED_KIB = {80: 163, 86: 99, 89: 99, 90: 227, 100: 227, 120: 99}
# A kernel takes seconds to compile. So each card gets the widest heads, and one with the least memory gets every width.
each_dim = pytest.mark.parametrize(
    ("kernels_of", "dim", "dtype"),
    [*((card, 256, jnp.float16) for card in SHARED_KIB), (86, 64, jnp.float16), (86, 128, jnp.bfloat16)],
    indirect=["kernels_of"],
)


@pytest.fixture(params=SHARED_KIB, ids="sm_{}".format)
def kernels_of(request, monkeypatch):
    """Compiles a function for one card, checks each kernel that this builds, and gives their names."""
    from jax_triton import triton_lib

    compile_kernel, names = triton_lib.compile_ttir_inplace, set()

    def checked(module, compiler, options, capability, platform):
        kernel = compile_kernel(module, compiler, options, capability, platform)
        assert capability == request.param
        assert kernel.shared_mem_bytes <= 1024 * SHARED_KIB[capability], kernel.name
        names.add(kernel.name)
        return kernel

    def kernels_of(function, *shapes):
        text = hopper.compiled(function, *shapes, capability=request.param).as_text()
        assert "mosaic_gpu" not in text
        return names

    monkeypatch.setattr(triton_lib, "compile_ttir_inplace", checked)
    monkeypatch.setattr(triton_lib, "_COMPILED_KERNEL_CACHE", {})
    return kernels_of


def with_gradients(op):
    def both(*arrays):
        result, pull_back = jax.vjp(op, *arrays)
        return result, pull_back(result)

    return both


@each_dim
def test_attention(kernels_of, dim, dtype):
    def op(q, k, v, ids):
        return attention(q, k, v, causal=True, segment_ids=ids, return_lse=True, backend="triton")

    q, kv = Shape((2, 1000, 4, dim), dtype), Shape((2, 1000, 2, dim), dtype)
    found = kernels_of(with_gradients(op), q, kv, kv, Shape((2, 1000), jnp.int32))
    assert found == {"attention_forward", "attention_dq", "attention_dkv"}


@each_dim
def test_decode_attention(kernels_of, dim, dtype):
    def op(qkv, cache, lengths, table):
        whole = decode_attention(qkv[:, :3], cache, cache, lengths, backend="triton")
        return whole, decode_attention(qkv, cache, cache, lengths, page_table=table, backend="triton")

    # The second call has the largest group that the kernel takes, and is split.
    shapes = Shape((2, 66, dim), dtype), Shape((1, 2, 1, 512, dim), dtype), Shape((2,), jnp.int32)
    assert kernels_of(op, *shapes, Shape((2, 8), jnp.int32)) == {"decode_attention_split"}


@pytest.mark.parametrize(
    ("kernels_of", "width"), [*((card, 16384) for card in SHARED_KIB), (86, 96)], indirect=["kernels_of"]
)
def test_norms(kernels_of, width):
    def op(x, stream, scale):
        normed, stream = layer_norm(x, scale, scale, residual=stream, backend="triton")
        return rms_norm(normed, scale, backend="triton"), stream

    shapes = Shape((99, width), jnp.bfloat16), Shape((99, width), jnp.float32), Shape((width,), jnp.float32)
    assert kernels_of(with_gradients(op), *shapes) == {"norm_forward", "norm_backward"}


def test_linear(kernels_of):
    def op(x, weight, stream):
        gated = linear(x, weight, gate="silu", backend="triton")
        return gated, linear(x, weight, stream[0], gelu=True, residual=stream, backend="triton")

    shapes = Shape((1, 6400), jnp.float16), Shape((1600, 6400), jnp.float16), Shape((1, 1600), jnp.float32)
    assert kernels_of(op, *shapes) == {"linear_row"}


@pytest.mark.parametrize("kernels_of", [86], indirect=True)
def test_auto_gives_the_model_triton_kernels_on_a_card_that_is_not_hopper(kernels_of):
    generate = functools.partial(gpt2_jax.generate, max_new_tokens=8)
    model = shapes_only(gpt2_jax.GPT2Config(**TINY), dtype="float16")
    found = kernels_of(generate, model, Shape((1, 20), jnp.int32))
    assert found == {"attention_forward", "decode_attention_split", "linear_row", "norm_forward"}
