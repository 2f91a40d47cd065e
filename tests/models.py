"""Small random models for tests."""

import jax
import numpy as np

from gpt2_jax.models import GPT2Config, LlamaConfig
from gpt2_jax.models import abstract_model as shapes_only

FAMILIES = ["gpt2", "llama"]
TINY = dict(vocab_size=200, n_positions=96, n_embd=128, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0)
_LLAMA_NAMES = dict(
    n_positions="max_position_embeddings",
    n_embd="hidden_size",
    n_layer="num_hidden_layers",
    n_head="num_attention_heads",
)


def tiny_config(family="gpt2", **config):
    """Sizes go by GPT-2's names in either family."""
    if family == "gpt2":
        return GPT2Config(**TINY | config)
    config = {_LLAMA_NAMES.get(name, name): value for name, value in (TINY | config).items()}
    return LlamaConfig(
        **dict(num_key_value_heads=1, intermediate_size=2 * config["hidden_size"], tie_word_embeddings=True) | config
    )


def tiny_model(family="gpt2", *, seed=0, dtype="float32", backend="reference", window=None, cache_dtype=None, **config):
    """Every parameter is random, biases and norms too, and large enough that the context decides the next token."""
    model = shapes_only(
        tiny_config(family, **config), dtype=dtype, backend=backend, window=window, cache_dtype=cache_dtype
    )
    rng = np.random.default_rng(seed)

    def draw(path, leaf):
        is_norm_scale = leaf.ndim == 1 and "weight" in jax.tree_util.keystr(path)
        std = 0.1 if leaf.ndim == 1 else 1.5 * leaf.shape[1] ** -0.5
        return jax.device_put((is_norm_scale + std * rng.standard_normal(leaf.shape)).astype(leaf.dtype))

    return jax.tree.map_with_path(draw, model)
