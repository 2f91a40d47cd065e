"""The parity rule, and the back end that this machine holds to it."""

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels.backend import on_hopper

# Never "reference": a kernel is compared with the reference, and the reference with nothing.
KERNELS = "pallas" if on_hopper() else "interpret"


def normal(seed, shape, dtype, scale=1.0):
    return jnp.asarray((np.random.default_rng(seed).standard_normal(shape) * scale).astype(dtype))


def assert_parity(op, *arrays, **options):
    """Holds `op(*arrays, **options)` on the kernels to the rule, and returns what the kernel gave.

    The truth is the reference on the same values in a wider type: float32 for 16-bit inputs, and float64 if any is
    float32. The kernel's largest error may be twice the reference's own in the kernel's dtype, plus eps times the
    largest true value. NaN and infinities must be where the truth has them.
    """
    got = op(*arrays, **options, backend=KERNELS)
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
    jax.tree.map(assert_within_rule, got, plain, truth)
    return got


def assert_within_rule(got, plain, truth):
    assert (got.shape, got.dtype) == (plain.shape, plain.dtype)
    eps = float(jnp.finfo(got.dtype).eps)
    got, plain, truth = (np.asarray(a).astype(np.float64) for a in (got, plain, truth))
    finite = np.isfinite(truth)
    np.testing.assert_array_equal(got[~finite], truth[~finite])
    got, plain, truth = got[finite], plain[finite], truth[finite]
    error = np.abs(got - truth).max(initial=0)
    allowed = 2 * np.abs(plain - truth).max(initial=0) + eps * np.abs(truth).max(initial=0)
    assert error <= allowed, f"the largest error is {error:.3g}, and the rule allows {allowed:.3g}"


def _is_float(value):
    return isinstance(value, jax.Array) and jnp.issubdtype(value.dtype, jnp.floating)
