"""Fits a `GPT2` to the persistent decode kernel, which wants all the blocks' parameters in one array."""

import weakref
from typing import Any, NamedTuple, cast

import jax
from flax import nnx

from gpt2_jax.cache import KVCache, default_dtype
from gpt2_jax.inputs import concrete
from gpt2_jax.model import GPT2, stored
from pallas_kernels.backend import Preferred, choose
from pallas_kernels.decode_step import Layer, Stack, Step, Tables, decode_step, weights
from pallas_kernels.decode_step.kernel import unsupported
from pallas_kernels.packed import Int8Matrix

TIMED_OUT = (
    "the persistent decode kernel timed out: its blocks could not all run at once. Give this process a whole GPU,"
    " with no MPS limit and no other stream busy, or load the model with backend='reference'"
)


class _Kept(NamedTuple):
    sources: list[weakref.ref[jax.Array]]
    scales: tuple[float, ...]
    stack: Stack


# By the id of a model's first array. An entry goes as soon as any array that it was copied from does.
_kept: dict[int, _Kept] = {}
_stack = jax.jit(weights.stack, static_argnames="attention_scales")


def stack_for(model: GPT2, rows: int, cache: KVCache | None) -> Stack | None:
    """The stacked parameters, if the kernel is the way to step `rows` rows with a cache of this one's dtype.

    Outside jit they are copied once, and kept for as long as the model has the very same arrays. JAX's arrays never
    change, so the copy cannot be stale. Inside jit, copying them is part of the program.
    """
    config, tables = model.config, _tables(model)
    obstacle = unsupported(tables, (config.n_layer, rows, config.n_head, 0, config.head_dim), model.dtype)
    if config.mlp_width != weights.EXPANSION * config.n_embd:
        obstacle = f"the persistent kernel needs an MLP {weights.EXPANSION} times as wide as the model"
    if not config.has_tanh_gelu:
        obstacle = f"the persistent kernel needs the tanh GELU, not {config.activation_function}"
    if (cache_dtype := default_dtype(model) if cache is None else cache.dtype) != model.dtype:
        obstacle = f"the persistent kernel needs a {model.dtype.name} cache, not {cache_dtype.name}"
    if choose("decode_step", Preferred(model.backend), unsupported=obstacle).is_reference:
        return None

    parameters = [_layer(block) for block in model.h], _affine(model.ln_f)
    head = tables.head if isinstance(tables.head, Int8Matrix) else None
    arrays, scales = jax.tree.leaves((parameters, head)), tuple(map(config.attention_scale, range(config.n_layer)))
    key = id(arrays[0])
    kept = _kept.get(key)
    if kept and kept.scales == scales and all(ref() is now for ref, now in zip(kept.sources, arrays, strict=True)):
        return kept.stack
    stack = _stack(*parameters, attention_scales=scales, head=head)
    if concrete(stack) and all(isinstance(array, jax.Array) for array in arrays):  # NumPy's can change in place
        _kept[key] = _Kept([weakref.ref(array, lambda _: _kept.pop(key, None)) for array in arrays], scales, stack)
    return stack


def step(model: GPT2, stack: Stack, token: jax.Array, cache: KVCache) -> Step:
    return decode_step(
        *(stack, _tables(model), token, cast(jax.Array, cache.keys), cast(jax.Array, cache.values), cache.next_slots()),
        vocab_size=model.config.vocab_size,
        window=model.window,
        epsilon=model.config.layer_norm_epsilon,
        backend=model.backend,
    )


def _tables(model: GPT2) -> Tables:
    return Tables(stored(model.wte), model.wpe[...], model.stored_head)


def _affine(module: Any) -> weights.Affine:
    """`stored`, by the raw values: those are read a hundred times as fast, and this runs on every call."""
    pair = module.weight, module.bias
    return jax.tree.map(nnx.Variable.get_raw_value, pair, is_leaf=lambda node: isinstance(node, nnx.Variable))


def _layer(block: Any) -> Layer:
    modules = block.ln_1, block.attn.c_attn, block.attn.c_proj, block.ln_2, block.mlp.c_fc, block.mlp.c_proj
    return Layer(*map(_affine, modules))
