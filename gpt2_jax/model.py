"""GPT-2 as a Flax NNX module. Parameters have their checkpoint names, but matrices are [out, in]."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import ArrayLike, DTypeLike

import pallas_kernels as ops
from gpt2_jax import dtypes
from gpt2_jax.config import GPT2Config
from gpt2_jax.dropout import NO_DROPOUT, Dropout
from gpt2_jax.inputs import positions_in_segments, token_batch
from pallas_kernels.backend import Preferred, check_name
from pallas_kernels.packed import Int8Matrix, dequantized

# One layer's attention: the fused projection [B, T, 3 * heads, dim] -> [B, T, heads, dim].
# The caller supplies it, so that the same blocks run with or without a cache.
type Attend = Callable[[jax.Array], jax.Array]

# GPT-2's own activation, the tanh GELU, is part of `ops.linear`. Some later checkpoints have one of these.
_OTHER_ACTIVATIONS: dict[str, Callable[[jax.Array], jax.Array]] = {
    "gelu": functools.partial(jax.nn.gelu, approximate=False),
    "relu": jax.nn.relu,
    "silu": jax.nn.silu,
    "swish": jax.nn.silu,
}


def _normal(rngs: nnx.Rngs, shape: tuple[int, int], std: float, dtype: DTypeLike) -> nnx.Param:
    return nnx.Param((jax.random.normal(rngs.params(), shape) * std).astype(dtype))


def stored(matrix: Any) -> Any:
    """The array in a parameter, or the `Int8Matrix` or `Int4Matrix` of arrays that quantising put in its place."""
    return jax.tree.map(lambda part: part[...], matrix, is_leaf=lambda node: isinstance(node, nnx.Variable))


class Linear(nnx.Module):
    def __init__(self, inputs: int, outputs: int, std: float, dtype: DTypeLike, backend: str, rngs: nnx.Rngs) -> None:
        self.weight = _normal(rngs, (outputs, inputs), std, dtype)
        self.bias = nnx.Param(jnp.zeros(outputs, jnp.float32))
        self.backend = Preferred(backend)

    def __call__(self, x: jax.Array, *, gelu: bool = False, residual: jax.Array | None = None) -> jax.Array:
        return ops.linear(x, *self.arrays, gelu=gelu, residual=residual, backend=self.backend)

    @property
    def arrays(self) -> tuple[Any, jax.Array]:
        return stored(self.weight), self.bias[...]


class LayerNorm(nnx.Module):
    """Reads the float32 residual stream, and writes the dtype that the next matrix is stored in."""

    def __init__(self, config: GPT2Config, out_dtype: DTypeLike, backend: str) -> None:
        self.weight = nnx.Param(jnp.ones(config.n_embd, jnp.float32))
        self.bias = nnx.Param(jnp.zeros(config.n_embd, jnp.float32))
        self.epsilon, self.out_dtype, self.backend = config.layer_norm_epsilon, out_dtype, backend

    def __call__(self, x: jax.Array, *, pass_through: bool = False) -> Any:
        options: dict[str, Any] = {"epsilon": self.epsilon, "out_dtype": self.out_dtype, "backend": self.backend}
        return ops.layer_norm(x, self.weight[...], self.bias[...], pass_through=pass_through, **options)


class Block(nnx.Module):
    """x + attention(norm(x)), then x + mlp(norm(x))."""

    def __init__(self, config: GPT2Config, dtype: DTypeLike, backend: str, rngs: nnx.Rngs) -> None:
        width, std = config.n_embd, config.initializer_range
        # The paper shrinks the 2 * n_layer projections that add into the residual stream.
        residual_std = std * (2 * config.n_layer) ** -0.5
        linear = functools.partial(Linear, dtype=dtype, backend=backend, rngs=rngs)
        self.head_dim = config.head_dim
        self.activation = None if config.has_tanh_gelu else _OTHER_ACTIVATIONS[config.activation_function]
        self.ln_1 = LayerNorm(config, dtype, backend)
        self.attn = nnx.Dict(c_attn=linear(width, 3 * width, std), c_proj=linear(width, width, residual_std))
        self.ln_2 = LayerNorm(config, dtype, backend)
        self.mlp = nnx.Dict(
            c_fc=linear(width, config.mlp_width, std), c_proj=linear(config.mlp_width, width, residual_std)
        )

    def __call__(self, x: jax.Array, attend: Attend, dropout: Dropout = NO_DROPOUT, *, fuse: bool = False) -> jax.Array:
        """With `fuse`, the MLP is one op, whose gradient is faster, and not a call of each `Linear`."""
        normed, x = self.ln_1(x, pass_through=True)
        qkv = self.attn.c_attn(normed)
        mixed = attend(qkv.reshape(*x.shape[:2], -1, self.head_dim))
        x = _add(x, self.attn.c_proj, mixed.reshape(x.shape), dropout.at(0))
        normed, x = self.ln_2(x, pass_through=True)
        up, down = self.mlp.c_fc, self.mlp.c_proj
        if fuse and self.activation is None:
            mlp = functools.partial(ops.mlp, up=up.arrays, down=down.arrays, backend=up.backend)
            return _add(x, mlp, normed, dropout.at(1))
        hidden = up(normed, gelu=self.activation is None)
        if self.activation:
            hidden = self.activation(hidden.astype(jnp.float32)).astype(hidden.dtype)
        return _add(x, down, hidden, dropout.at(1))


def _add(x: jax.Array, projection: Callable[..., jax.Array], branch: jax.Array, dropout: Dropout) -> jax.Array:
    """x + dropout(projection(branch)). With no dropout, the sum is part of the matmul."""
    return x + dropout(projection(branch)) if dropout.rate else projection(branch, residual=x)


class GPT2(nnx.Module):
    """A decoder-only transformer with learned positions, pre-norm blocks and a head tied to the embedding.

    Args:
      dtype: of the matrices. None is float16 on a GPU and in the interpreter, and otherwise float32.
      backend: binds attention and layer norm; the other ops use it where their kernel is the faster.
      window: local attention: each token sees itself and this many before it. None is all.
      cache_dtype: of the keys and values: a float, "int8" or "int4". None is `dtype`.
    """

    def __init__(
        self,
        config: GPT2Config,
        *,
        rngs: nnx.Rngs,
        dtype: DTypeLike | None = None,
        backend: str = "auto",
        window: int | None = None,
        cache_dtype: DTypeLike | None = None,
    ) -> None:
        check_name(backend)
        if window is not None and (type(window) is not int or not 0 <= window < 2**31):
            raise ValueError(f"window must be None or an integer from 0 to 2**31 - 1, got {window!r}")
        self.config, self.backend, self.window = config, backend, window
        self.dtype = dtypes.matmul_dtype(dtype, backend)
        self.cache_dtype = None if cache_dtype is None else dtypes.check_cache_dtype(cache_dtype)
        table_dtype = dtypes.embedding_dtype(self.dtype)

        def table(rows: int) -> nnx.Param:
            return _normal(rngs, (rows, config.n_embd), config.initializer_range, table_dtype)

        self.wte = table(config.padded_vocab_size)
        self.wpe = table(config.n_positions)
        self.h = nnx.List([Block(config, self.dtype, backend, rngs) for _ in range(config.n_layer)])
        self.ln_f = LayerNorm(config, table_dtype, backend)
        self.lm_head = None if config.tie_word_embeddings else table(config.padded_vocab_size)

    def __call__(self, tokens: ArrayLike, lengths: ArrayLike | None = None) -> jax.Array:
        """tokens [B, T], right-padded to `lengths` [B] -> float32 logits [B, T, vocab_size]."""
        return self.logits(self.hidden_states(tokens, lengths))

    def hidden_states(
        self,
        tokens: ArrayLike,
        lengths: ArrayLike | None = None,
        *,
        segment_ids: ArrayLike | None = None,
        dropout: Dropout = NO_DROPOUT,
        remat: bool = False,
    ) -> jax.Array:
        """tokens [B, T] -> the last norm's output [B, T, n_embd], which `head` turns into logits.

        Args:
          segment_ids: [B, T], a number for each document in a row. Each is read as if it were alone.
          dropout: on the embeddings, and on what each block adds to the residual stream.
          remat: a gradient keeps only each block's input, and computes the rest again.
        """
        tokens, lengths = token_batch(self.config, tokens, lengths)
        x = dropout.at(0)(self.embed(tokens, positions_in_segments(tokens, segment_ids), lengths))
        for layer, block in enumerate(self.h):
            attend = functools.partial(self.attend, layer, lengths=lengths, segment_ids=segment_ids)
            run = functools.partial(block, attend=attend, dropout=dropout.at(1 + layer), fuse=True)
            x = jax.checkpoint(run)(x) if remat else run(x)
        return self.ln_f(x)

    def transform(
        self, tokens: jax.Array, start: jax.Array, lengths: jax.Array, attend: Callable[[int, jax.Array], jax.Array]
    ) -> jax.Array:
        """Embeds tokens [B, T] from positions `start` [B] on, and runs the blocks with `attend(layer, qkv)`.

        Returns the float32 residual stream [B, T, n_embd].
        """
        x = self.embed(tokens, start[:, None] + jnp.arange(tokens.shape[1]), lengths)
        for layer, block in enumerate(self.h):
            x = block(x, functools.partial(attend, layer))
        return x

    def embed(self, tokens: jax.Array, positions: jax.Array, lengths: jax.Array) -> jax.Array:
        live = jnp.arange(tokens.shape[1]) < lengths[:, None]
        ids, positions = jnp.where(live, tokens, 0), jnp.where(live, positions, 0)
        table, rows = stored(self.wte), self.config.vocab_size
        if isinstance(table, Int8Matrix):
            (table, ids), rows = table.looked_up(ids, rows), ids.size
        return ops.embed(ids, positions, table, self.wpe[...], vocab_size=rows, backend=Preferred(self.backend))

    def attend(
        self, layer: int, qkv: jax.Array, *, lengths: jax.Array, segment_ids: ArrayLike | None = None
    ) -> jax.Array:
        """Causal self-attention among tokens that have nothing before them."""
        window, scale = (self.window, 0), self.config.attention_scale(layer)
        return ops.packed_attention(
            qkv, window=window, scale=scale, lengths=lengths, segment_ids=segment_ids, backend=self.backend
        )

    @property
    def head(self) -> jax.Array:
        """The output matrix [padded_vocab_size, n_embd], as floats. Rows from vocab_size on are padding."""
        return dequantized(self.stored_head, self.ln_f.out_dtype)

    @property
    def stored_head(self) -> Any:
        """The same, but an `Int8Matrix` if the model is quantised."""
        return stored(self.wte if self.lm_head is None else self.lm_head)

    def logits(self, hidden: jax.Array) -> jax.Array:
        """The last norm's output [..., n_embd] -> float32 logits [..., vocab_size]."""
        padded = ops.linear(hidden, self.stored_head, out_dtype=jnp.float32, backend=Preferred(self.backend))
        return padded[..., : self.config.vocab_size]
