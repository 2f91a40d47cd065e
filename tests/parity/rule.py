"""The parity rule, and the back ends that this machine holds to it."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import settings

from pallas_kernels.common.backend import on_hopper, triton_obstacle
from tests import hopper

# Never "reference": a kernel is compared with the reference, and the reference with nothing.
_RUNS_HERE = {"pallas": on_hopper(), "triton": not triton_obstacle(), "interpret": jax.default_backend() == "cpu"}
BACKENDS = [name for name, runs in _RUNS_HERE.items() if runs]
KERNELS = next(iter(BACKENDS), "interpret")  # the best of them
under_test = KERNELS  # the `kernels` fixture gives each of them its turn
LENGTHS = [1, 127, 129, 192, 1023]
_HEADROOM = 8  # how far above the typical values around it an element's scale may be

# The interpreter takes seconds for a case, and a GPU only has to compile it.
seeded = settings(max_examples=4, deadline=None, derandomize=True, database=None)
needs_attention = pytest.mark.skipif(
    KERNELS == "interpret" and jax.__version_info__ < (0, 12), reason="only JAX 0.12 interprets the attention kernel"
)
needs_pallas = pytest.mark.skipif(KERNELS == "triton", reason="Pallas kernels need a Hopper GPU, or a CPU")
needs_hopper = pytest.mark.skipif(not on_hopper(), reason="the interpreter would take too long")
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
    float32. `assert_within_rule` has the rule. The kernel's dtype is each result's, unless `kernel_dtype` says that it
    multiplies in a narrower one.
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
    """Each element's error may be twice that of `plain`, the reference in the kernel's dtype, plus eps times its scale.

    The reference's error is its largest, shrunk for an element whose scale is small. NaN and infinities must be where
    the truth has them.
    """
    assert (got.shape, got.dtype) == (plain.shape, plain.dtype)
    eps = float(jnp.finfo(kernel_dtype or got.dtype).eps)
    got, plain, truth = (np.atleast_1d(a).astype(np.float64) for a in (got, plain, truth))
    finite = np.isfinite(truth)
    np.testing.assert_array_equal(got[~finite], truth[~finite])
    if not finite.any():
        return
    got, plain, truth = (np.where(finite, a, 0) for a in (got, plain, truth))
    scale, error, plain_error = _scales(np.abs(truth)), np.abs(got - truth), np.abs(plain - truth)
    allowed = 2 * np.minimum(plain_error.max(), (plain_error / scale).max() * scale) + eps * scale
    worst = np.unravel_index(np.argmax(error / allowed), error.shape)
    assert error[worst] <= allowed[worst], (
        f"at {list(map(int, worst))} of {list(error.shape)}, {got[worst]:.6g} should be {truth[worst]:.6g}: that is"
        f" {error[worst] / allowed[worst]:.3g} times the {allowed[worst]:.3g} that the rule allows at a scale of"
        f" {scale[worst]:.3g}. {(~(error <= allowed)).sum()} elements are over"
    )


def _scales(sizes):
    """For each element, the size that its rounding errors are in proportion to.

    A sum that cancels keeps the errors of its terms, so an element's own size will not do. The array's largest value
    would, but then one outlier excuses any error. So it is that largest value, capped at `_HEADROOM` times the greatest
    of: the element's own size, the typical size along each axis through it, and the whole array's.
    """
    if not sizes.any():
        return np.full(sizes.shape, 1e-200)
    typical = functools.partial(np.quantile, q=0.9, method="higher")
    lines = (typical(sizes, axis=axis, keepdims=True) for axis in range(sizes.ndim))
    around = functools.reduce(np.maximum, lines, np.maximum(sizes, typical(sizes[sizes > 0])))
    return np.minimum(_HEADROOM * around, sizes.max())


def _is_float(value):
    return isinstance(value, jax.Array) and jnp.issubdtype(value.dtype, jnp.floating)
