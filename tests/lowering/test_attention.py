import functools

import jax
import jax.numpy as jnp
import pytest
from jax import ShapeDtypeStruct as Shape

from pallas_kernels import attention, packed_attention
from pallas_kernels.ops.attention import schedule
from tests import hopper
from tests.lowering.conftest import needs_compiler
from tests.lowering.test_model import kernels_in

BOTH_PASSES = {"flash_attention", "flash_attention_dq", "flash_attention_dkv"}


def gradients(q, k, v, transform=lambda op: op, **options):
    op = transform(functools.partial(attention, backend="pallas", **options))
    return jax.grad(lambda *arrays: op(*arrays).sum(), argnums=(0, 1, 2))(q, k, v)


def operands(length, dim, dtype=jnp.bfloat16):
    return [Shape((1, length, heads, dim), dtype) for heads in (4, 2, 2)]


def tunings(dim, span):
    return dim, *(schedule.tuning_for(kernel, dim, span, (None, None)) for kernel in ("forward", "fp8", "dq", "dkv"))


DISTINCT = {tunings(dim, span): (dim, span) for dim in schedule.DIMS for span in schedule.SPANS}


@needs_compiler
@pytest.mark.parametrize(("dim", "span"), list(DISTINCT.values()))
def test_every_tuning_in_the_table(build, dim, span):
    assert kernels_in(build(gradients, *operands(span, dim))) == BOTH_PASSES
    forward = functools.partial(attention, backend="pallas")
    assert "flash_attention" in kernels_in(build(forward, *operands(span, dim, jnp.float8_e4m3fn)))


def test_gradients_under_checkpoint(build):
    op = functools.partial(gradients, transform=jax.checkpoint, causal=True)
    assert kernels_in(build(op, *operands(1024, 64))) == BOTH_PASSES


@pytest.mark.slow
def test_grouped_heads_of_a_fused_projection_have_kernels(build):
    def loss(qkv):
        return packed_attention(qkv, kv_heads=3, window=(4095, 0), backend="pallas").sum()

    text = build(jax.grad(loss), Shape((1, 131072, 9 + 2 * 3, 64), jnp.float16))
    assert kernels_in(text) == BOTH_PASSES


def test_a_chunk_of_a_prompt_against_a_long_cache_has_a_kernel(build):
    def chunk(q, k, v, lengths):
        return attention(q, k, v, causal=True, kv_lengths=lengths, backend="pallas")

    q, cache = Shape((1, 500, 32, 128), jnp.float16), Shape((1, 131072, 8, 128), jnp.float16)
    assert kernels_in(build(chunk, q, cache, cache, Shape((1,), jnp.int32))) == {"flash_attention"}


@needs_compiler
def test_memory_is_linear_in_the_length():
    shapes = operands(65536, 64)
    memory = hopper.compiled(functools.partial(gradients, causal=True), *shapes).memory_analysis()
    assert memory.temp_size_in_bytes < 2 * memory.argument_size_in_bytes
