"""One matrix from floats to codes: to the nearest, or with each error made up for by the weights still to round.

The second is GPTQ (Frantar et al., 2022), in the form that needs no inverse (LDLQ, Chee et al., 2023).
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from gpt2_jax.quantize.calibration import Moments
from gpt2_jax.quantize.config import QuantizationConfig
from pallas_kernels.common.quantized import Int4Matrix, Int8Matrix, QuantizedMatrix

_BLOCK = 64  # inputs rounded one by one, between two large matmuls
_CUTS = (0, 0.025, 0.05)  # the shares of a group's range that may be clipped at either end
_DAMPING = 0.01  # of a typical input's variance, added to each
_PRIOR = 0.1  # the same, times the ratio of inputs to tokens

_dot = functools.partial(jnp.matmul, precision="highest")


class _Grid(NamedTuple):
    """The values that weights can take: code * scale + offset, for the codes from `least` to `most`."""

    scales: jax.Array
    offsets: jax.Array
    least: int
    most: int

    def nearest(self, weights: jax.Array) -> tuple[jax.Array, jax.Array]:
        """(Their codes, what those leave of them)."""
        steps = (weights - self.offsets) / jnp.where(self.scales > 0, self.scales, 1)
        codes = jnp.clip(jnp.round(steps), self.least, self.most)
        return codes, weights - (codes * self.scales + self.offsets)

    def at(self, group: jax.Array) -> "_Grid":
        return self._replace(scales=self.scales[group], offsets=self.offsets[group])


@functools.partial(jax.jit, static_argnames="scheme")
def round_matrix(
    weight: jax.Array, bias: jax.Array | None, moments: Moments | None, scheme: QuantizationConfig
) -> tuple[QuantizedMatrix, jax.Array | None]:
    """A layer's weight [out, in] and its bias, quantised. With `moments`, a bias takes up the mean of the error."""
    weights = weight.T.astype(jnp.float32)
    mean, covariance = (None, None) if moments is None else _spread(moments, centred=bias is not None)
    if scheme.group_size is None:
        scales = Int8Matrix.round(weight).scales[None]
        grid = _Grid(scales, jnp.zeros_like(scales), -127, 127)
    else:
        importance = jnp.ones(len(weights)) if covariance is None else jnp.diag(covariance)
        grid = _int4_grid(weights, importance, scheme.group_size)
    groups = jnp.arange(len(weights)) // (scheme.group_size or len(weights))
    if mean is None or covariance is None:
        codes, _ = grid.at(groups).nearest(weights)
    else:
        codes = _compensated(weights, covariance, grid, groups)
        if bias is not None:
            bias += _dot(mean, weights - (codes * grid.scales[groups] + grid.offsets[groups]))
    if scheme.group_size is None:
        return Int8Matrix(codes.T.astype(jnp.int8), grid.scales[0]), bias
    halves = grid.scales.astype(jnp.float16), grid.offsets.astype(jnp.float16)
    return Int4Matrix.pack(codes.T, *halves, scheme.group_size), bias


def _spread(moments: Moments, *, centred: bool) -> tuple[jax.Array, jax.Array]:
    """The inputs' mean and covariance. The fewer the tokens, the less is believed of how inputs vary together.

    With no bias to take up the error that the mean meets, that is part of the error to minimise.
    """
    mean = moments.first / moments.count * centred
    second = moments.second / moments.count
    covariance = second - jnp.outer(mean, mean)
    damping = (_DAMPING + _PRIOR * len(mean) / moments.count) * jnp.median(jnp.diag(covariance))
    # The other two terms keep it positive definite, through that subtraction's rounding and for inputs that are all 0.
    return mean, covariance + jnp.diag(damping + 1e-4 * jnp.diag(second) + 1e-12)


def _int4_grid(weights: jax.Array, importance: jax.Array, group_size: int) -> _Grid:
    """For each group [groups, out], the range with the least squared error, weighted by each input's `importance`."""
    spare = -len(weights) % group_size
    grouped = jnp.pad(weights, ((0, spare), (0, 0)), mode="edge").reshape(-1, group_size, weights.shape[1])
    importance = jnp.pad(importance, (0, spare)).reshape(-1, group_size, 1)
    shares = importance / importance.sum(1, keepdims=True)
    low, high = grouped.min(1, keepdims=True), grouped.max(1, keepdims=True)

    def attempt(best: jax.Array, cuts: jax.Array) -> tuple[jax.Array, None]:
        scales, offsets = _to_float16((high - low) * (1 - cuts.sum()) / 15), low + (high - low) * cuts[0]
        left = _Grid(scales, offsets, 0, 15).nearest(grouped)[1]  # whose mean the offset takes up
        offsets = _to_float16(offsets + (shares * left).sum(1, keepdims=True))
        error = (shares * _Grid(scales, offsets, 0, 15).nearest(grouped)[1] ** 2).sum(1, keepdims=True)
        return jnp.where(error < best[0], jnp.stack([error, scales, offsets]), best), None

    cuts = jnp.array([(below, above) for below in _CUTS for above in _CUTS])
    _, scales, offsets = lax.scan(attempt, jnp.full((3, *low.shape), jnp.inf), cuts)[0][:, :, 0]
    return _Grid(scales, offsets, 0, 15)


def _compensated(weights: jax.Array, covariance: jax.Array, grid: _Grid, groups: jax.Array) -> jax.Array:
    """The codes [in, out] that leave the least error in the outputs, found greedily, the input of most variance first.

    With covariance = U D U^T for a unit upper triangular U, that error is the sum of D[k] (e[k] + sum over j < k of
    U[j, k] e[j]) ** 2, where e is a weight less its rounded value. So each is rounded after that sum is added to it.
    """
    size, order = len(weights), jnp.argsort(-jnp.diag(covariance))
    upper = jnp.linalg.cholesky(covariance[order[::-1]][:, order[::-1]])[::-1, ::-1]
    spare = -size % _BLOCK
    feedback = jnp.pad((upper / jnp.diag(upper)).T, (0, spare))
    weights, groups = jnp.pad(weights[order], ((0, spare), (0, 0))), jnp.pad(groups[order], (0, spare))

    def round_block(errors: jax.Array, top: jax.Array) -> tuple[jax.Array, jax.Array]:
        mine, shares, group = (lax.dynamic_slice_in_dim(array, top, _BLOCK) for array in (weights, feedback, groups))
        earlier, within = _dot(shares, errors), lax.dynamic_slice_in_dim(shares, top, _BLOCK, axis=1)

        def round_input(new_errors: jax.Array, k: jax.Array) -> tuple[jax.Array, jax.Array]:
            owed = earlier[k] + _dot(within[k], new_errors)
            codes, left = grid.at(group[k]).nearest(mine[k] + owed)
            return new_errors.at[k].set(left - owed), codes

        new_errors, codes = lax.scan(round_input, jnp.zeros_like(mine), jnp.arange(_BLOCK))
        return lax.dynamic_update_slice_in_dim(errors, new_errors, top, 0), codes

    _, codes = lax.scan(round_block, jnp.zeros_like(weights), jnp.arange(0, size, _BLOCK))
    return codes.reshape(weights.shape)[jnp.argsort(order)]


def _to_float16(x: jax.Array) -> jax.Array:
    """Rounds, but stays float32. XLA may drop a conversion there and back."""
    return lax.reduce_precision(x, exponent_bits=5, mantissa_bits=10)
