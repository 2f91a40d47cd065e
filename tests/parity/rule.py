"""The parity rule, and the back ends that this machine holds to it."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import settings

from pallas_kernels.backend import on_hopper, triton_obstacle
from tests import hopper

# Never "reference": a kernel is compared with the reference, and the reference with nothing.
_RUNS_HERE = {"pallas": on_hopper(), "triton": not triton_obstacle(), "interpret": jax.default_backend() == "cpu"}
BACKENDS = [name for name, runs in _RUNS_HERE.items() if runs]
KERNELS = next(iter(BACKENDS), "interpret")  # the best of them
under_test = KERNELS  # the `kernels` fixture gives each of them its turn
LENGTHS = [1, 127, 129, 192, 1023]

# The interpreter takes seconds for a case, and a GPU only has to compile it.
seeded = settings(max_examples=4, deadline=None, derandomize=True, database=None)
needs_attention = pytest.mark.skipif(
    KERNELS == "interpret" and jax.__version_info__ < (0, 12), reason="only JAX 0.12 interprets the attention kernel"
)
needs_pallas = pytest.mark.skipif(KERNELS == "triton", reason="Pallas kernels need a Hopper GPU, or a CPU")
needs_triton = pytest.mark.skipif("triton" not in BACKENDS, reason=str(triton_obstacle()))
pallas_only = pytest.mark.pallas_only  # a case that the op's Triton kernel does not take


def normal(seed, shape, dtype, scale=1.0):
    return jnp.asarray((np.random.default_rng(seed).standard_normal(shape) * scale).astype(dtype))


def random_cache(lengths, *, layers, heads, capacity, dim=64, dtype=np.float16, scale=1.0):
    """Keys and values [layers, B, heads, capacity, dim], with NaN in every unused slot."""
    used = (np.arange(capacity) < lengths[:, None])[:, None, :, None]
    shape = (layers, len(lengths), heads, capacity, dim)
    return [jnp.where(used, normal(seed, shape, dtype, std), jnp.nan) for seed, std in ((5, scale), (6, 1))]


def assert_parity(op, *arrays, kernel_dtype=None, **options):
    """Holds `op(*arrays, **options)` on the kernels to the rule, and returns what the kernel gave.

    The truth is the reference on the same values in a wider type: float32 for 16-bit inputs, and float64 if any is
    float32. The kernel's largest error may be twice the reference's own in the kernel's dtype, plus eps times the
    largest true value. NaN and infinities must be where the truth has them. The kernel's dtype is each
    result's, unless `kernel_dtype` says that it multiplies in a narrower one.
    """
    if under_test == "interpret":  # which takes much that the card does not
        hopper.lowered_text(lambda: op(*arrays, **options, backend="pallas"))
    got = op(*arrays, **options, backend=under_test)
    plain = op(*arrays, **options, backend="reference")
    needs_double = any(_is_float(a) and a.dtype == jnp.float32 for a in jax.tree.leaves((arrays, options, got)))
    wide = np.float64 if needs_double else np.float32
    with jax.enable_x64(needs_double):
        wide_arrays, wide_options = jax.tree.map(
            lambda a: jnp.asarray(np.asarray(a).astype(wide)) if _is_float(a) else a, (arrays, options)
        )
        if "out_dtype" in options:
            wide_options["out_dtype"] = wide
        truth = jax.tree.map(np.asarray, op(*wide_arrays, **wide_options, backend="reference"))
    jax.tree.map(functools.partial(assert_within_rule, kernel_dtype=kernel_dtype), got, plain, truth)
    return got


def assert_within_rule(got, plain, truth, kernel_dtype=None):
    assert (got.shape, got.dtype) == (plain.shape, plain.dtype)
    eps = float(jnp.finfo(kernel_dtype or got.dtype).eps)
    got, plain, truth = (np.asarray(a).astype(np.float64) for a in (got, plain, truth))
    finite = np.isfinite(truth)
    np.testing.assert_array_equal(got[~finite], truth[~finite])
    got, plain, truth = got[finite], plain[finite], truth[finite]
    error = np.abs(got - truth).max(initial=0)
    allowed = 2 * np.abs(plain - truth).max(initial=0) + eps * np.abs(truth).max(initial=0)
    assert error <= allowed, f"the largest error is {error:.3g}, and the rule allows {allowed:.3g}"


def _is_float(value):
    return isinstance(value, jax.Array) and jnp.issubdtype(value.dtype, jnp.floating)
