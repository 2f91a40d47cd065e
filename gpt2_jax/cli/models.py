"""The models that commands run: a checkpoint, or a published model's shapes with no download. This imports JAX."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from gpt2_jax import language_model
from gpt2_jax.cli.options import DEFAULT_MODEL, Options
from gpt2_jax.language_model import LanguageModel
from gpt2_jax.models import SIZES, Model, abstract_model
from gpt2_jax.tokenization import byte_tokenizer
from pallas_kernels.common.backend import check_hardware

_RANDOM_NUMBERS = 65_521  # A prime, so that a matrix's rows differ.


def load(loading: Options) -> LanguageModel:
    options = dict(loading)
    return language_model.load(options.pop("model", DEFAULT_MODEL), **options)


def named(size: str | None, loading: Options) -> tuple[str, Model]:
    """A name and a model: the checkpoint in --model, or else the shapes of --size."""
    if "model" in loading:
        if size is not None:
            raise ValueError("--size is for random weights: drop it, or drop --model")
        return loading["model"], load(loading | {"generation_defaults": {}}).model
    if unused := loading.keys() - {"dtype", "backend", "window", "cache_dtype"}:
        raise ValueError(f"--{min(unused).replace('_', '-')} is for a checkpoint: pass --model too")
    name = {name.lower(): name for name in SIZES}.get((size or "124M").lower())
    if name is None:
        raise ValueError(f"unknown size {size!r}: use one of {', '.join(SIZES)}")
    check_hardware(loading.get("backend", "auto"))
    return name, abstract_model(SIZES[name], **loading)


def with_random_weights(shapes: Model) -> LanguageModel:
    """Speed does not depend on the weights, so a few random numbers are repeated: a billion take long to draw."""
    numbers = np.random.default_rng(0).normal(0, shapes.config.initializer_range, _RANDOM_NUMBERS).astype(np.float32)

    def fill(leaf: jax.ShapeDtypeStruct) -> jax.Array:
        if leaf.ndim == 1:
            return jax.device_put(np.resize(numbers, leaf.shape))
        return _repeated(numbers, leaf.shape, leaf.dtype)

    return LanguageModel(jax.tree.map(fill, shapes), byte_tokenizer())


@functools.partial(jax.jit, static_argnums=(1, 2))
def _repeated(numbers: jax.Array, shape: tuple[int, int], dtype: np.dtype) -> jax.Array:
    return jnp.resize(numbers.astype(dtype), shape)
