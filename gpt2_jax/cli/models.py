"""The models that commands run: a checkpoint, or one of GPT-2's sizes with no download. This imports JAX."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from gpt2_jax import language_model
from gpt2_jax.cli.options import DEFAULT_MODEL, Options
from gpt2_jax.config import SIZES
from gpt2_jax.language_model import LanguageModel
from gpt2_jax.model import GPT2
from gpt2_jax.tokenizer import Tokenizer
from pallas_kernels.backend import check_hardware

_RANDOM_NUMBERS = 65_521  # A prime, so that a matrix's rows differ.


def load(loading: Options) -> LanguageModel:
    options = dict(loading)
    return language_model.load(options.pop("model", DEFAULT_MODEL), **options)


def shapes_only(size: str, options: Options) -> GPT2:
    if size.upper() not in SIZES:
        raise ValueError(f"unknown size {size!r}: use one of {', '.join(SIZES)}")
    check_hardware(options.get("backend", "auto"))
    return nnx.eval_shape(lambda: GPT2(SIZES[size.upper()], rngs=nnx.Rngs(0), **options))


def with_random_weights(shapes: GPT2) -> LanguageModel:
    """Speed does not depend on the weights, so a few random numbers are repeated: a billion take long to draw."""
    numbers = np.random.default_rng(0).normal(0, shapes.config.initializer_range, _RANDOM_NUMBERS).astype(np.float32)

    def fill(leaf: jax.ShapeDtypeStruct) -> jax.Array:
        if leaf.ndim == 1:
            return jax.device_put(np.resize(numbers, leaf.shape))
        return _repeated(numbers, leaf.shape, leaf.dtype)

    return LanguageModel(jax.tree.map(fill, shapes), Tokenizer({bytes([byte]): byte for byte in range(256)}))


@functools.partial(jax.jit, static_argnums=(1, 2))
def _repeated(numbers: jax.Array, shape: tuple[int, int], dtype: np.dtype) -> jax.Array:
    return jnp.resize(numbers.astype(dtype), shape)
