"""Small random models for tests."""

import jax
import numpy as np
from flax import nnx

from gpt2_jax.config import GPT2Config
from gpt2_jax.model import GPT2

TINY = dict(vocab_size=200, n_positions=96, n_embd=128, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0)


def tiny_model(*, seed=0, dtype="float32", backend="reference", window=None, cache_dtype=None, **config):
    """Every parameter is random, biases and norms too, and large enough that the context decides the next token."""
    config = GPT2Config(**TINY | config)
    model = shapes_only(config, dtype=dtype, backend=backend, window=window, cache_dtype=cache_dtype)
    rng = np.random.default_rng(seed)

    def draw(path, leaf):
        is_norm_scale = leaf.ndim == 1 and "weight" in jax.tree_util.keystr(path)
        std = 0.1 if leaf.ndim == 1 else 1.5 * leaf.shape[1] ** -0.5
        return jax.device_put((is_norm_scale + std * rng.standard_normal(leaf.shape)).astype(leaf.dtype))

    return jax.tree.map_with_path(draw, model)


def shapes_only(config, **options):
    """A model of any size that holds no memory, for lowering."""
    return nnx.eval_shape(lambda: GPT2(config, rngs=nnx.Rngs(0), **options))
