import functools
import re

import jax
import jax.numpy as jnp
import pytest
from jax import ShapeDtypeStruct as Shape

from pallas_kernels import QuantizedCache, decode_attention, paged_attention
from tests import hopper
from tests.lowering.conftest import needs_compiler


@pytest.mark.parametrize(
    ("batch", "group", "dim", "page_size", "bits"),
    [(64, 1, 192, 16, 16), (1, 8, 96, None, 16), (64, 128, 256, 256, 16), (8, 2, 256, 64, 8), (512, 4, 64, 64, 4)],
)
def test_long_caches_have_a_kernel(build, batch, group, dim, page_size, bits):
    def step(qkv, keys, values, lengths, table):
        return decode_attention(qkv, keys, values, lengths, page_table=table, backend="pallas")

    cache = Shape((2, 1000, 8, page_size, dim) if page_size else (2, batch, 8, 131072, dim), jnp.bfloat16)
    if bits < 16:
        cache = jax.eval_shape(lambda floats: QuantizedCache.of(floats, bits=bits), cache)
    table = page_size and Shape((batch, 131072 // page_size), jnp.int32)
    qkv = Shape((batch, 8 * (group + 2), dim), jnp.bfloat16)
    assert build(step, qkv, cache, cache, Shape((batch,), jnp.int32), table).count("custom_call @mosaic_gpu") == 1


@pytest.mark.parametrize("batch", [1, 32])
def test_grouped_heads_and_a_short_cache_take_one_launch_and_no_other_op(build, batch):
    cache = Shape((30, batch, 3, 1016, 64), jnp.float16)
    shapes = Shape((batch, 15, 64), jnp.float16), cache, cache, Shape((batch,), jnp.int32)
    text = build(functools.partial(decode_attention, layer=7, backend="pallas"), *shapes)
    ops = [op for op in re.findall(r"= stablehlo\.(\w+)", text) if op not in ("constant", "reshape")]
    assert [op for op in ops if op != "optimization_barrier"] == ["custom_call"]


@needs_compiler
def test_a_cache_that_a_scan_slices_is_still_one_buffer_for_the_kernel():
    def scan(qkv, *caches):
        return jax.lax.scan(lambda q, cache: (q, decode_attention(q, *cache, [3], backend="pallas")), qkv, caches)

    caches = Shape((4, 1, 1, 1, 8, 64), jnp.float16)
    text = hopper.compiled(scan, Shape((1, 3, 64), jnp.float16), caches, caches).as_text()
    (around_the_kernel,) = [body for body in text.split("\n}\n") if "mosaic_gpu" in body]
    assert not re.search(r"f16\[[\d,]*8,64\]\S* dynamic-(update-)?slice\(", around_the_kernel)


@pytest.mark.parametrize(
    ("rows", "heads", "kv_heads", "dim", "window"), [(2, 12, 12, 64, None), (128, 32, 8, 128, 4095)]
)
def test_pages_of_a_prompt_have_a_kernel(build, rows, heads, kv_heads, dim, window):
    op = functools.partial(paged_attention, layer=1, window=window, backend="pallas")
    q, pool = Shape((rows, 64, heads, dim), jnp.float16), Shape((32, 4096, kv_heads, 64, dim), jnp.float16)
    text = build(op, q, pool, pool, Shape((rows, 16 * rows), jnp.int32), Shape((rows,), jnp.int32))
    assert text.count("custom_call @mosaic_gpu") == 1


def test_decoding_inside_shard_map():
    mesh, specs = jax.sharding.Mesh(jax.devices()[:1], "rows"), (jax.P("rows"), *[jax.P(None, "rows")] * 2)
    op = functools.partial(decode_attention, backend="pallas")
    step = jax.shard_map(op, mesh=mesh, in_specs=(*specs, specs[0]), out_specs=specs, check_vma=False)
    cache = Shape((1, 2, 1, 8, 64), jnp.float16)
    text = hopper.lowered_text(step, Shape((2, 3, 64), jnp.float16), cache, cache, Shape((2,), jnp.int32))
    assert "custom_call @mosaic_gpu" in text
