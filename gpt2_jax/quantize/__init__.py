"""Makes a model with int8 or int4 weights out of one with floats. docs/quantising.md has the formats."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from gpt2_jax.models import Model, not_finite, stored
from gpt2_jax.models.inputs import concrete
from gpt2_jax.models.structure import copied
from gpt2_jax.progress import ProgressBar
from gpt2_jax.quantize.calibration import input_moments
from gpt2_jax.quantize.config import QuantizationConfig, frozen, linears
from gpt2_jax.quantize.rounding import round_matrix
from pallas_kernels import Int8Matrix

__all__ = ["QuantizationConfig", "quantize"]

_OUTLIERS = 8


def quantize[M: Model](model: M, scheme: QuantizationConfig, tokens: np.ndarray | None = None) -> M:
    """A new model, which shares the vectors and the positions with this one. `tokens` [rows, T] calibrate it."""
    if QuantizationConfig.of(model):
        raise ValueError("the model is quantised already: quantise the one that it was made from")
    if concrete(model) and not all(jnp.isfinite(array).all() for array in jax.tree.leaves(model)):
        raise not_finite(model)
    result = copied(model)
    matrices = linears(result)
    moments = itertools.repeat(None) if tokens is None else input_moments(model, tokens)
    with ProgressBar("calibrating", len(matrices), shown=False if tokens is None else None) as bar:
        for linear, seen in zip(matrices, moments, strict=False):
            weight, bias = round_matrix(*linear.arrays, seen, scheme)
            linear.weight, linear.bias = frozen(weight), None if bias is None else nnx.Param(bias)
            bar.add()
    result.wte = frozen(_round_table(*stored((model.wte, model.ln_f.weight))))
    if model.lm_head is not None:
        result.lm_head = frozen(_round_table(*stored((model.lm_head, model.ln_f.weight))))
    return result


@jax.jit
def _round_table(table: jax.Array, last_norm_scale: jax.Array) -> Int8Matrix:
    """A few outputs of the last norm are hundreds of times the rest, so the columns that they meet stay floats."""
    return Int8Matrix.round(table, jnp.sort(jnp.argsort(-jnp.abs(last_norm_scale))[:_OUTLIERS]))
