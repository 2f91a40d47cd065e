import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pallas_kernels import layer_norm, rms_norm
from tests.parity.rule import LENGTHS, assert_parity, normal, pallas_only, seeded

pytestmark = pytest.mark.triton


def parameters(width):
    return 1 + normal(1, width, np.float32, 0.2), normal(2, width, np.float32, 0.2)


@pytest.mark.parametrize("width", [*LENGTHS, 1600, 4100])
def test_any_width(width):
    assert_parity(layer_norm, normal(0, (4, width), np.float32), *parameters(width))


@pytest.mark.parametrize("dtype", [np.float16, jnp.bfloat16])
def test_a_stream_with_gpt2s_outliers(dtype):
    x = normal(0, (2, 3, 768), np.float32, 3).at[..., 447].set(3066)
    assert_parity(layer_norm, x, *parameters(768), out_dtype=dtype)


def test_a_mean_far_larger_than_the_spread():
    assert_parity(layer_norm, 1024 + jnp.round(normal(0, (4, 256), np.float32, 4)) / 4, *parameters(256))


def test_fused_residual():
    x, stream = normal(0, (6, 1600), np.float16), normal(3, (6, 1600), np.float32, 100)
    _, total = assert_parity(layer_norm, x, *parameters(1600), residual=stream)
    np.testing.assert_array_equal(total, x + stream)


def test_a_layer_norm_with_no_bias():
    x, (scale, bias) = 1 + normal(0, (4, 96), np.float16), parameters(96)
    got = assert_parity(with_gradients(layer_norm), x[::-1], x, None, scale, None)[0]
    np.testing.assert_allclose(got, layer_norm(x, scale, 0 * bias, backend="reference"), atol=2e-3)


@pytest.mark.parametrize("shape", [(1, 1, 6, 64), (2, 1, 3, 16)])
def test_rms_norm_of_each_head(shape):
    assert_parity(rms_norm, normal(0, shape, np.float16), parameters(shape[-1])[0])


def test_nan_stays_in_its_row():
    got = assert_parity(layer_norm, normal(0, (4, 96), np.float16).at[1, 5].set(jnp.nan), *parameters(96))
    np.testing.assert_array_equal(np.isnan(got).any(1), [False, True, False, False])


@seeded
@given(rows=st.integers(1, 9), width=st.integers(2, 2500), dtype=st.sampled_from([np.float16, jnp.bfloat16]))
def test_any_shape(rows, width, dtype):
    assert_parity(layer_norm, normal(0, (rows, width), dtype), *parameters(width), epsilon=1e-3)


def with_gradients(norm):
    """(cotangent, x, residual, *parameters) -> the norm's results and the gradient of each array."""

    @functools.partial(jax.jit, static_argnames=("out_dtype", "backend"))
    def both(cotangent, *arrays, out_dtype=None, backend):
        def op(x, residual, *parameters):
            return norm(x, *parameters, residual=residual, out_dtype=out_dtype, backend=backend)

        result, pull_back = jax.vjp(op, *arrays)
        return result, pull_back(jax.tree.map(lambda a: cotangent.astype(a.dtype), result))

    return both


@pytest.mark.parametrize(
    ("norm", "shape", "dtype", "residual_dtype"),
    [
        (layer_norm, (4, 7, 768), np.float16, np.float32),
        (layer_norm, (3, 129), np.float32, None),
        (layer_norm, (2, 40), np.float16, None),
        (functools.partial(layer_norm, pass_through=True), (8, 192), np.float32, None),
        (rms_norm, (32, 128), jnp.bfloat16, None),
        (functools.partial(rms_norm, pass_through=True), (3, 576), np.float32, None),
        (rms_norm, (2, 4100), jnp.bfloat16, jnp.bfloat16),
        pytest.param(
            layer_norm, (2, 28200), np.float32, None, marks=[pallas_only, pytest.mark.slow], id="past shared memory"
        ),
    ],
)
def test_results_and_gradients(few_multiprocessors, norm, shape, dtype, residual_dtype):
    cotangent, x = normal(4, shape, np.float16 if dtype == np.float32 else dtype), 1 + normal(0, shape, dtype)
    residual = residual_dtype and normal(3, shape, residual_dtype, 10)
    count = 1 if getattr(norm, "func", norm) is rms_norm else 2
    assert_parity(with_gradients(norm), cotangent, x, residual, *parameters(shape[-1])[:count])


def test_gradients_under_vmap_inside_shard_map():
    def norm(x, scale, **options):
        each = jax.vmap(lambda x: rms_norm(x, scale, **options))
        return jax.shard_map(each, mesh=mesh, in_specs=jax.P("rows"), out_specs=jax.P("rows"))(x)

    mesh = jax.sharding.Mesh(jax.devices()[:1], "rows")
    cotangent, x = (normal(seed, (2, 4, 64), np.float16) for seed in range(2))
    assert_parity(with_gradients(norm), cotangent, x, None, parameters(64)[0])


def test_what_the_kernel_lacks_is_named():
    with pytest.raises(ValueError, match=r"rms_norm cannot run on backend 'pallas': .* float32, not int32"):
        rms_norm(jnp.ones((2, 8), jnp.int32), jnp.ones(8), backend="pallas")
