"""The Llama family: Llama, Mistral, Qwen2, Qwen3 and GLM.

It has GPT-2's blocks and attribute names, with four changes: RMS norm, rotary positions in place of learned ones, fewer
heads for keys and values than for queries, and a gated MLP.
"""

import functools

import jax
import jax.numpy as jnp
from flax import nnx

import pallas_kernels as ops
from gpt2_jax.models import dtypes
from gpt2_jax.models.config import LlamaConfig
from gpt2_jax.models.dropout import NO_DROPOUT, Dropout
from gpt2_jax.models.gpt2 import Attention, Block, run_blocks
from gpt2_jax.models.hooks import NO_HOOKS, Hooks
from gpt2_jax.models.layers import ACTIVATIONS, Activation, Linear, RMSNorm, Stock, is_stock, project
from gpt2_jax.models.model import Attend, Model
from pallas_kernels.common.backend import Preferred


class QKNormAttention(Attention):
    """Qwen3's: each query and key is normalised before it is rotated."""

    def __init__(self, c_attn: Linear, c_proj: Linear, q_norm: RMSNorm, k_norm: RMSNorm, config: LlamaConfig) -> None:
        super().__init__(c_attn, c_proj, config.head_dim, config.head_dim**-0.5)
        self.q_norm, self.k_norm, self.kv_heads = q_norm, k_norm, config.num_key_value_heads

    def qkv(self, x: jax.Array) -> jax.Array:
        qkv, count = super().qkv(x), self.kv_heads
        q, k, v = qkv[:, :, : -2 * count], qkv[:, :, -2 * count : -count], qkv[:, :, -count:]
        return jnp.concatenate([self.q_norm(q), self.k_norm(k), v], axis=2)


class GatedMLP(Stock):
    """c_proj(activation(gate) * up), where `c_fc` gives the gate and then up."""

    def __init__(self, c_fc: Linear, c_proj: Linear, activation: Activation) -> None:
        self.c_fc, self.c_proj, self.activation = c_fc, c_proj, activation

    def __call__(self, x: jax.Array, *, hooks: Hooks = NO_HOOKS, residual: jax.Array | None = None) -> jax.Array:
        if is_stock(self.c_fc) and self.activation is ACTIVATIONS["silu"]:
            hidden = self.c_fc(x, gate="silu")  # the same, inside the matmul
        else:
            gate, up = jnp.split(self.c_fc(x).astype(jnp.float32), 2, axis=-1)
            hidden = self.activation(gate) * up
        return project(self.c_proj, hooks("hidden", hidden), residual)


class Llama(Model):
    """`Llama(config, rngs=nnx.Rngs(0))` has random weights. `Model` lists the other arguments."""

    config: LlamaConfig

    def build(self, config: LlamaConfig, rngs: nnx.Rngs) -> None:
        width, hidden, dim = config.hidden_size, config.intermediate_size, config.head_dim
        heads, kv_heads = config.num_attention_heads, config.num_key_value_heads
        linear = functools.partial(
            Linear, std=config.initializer_range, dtype=self.dtype, backend=self.backend, rngs=rngs
        )
        norm = functools.partial(RMSNorm, epsilon=config.rms_norm_eps, dtype=self.dtype, backend=self.backend)

        def attention() -> Attention:
            c_attn = linear(width, (heads + 2 * kv_heads) * dim, bias=config.has_qkv_bias)
            c_proj = linear(heads * dim, width, bias=config.has_output_bias)
            if config.model_type == "qwen3":
                return QKNormAttention(c_attn, c_proj, norm(dim), norm(dim), config)
            return Attention(c_attn, c_proj, dim, dim**-0.5)

        def mlp() -> GatedMLP:
            c_fc, c_proj = linear(width, 2 * hidden, bias=config.mlp_bias), linear(hidden, width, bias=config.mlp_bias)
            return GatedMLP(c_fc, c_proj, ACTIVATIONS[config.hidden_act])

        self.wte = self.new_table(config.padded_vocab_size, rngs)
        self.h = nnx.List(
            [Block(norm(width), attention(), norm(width), mlp()) for _ in range(config.num_hidden_layers)]
        )
        self.ln_f = norm(width, dtype=dtypes.embedding_dtype(self.dtype))

    def forward(
        self,
        inputs: jax.Array,
        positions: jax.Array,
        attend: Attend,
        dropout: Dropout = NO_DROPOUT,
        remat: bool = False,
    ) -> jax.Array:
        def rotate_and_attend(layer: int, qkv: jax.Array, scale: float) -> jax.Array:
            return attend(layer, self.rotate(qkv, positions), scale)

        return run_blocks(self, self.embed(inputs, positions), positions, rotate_and_attend, dropout, remat)

    def rotate(self, qkv: jax.Array, positions: jax.Array) -> jax.Array:
        """Turns the queries and keys by their positions, so that their products depend on the distance alone."""
        config, rope = self.config, self.config.rope_parameters
        return ops.rope(
            *(qkv, positions, rope.inverse_frequencies(config.head_dim)),
            interleaved=config.interleaves_rope,
            scale=rope.scale,
            heads=qkv.shape[2] - config.num_key_value_heads,
            backend=Preferred(self.backend),
        )

    @property
    def attention_window(self) -> int | None:
        own = self.config.sliding_window and self.config.sliding_window - 1
        return min((window for window in (self.window, own) if window is not None), default=None)
