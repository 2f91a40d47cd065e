"""What is particular to the Triton back end. tests/parity holds its kernels to their references."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gpt2_jax
from gpt2_jax.scoring import score_tokens
from pallas_kernels import attention, decode_attention, layer_norm, linear, rms_norm
from pallas_kernels.common import backend
from tests.models import tiny_model
from tests.parity import rule
from tests.parity.rule import assert_parity, assert_within_rule, needs_triton, normal, random_cache

TOKENS, LENGTHS = np.random.default_rng(0).integers(200, size=(2, 20)), np.array([20, 7])


def on_both(function):
    """`function` of one model on Triton and on the reference. No op of the first may run on any third back end."""
    jax.clear_caches()
    with backend.record_choices() as choices:
        got = function(tiny_model(dtype="float16", backend="triton", window=12))
    assert {choice.backend for choice in choices} == {"triton", "reference"}
    bound = ("attention", "decode_attention", "layer_norm")
    assert all(choice.backend == "triton" for choice in choices if choice.op in bound)
    return got, function(tiny_model(dtype="float16", window=12))


@needs_triton
def test_the_model_generates_the_references_tokens():
    sampling = gpt2_jax.Sampling(eos_token_id=())
    got, expected = on_both(lambda m: gpt2_jax.generate(m, TOKENS, LENGTHS, max_new_tokens=6, sampling=sampling))
    np.testing.assert_array_equal(got.tokens, expected.tokens)
    np.testing.assert_allclose(got.logprobs, expected.logprobs, atol=0.02)


@needs_triton
def test_the_model_scores_and_has_gradients():
    @jax.jit
    @functools.partial(jax.grad, has_aux=True)
    def gradients(model):
        logprobs, _ = score_tokens(model, TOKENS, LENGTHS)
        return logprobs.sum(), logprobs

    results = *on_both(gradients), gradients(tiny_model(window=12))
    for leaves in zip(*map(jax.tree.leaves, results), strict=True):
        assert_within_rule(*leaves, kernel_dtype=np.float16)


@pytest.fixture(params=[None, 80], ids=["this card", "sm_80"])
def built_for(request, monkeypatch):
    """sm_80's PTX assembles for any later card, so each can check the tiles and the instructions that an A100 gets."""
    monkeypatch.setattr(rule, "under_test", "triton")
    if request.param:
        from jax_triton.triton_lib import triton_kernel_call_lib as runtime

        assemble_for, this_card = runtime.TritonKernel, backend.compute_capability()
        monkeypatch.setattr(runtime, "TritonKernel", lambda *kernel: assemble_for(*kernel[:-1], this_card))
        monkeypatch.setattr(backend, "compute_capability", lambda: request.param)
    jax.clear_caches()
    yield
    jax.clear_caches()


def with_gradients(op, **options):
    @functools.partial(jax.jit, static_argnames="backend")
    def both(cotangent, *arrays, backend):
        result, pull_back = jax.vjp(functools.partial(op, **options, backend=backend), *arrays)
        return result, pull_back(cotangent)

    return both


@needs_triton
@pytest.mark.parametrize("dim", [64, 96, 256])
def test_attention_with_each_set_of_tiles(built_for, dim):
    arrays = [normal(seed, (2, 400, heads, dim), np.float16) for seed, heads in enumerate((4, 4, 2, 2))]
    assert_parity(with_gradients(attention, window=(300, 0), kv_lengths=np.array([400, 131])), *arrays)


@needs_triton
def test_a_split_cache_under_vmap(built_for):
    def op(qkv, keys, values, backend):
        step = functools.partial(decode_attention, backend=backend)
        return jax.vmap(lambda qkv, layer: step(qkv, keys, values, lengths, layer=layer))(qkv, np.arange(2))

    lengths = np.array([2000, 5])
    cache = random_cache(lengths, layers=2, heads=2, capacity=2048)
    assert_parity(op, normal(0, (2, 2, 12, 64), np.float16), *cache)


@needs_triton
def test_a_norm_under_vmap_with_a_scale_for_each_problem(built_for):
    def op(x, scale, backend):
        return jax.vmap(functools.partial(rms_norm, backend=backend))(x, scale)

    cotangent, x = (normal(seed, (3, 37, 96), np.float32) for seed in range(2))
    assert_parity(with_gradients(op), cotangent, x, normal(2, (3, 96), np.float32))


@needs_triton
@pytest.mark.parametrize(("inputs", "dtype", "gelu"), [(770, np.float16, True), (5000, jnp.bfloat16, False)])
def test_linear_of_one_row_and_of_many_under_vmap(monkeypatch, inputs, dtype, gelu):
    @functools.partial(jax.jit, static_argnames="backend")
    def op(xs, weight, bias, stream, backend):
        layer = functools.partial(linear, weight=weight, gelu=gelu, backend=backend)
        gated = layer(xs[0], bias=bias, gelu=False, gate="gelu_tanh" if gelu else "silu")
        return layer(xs[0], bias=bias, residual=stream), layer(xs[:1]), jax.vmap(layer)(xs), gated

    monkeypatch.setattr(rule, "under_test", "triton")
    xs, weight = normal(0, (3, inputs), dtype), normal(1, (70, inputs), dtype, inputs**-0.5)
    assert_parity(op, xs, weight, normal(2, 70, np.float32), normal(3, 70, np.float32), kernel_dtype=dtype)


def zeros(*shape, dtype=jnp.float16):
    return np.zeros(shape, dtype)


@pytest.mark.parametrize(
    ("op", "arrays", "message"),
    [
        (attention, [zeros(1, 8, 1, 64, dtype=np.float32)] * 3, "takes float16 or bfloat16, not float32"),
        (attention, [zeros(1, 8, 1, 264)] * 3, "takes head dims up to 256, not 264"),
        (decode_attention, [zeros(1, 130, 8), *[zeros(1, 1, 1, 4, 8)] * 2, [0]], "up to 64 query heads .* not 128"),
        (linear, [zeros(2, 8)] * 2, "takes one row of x, not 2"),
        (layer_norm, [zeros(20000)] * 3, "takes widths up to 16384, not 20000"),
    ],
)
def test_what_a_kernel_lacks_is_named(op, arrays, message):
    with pytest.raises(ValueError, match=f"cannot run on backend 'triton': .*{message}"):
        op(*arrays, backend="triton")
