"""A stock model as the persistent decode kernel is told of it, and what keeps a model off that kernel."""

from typing import Any

import jax
import numpy as np

from gpt2_jax.cache import default_dtype
from gpt2_jax.models import Config, Llama, LlamaConfig, Model, differences, stored
from gpt2_jax.models.dtypes import BITS
from gpt2_jax.models.layers import RMSNorm
from gpt2_jax.models.llama import GatedMLP, QKNormAttention
from pallas_kernels.common.activations import ACTIVATIONS
from pallas_kernels.common.quantized import Int8Matrix
from pallas_kernels.ops import decode_step as persistent


def block(model: Any) -> persistent.Block:
    config, mlp = model.config, model.h[0].mlp
    (activation,) = (name for name, function in ACTIVATIONS.items() if function is mlp.activation)
    heads = config.num_attention_heads, config.num_key_value_heads, config.head_dim
    gated, rms_norm = isinstance(mlp, GatedMLP), isinstance(model.ln_f, RMSNorm)
    return persistent.Block(
        config.hidden_size, *heads, config.intermediate_size, activation, gated=gated, rms_norm=rms_norm
    )


def most_rows(config: Config) -> int:
    """That the persistent kernel takes of a stock model with this config."""
    heads = config.num_attention_heads, config.num_key_value_heads, config.head_dim
    return persistent.most_rows(persistent.Block(config.hidden_size, *heads, config.intermediate_size))


def _affine(norm: Any) -> tuple[jax.Array, jax.Array | None]:
    return stored((norm.weight, getattr(norm, "bias", None)))


def _layer(module: Any) -> persistent.Layer:
    attn, mlp = module.attn, module.mlp
    return persistent.Layer(
        *(_affine(module.ln_1), attn.c_attn.arrays, attn.c_proj.arrays),
        *(_affine(module.ln_2), mlp.c_fc.arrays, mlp.c_proj.arrays),
        qk_norms=stored((attn.q_norm.weight, attn.k_norm.weight)) if isinstance(attn, QKNormAttention) else None,
    )


def matrices(model: Any) -> persistent.Matrices:
    layers = [_layer(module).matrices for module in model.h]
    return persistent.Matrices(layers, stored(model.wte), stored(getattr(model, "wpe", None)), model.stored_head)


def rope(model: Model) -> dict[str, Any]:
    if not isinstance(model, Llama):
        return {}
    rope = model.config.rope_parameters
    return {"inverse_frequencies": rope.inverse_frequencies(model.config.head_dim), "rope_scale": rope.scale}


def stack(model: Any) -> persistent.Stack:
    return persistent.stack(list(map(_layer, model.h)), _affine(model.ln_f), [one.attn.scale for one in model.h])


def obstacle(model: Model, rows: int, cache_dtype: np.dtype | None) -> str | None:
    """Why the kernel cannot step this many rows of the model, if it cannot."""
    config, cache_dtype = model.config, default_dtype(model) if cache_dtype is None else cache_dtype
    if changes := differences(model):
        return f"the persistent kernel runs only a stock model, but {changes[0]}"
    if isinstance(config, LlamaConfig) and (
        config.interleaves_rope or config.rope_parameters.partial_rotary_factor != 1
    ):
        return "the persistent kernel rotates only a whole head, by its halves"
    if cache_dtype != model.dtype and cache_dtype.name not in BITS:
        return f"the persistent kernel needs a {model.dtype.name} or quantised cache, not {cache_dtype.name}"
    shapes = jax.eval_shape(matrices, model)
    if not isinstance(shapes.head, Int8Matrix) and len({table.dtype for table in jax.tree.leaves(shapes[1:])}) > 1:
        return "the persistent kernel needs its embeddings in one dtype"
    return persistent.unsupported(block(model), shapes, rows, model.dtype)
