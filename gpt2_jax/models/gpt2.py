"""GPT-2 as a Flax NNX module. Parameters have their checkpoint names, but matrices are [out, in].

Every use of the model runs `GPT2.forward`: scoring, training, calibration, prefill and decoding.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from flax import nnx

import pallas_kernels as ops
from gpt2_jax.models import dtypes
from gpt2_jax.models.config import GPT2Config
from gpt2_jax.models.dropout import NO_DROPOUT, Dropout
from gpt2_jax.models.hooks import NO_HOOKS, Hooks
from gpt2_jax.models.layers import (
    ACTIVATIONS,
    Activation,
    LayerNorm,
    Linear,
    Stock,
    add_branch,
    is_stock,
    normalize,
    project,
    stored,
)
from gpt2_jax.models.model import Attend, Model
from pallas_kernels.common.backend import Preferred

type LayerAttend = Callable[[jax.Array, float], jax.Array]  # an `Attend` that knows its layer


class Attention(Stock):
    """Projects x to each head's query, key and value, lets `attend` mix the tokens, and projects the heads back."""

    def __init__(self, c_attn: Linear, c_proj: Linear, head_dim: int, scale: float) -> None:
        self.c_attn, self.c_proj, self.head_dim, self.scale = c_attn, c_proj, head_dim, scale

    def __call__(
        self, x: jax.Array, attend: LayerAttend, *, hooks: Hooks = NO_HOOKS, residual: jax.Array | None = None
    ) -> jax.Array:
        heads = hooks("heads", attend(self.qkv(x), self.scale))
        return project(self.c_proj, heads.reshape(*x.shape[:2], -1), residual)

    def qkv(self, x: jax.Array) -> jax.Array:
        """[B, T, width] -> [B, T, all heads, dim]: the queries' heads, then the keys', then the values'."""
        return self.c_attn(x).reshape(*x.shape[:2], -1, self.head_dim)


class MLP(Stock):
    """c_proj(activation(c_fc(x))), on each token alone."""

    def __init__(self, c_fc: Linear, c_proj: Linear, activation: Activation) -> None:
        self.c_fc, self.c_proj, self.activation = c_fc, c_proj, activation

    def __call__(self, x: jax.Array, *, hooks: Hooks = NO_HOOKS, residual: jax.Array | None = None) -> jax.Array:
        up, down = self.c_fc, self.c_proj
        if residual is not None and is_stock(up, down) and self.has_tanh_gelu and "hidden" not in hooks:
            # The same as one op, with the GELU inside a matmul both forwards and backwards.
            return ops.mlp(x.astype(up.dtype), up.arrays, down.arrays, residual=residual, backend=Preferred(up.backend))
        hidden = self.activation(up(x).astype(jnp.float32))
        return project(down, hooks("hidden", hidden), residual)

    @property
    def has_tanh_gelu(self) -> bool:
        return self.activation is ACTIVATIONS["gelu_new"]


class Block(Stock):
    """x + attn(ln_1(x)), then x + mlp(ln_2(x)). x is the residual stream, float32 [B, T, width]."""

    def __init__(self, ln_1: nnx.Module, attn: nnx.Module, ln_2: nnx.Module, mlp: nnx.Module) -> None:
        self.ln_1, self.attn, self.ln_2, self.mlp = ln_1, attn, ln_2, mlp

    def __call__(
        self, x: jax.Array, attend: LayerAttend, *, hooks: Hooks = NO_HOOKS, dropout: Dropout = NO_DROPOUT
    ) -> jax.Array:
        normed, x = normalize(self.ln_1, x)
        x = add_branch(x, self.attn, normed, attend, hooks=hooks.within("attn"), dropout=dropout.at(0))
        normed, x = normalize(self.ln_2, x)
        return add_branch(x, self.mlp, normed, hooks=hooks.within("mlp"), dropout=dropout.at(1))


class GPT2(Model):
    """A decoder-only transformer with learned positions, pre-norm blocks and a head tied to the embedding.

    `GPT2(config, rngs=nnx.Rngs(0))` has random weights. `Model` lists the other arguments.
    """

    config: GPT2Config

    def build(self, config: GPT2Config, rngs: nnx.Rngs) -> None:
        width, hidden, std = config.n_embd, config.intermediate_size, config.initializer_range
        # The paper shrinks the 2 * n_layer projections that add into the residual stream.
        residual_std = std * (2 * config.n_layer) ** -0.5
        linear = functools.partial(Linear, dtype=self.dtype, backend=self.backend, rngs=rngs)
        norm = functools.partial(LayerNorm, width, config.layer_norm_epsilon, backend=self.backend)

        def block(layer: int) -> Block:
            projections = linear(width, 3 * width, std), linear(width, width, residual_std)
            attn = Attention(*projections, config.head_dim, config.attention_scale(layer))
            projections = linear(width, hidden, std), linear(hidden, width, residual_std)
            mlp = MLP(*projections, ACTIVATIONS[config.activation_function])
            return Block(norm(self.dtype), attn, norm(self.dtype), mlp)

        self.wte = self.new_table(config.padded_vocab_size, rngs)
        self.wpe = self.new_table(config.n_positions, rngs)
        self.h = nnx.List([block(layer) for layer in range(config.n_layer)])
        self.ln_f = norm(dtypes.embedding_dtype(self.dtype))

    def forward(
        self,
        inputs: jax.Array,
        positions: jax.Array,
        attend: Attend,
        dropout: Dropout = NO_DROPOUT,
        remat: bool = False,
    ) -> jax.Array:
        x = self.embed(inputs, positions, stored(self.wpe))
        return run_blocks(self, x, positions, attend, dropout, remat)


def run_blocks(
    model: Model, x: jax.Array, positions: jax.Array, attend: Attend, dropout: Dropout, remat: bool
) -> jax.Array:
    """The embeddings [B, T, width] -> each block in turn -> the last norm."""
    hooks = Hooks(model.hooks, positions)
    x = dropout.at(0)(hooks("embed", x))
    for layer, block in enumerate(model.h):
        name, own_attend = f"h.{layer}", functools.partial(attend, layer)
        run = functools.partial(block, hooks=hooks.within(name), dropout=dropout.at(1 + layer))
        x = hooks(name, (jax.checkpoint(run, static_argnums=1) if remat else run)(x, own_attend))
    x = hooks("ln_f", model.ln_f(x))
    hooks.check_reached()
    return model.for_head(x)
