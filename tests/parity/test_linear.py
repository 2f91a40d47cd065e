import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax.test_util import check_grads
from scipy import special

from pallas_kernels import linear, mlp
from pallas_kernels.ops.linear import kernel
from tests import hopper
from tests.parity.matrices import quantized
from tests.parity.rule import LENGTHS, assert_parity, needs_hopper, normal, seeded


def operands(rows, inputs, outputs, dtype=np.float16):
    weight = normal(1, (outputs, inputs), dtype, inputs**-0.5)
    return normal(0, (rows, inputs), dtype), weight, normal(2, outputs, np.float32)


@pytest.mark.parametrize("rows", [*LENGTHS[:3], *(pytest.param(n, marks=pytest.mark.slow) for n in LENGTHS[3:])])
def test_bias_and_gelu(rows):
    assert_parity(linear, *operands(rows, 192, 64), gelu=True)


@pytest.mark.parametrize("dtype", [np.float16, jnp.bfloat16])
def test_into_a_float32_stream_with_gpt2s_outliers(dtype):
    """The products are exact and their sum is float32, so bfloat16 gets no looser bound than float16."""
    stream = normal(3, (70, 128), np.float32).at[:, 5].set(3066)
    assert_parity(linear, *operands(70, 320, 128, dtype), residual=stream, kernel_dtype=np.float16)


@pytest.mark.parametrize(
    ("gate", "rows", "inputs", "outputs", "dtype"),
    [
        ("silu", 32, 192, 70, np.float16),
        ("silu", 1, 576, 8, np.float16),
        ("gelu", 1, 40, 16, np.float16),
        ("relu", 1, 40, 16, np.float16),
        pytest.param("gelu", 32, 64, 64, np.float16, marks=pytest.mark.slow),
        pytest.param("relu", 32, 64, 64, np.float16, marks=pytest.mark.slow),
        ("gelu_tanh", 1, 40, 3, jnp.bfloat16),
        pytest.param("gelu_tanh", 130, 64, 192, jnp.bfloat16, marks=pytest.mark.slow),
    ],
)
def test_a_gate(gate, rows, inputs, outputs, dtype, few_multiprocessors):
    assert_parity(linear, *operands(rows, inputs, 2 * outputs, dtype), gate=gate)


@pytest.mark.parametrize("inputs", [770, 2304, 8448])
def test_one_row_into_a_float32_stream(inputs):
    stream = normal(3, (1, 4), np.float32)
    assert_parity(linear, *operands(1, inputs, 4), residual=stream, kernel_dtype=np.float16)


@needs_hopper
@pytest.mark.parametrize("rows", [1, 32, 1000])
@pytest.mark.parametrize(("width", "hidden"), [(576, 1536), (2048, 8192)])
def test_llamas_mlp(rows, width, hidden):
    assert_parity(linear, *operands(rows, width, 2 * hidden)[:2], gate="silu")
    stream = normal(3, (rows, width), np.float32)
    assert_parity(linear, *operands(rows, hidden, width)[:2], residual=stream, kernel_dtype=np.float16)


def test_each_gate_is_its_formula():
    x, weight, bias = operands(3, 8, 10, np.float32)
    gates, up = np.split(np.float64(x) @ np.float64(weight).T + np.float64(bias), 2, axis=1)
    factors = {
        "silu": special.expit(gates),
        "gelu": special.ndtr(gates),
        "relu": gates > 0,
        "gelu_tanh": (1 + np.tanh(np.sqrt(2 / np.pi) * (gates + 0.044715 * gates**3))) / 2,
    }
    for gate, factor in factors.items():
        np.testing.assert_allclose(linear(x, weight, bias, gate=gate), gates * factor * up, atol=1e-5)
    with pytest.raises(ValueError, match=r"gate must be one of .*silu.* got 'swiglu'"):
        linear(x, weight, gate="swiglu")
    with pytest.raises(ValueError, match=r"weight must be \[2 \* out, in\]"):
        linear(x, weight[:9], gate="silu")


def test_float32_logits_with_no_bias():
    assert_parity(linear, *operands(3, 128, 200)[:2], out_dtype=np.float32, kernel_dtype=np.float16)


@pytest.mark.parametrize(
    "tuning", [kernel.Tuning(128, 128), kernel.Tuning(64, 128), kernel.Tuning(64, 64, 128)], ids=str
)
def test_blocks_that_take_several_tiles(tuning, few_multiprocessors):
    def op(*arrays, backend):
        if backend == "reference":
            return linear(*arrays[:3], residual=arrays[3], backend=backend)
        options = dict(gelu=False, out_dtype=np.float32, interpret=backend == "interpret", tuning=tuning)
        return jax.jit(functools.partial(kernel.linear, **options))(*arrays)

    assert_parity(op, *operands(260, 192, 320), normal(3, (260, 320), np.float32), kernel_dtype=np.float16)


@pytest.mark.slow
def test_a_cluster_shares_its_weights(few_multiprocessors):
    def op(*arrays, backend):
        if backend == "reference":
            return linear(*arrays, backend=backend)
        options = dict(gelu=False, out_dtype=np.float16, tuning=kernel.Tuning(128, 192, cluster=2))
        return jax.jit(functools.partial(kernel.linear, **options, interpret=backend == "interpret"))(*arrays, None)

    assert_parity(op, *operands(512, 192, 384))


@needs_hopper
def test_an_mlp_on_the_rows_of_a_training_step():
    """From this many rows the tiles differ."""
    (x, *up), (_, *down) = operands(16384, 256, 768), operands(1, 768, 768)

    def op(x, up, down, residual, backend):
        def layer(x, bias):
            return mlp(x, (up[0], bias), down, residual=residual, backend=backend)

        out, pull_back = jax.vjp(layer, x, up[1])
        return out, *pull_back(residual)

    assert_parity(op, x, tuple(up), tuple(down), normal(3, (16384, 768), np.float32), kernel_dtype=np.float16)


@pytest.mark.parametrize("options", [{}, {"gelu": True}, {"gate": "silu"}], ids=["plain", "gelu", "gate"])
def test_gradients(options):
    def gradients(cotangent, *arrays, backend):
        out, pull_back = jax.vjp(functools.partial(linear, **options, backend=backend), *arrays)
        return out, pull_back(cotangent)

    arrays = normal(4, (70, 64), np.float16), *operands(70, 64, 128 if "gate" in options else 64)
    assert_parity(gradients, *arrays, kernel_dtype=np.float16)
    for backend in ("pallas", "reference"):
        text = hopper.lowered_text(functools.partial(gradients, backend=backend), *arrays)
        assert set(re.findall(r"dot_general.*: \(tensor<\w+x(f\d+)>, tensor<\w+x(f\d+)>", text)) == {("f16", "f16")}


def test_an_mlps_gradients_out_to_where_gelu_is_flat():
    def gradients(cotangent, x, up, down, residual, *, backend):
        out, pull_back = jax.vjp(lambda *a: mlp(*a[:3], residual=a[3], backend=backend), x, up, down, residual)
        return out, pull_back(cotangent)

    (x, weight, bias), down = operands(70, 64, 192), operands(70, 192, 64)[1:]
    cotangent, residual = (normal(seed, (70, 64), np.float32) for seed in (3, 4))
    up = weight, bias.at[:2].set([-300, 15])
    assert_parity(gradients, cotangent, x, up, down, residual, kernel_dtype=np.float16)


@pytest.mark.parametrize(
    ("kind", "rows", "inputs", "outputs", "dtype"),
    [
        ("int8", 70, 320, 130, jnp.bfloat16),
        ("head", 130, 128, 200, np.float16),
        pytest.param("head", 1024, 128, 64, np.float16, marks=pytest.mark.slow),
        ("int4/32", 1, 200, 70, np.float16),
        ("int4/128", 70, 320, 130, jnp.bfloat16),
    ],
)
def test_quantised_weights(kind, rows, inputs, outputs, dtype, few_multiprocessors):
    x, weight, bias = operands(rows, inputs, outputs, dtype)
    extra = {"gelu": True} if dtype == np.float16 else {"residual": normal(3, (rows, outputs), np.float32)}
    assert_parity(linear, x, quantized(weight, kind)[0], bias, kernel_dtype=dtype, **extra)


@pytest.mark.parametrize(
    ("kind", "rows", "inputs"), [("head", 3, 128), pytest.param("int4/64", 70, 1100, marks=pytest.mark.slow)]
)
def test_quantised_weights_with_a_gate(kind, rows, inputs):
    x, weight, bias = operands(rows, inputs, 256)
    assert_parity(linear, x, quantized(weight, kind)[0], bias, gate="silu")


@pytest.mark.parametrize("rows", [1, 3])
@pytest.mark.parametrize(("kind", "inputs"), [("int8", 40), ("head", 192), ("int4/32", 40), ("int4/128", 320)])
def test_the_reference_and_the_cpus_path_multiply_by_what_a_matrix_stands_for(kind, rows, inputs):
    x, weight, bias = operands(rows, inputs, 24, np.float32)
    matrix, meant = quantized(weight, kind)
    for backend in ("reference", "auto"):
        got = linear(x, matrix, bias, backend=backend)
        np.testing.assert_allclose(got, np.asarray(x) @ meant.T + np.asarray(bias), atol=1e-5)


def test_the_references_derivatives_match_finite_differences():
    function = functools.partial(linear, gelu=True, backend="reference")
    check_grads(function, operands(3, 8, 5, np.float32), order=1, modes=("fwd", "rev"))


@seeded
@given(rows=st.integers(1, 140), inputs=st.integers(1, 300), outputs=st.integers(1, 140), gelu=st.booleans())
@pytest.mark.slow
def test_any_shape(rows, inputs, outputs, gelu):
    assert_parity(linear, *operands(rows, inputs, outputs), gelu=gelu, residual=normal(3, (rows, outputs), np.float16))
