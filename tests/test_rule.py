"""The parity rule passes what rounding explains, and nothing more."""

import jax.numpy as jnp
import numpy as np
import pytest

from tests.parity.rule import assert_within_rule


@pytest.mark.parametrize("dtype", [np.float32, np.float16, jnp.bfloat16])
@pytest.mark.parametrize("outliers", [np.s_[:0], np.s_[3, 5], np.s_[:, 5], np.s_[3]], ids=str)
def test_outliers_excuse_no_error_elsewhere(dtype, outliers):
    truth = np.random.default_rng(0).standard_normal((70, 128))
    shrunk = 0.9 * truth
    truth[outliers] = shrunk[outliers] = 3066.1
    rounded = truth.astype(dtype)
    assert_within_rule(np.nextafter(rounded, np.zeros_like(rounded)), rounded, truth)
    with pytest.raises(AssertionError, match=r"that is \S+ times the \S+ that the rule allows"):
        assert_within_rule(shrunk.astype(dtype), rounded, truth)


@pytest.mark.parametrize(("got", "truth"), [(np.nan, 1), (np.inf, 1), (1, np.nan), (1e-30, 0)])
def test_what_is_not_finite_or_is_all_zero_must_match(got, truth):
    with pytest.raises(AssertionError):
        assert_within_rule(np.float32(got), np.float32(truth), np.float64(truth))
