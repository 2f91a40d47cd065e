"""Makes a model with int8 or int4 weights out of one with floats. docs/quantising.md has the formats."""

import itertools
import sys
from collections.abc import Iterable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from rich.console import Console
from rich.progress import track

from gpt2_jax.model import GPT2, stored
from gpt2_jax.quantize.calibration import Moments, moments_by_block
from gpt2_jax.quantize.rounding import round_matrix
from gpt2_jax.quantize.scheme import Scheme, frozen, linears
from pallas_kernels.packed import Int8Matrix

_OUTLIERS = 8


def quantize(model: GPT2, scheme: Scheme, tokens: np.ndarray | None = None) -> GPT2:
    """A new model, which shares the vectors and the positions with this one. `tokens` [rows, T] calibrate it."""
    if Scheme.of(model):
        raise ValueError("the model is quantised already: quantise the one that it was made from")
    moments: Iterable[Sequence[Moments | None]] = itertools.repeat([None] * 4, len(model.h))
    if tokens is not None:
        blocks, console, hidden = moments_by_block(model, tokens), Console(stderr=True), not sys.stderr.isatty()
        moments = track(blocks, "Calibrating", len(model.h), console=console, transient=True, disable=hidden)
    result = jax.tree.map(lambda array: array, model)
    for block, inputs in zip(result.h, moments, strict=True):
        for linear, seen in zip(linears(block), inputs, strict=True):
            weight, bias = round_matrix(stored(linear.weight), linear.bias[...], seen, scheme)
            linear.weight, linear.bias = frozen(weight), nnx.Param(bias)
    result.wte = frozen(_round_table(model.wte[...], model.ln_f.weight[...]))
    if model.lm_head is not None:
        result.lm_head = frozen(_round_table(model.lm_head[...], model.ln_f.weight[...]))
    return result


@jax.jit
def _round_table(table: jax.Array, last_norm_scale: jax.Array) -> Int8Matrix:
    """A few outputs of the last norm are hundreds of times the rest, so the columns that they meet stay floats."""
    return Int8Matrix.round(table, jnp.sort(jnp.argsort(-jnp.abs(last_norm_scale))[:_OUTLIERS]))
