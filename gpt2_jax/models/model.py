"""What every family has around its forward pass: checked inputs, attention with no cache, and the head."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import ArrayLike, DTypeLike

import pallas_kernels as ops
from gpt2_jax.checks import check_integer
from gpt2_jax.models import dtypes
from gpt2_jax.models.config import Config
from gpt2_jax.models.dropout import NO_DROPOUT, Dropout
from gpt2_jax.models.hooks import Hook
from gpt2_jax.models.inputs import positions_in_segments, token_batch, without_padding
from gpt2_jax.models.layers import in_dtype, normal, stored
from pallas_kernels.common.backend import Preferred, check_name
from pallas_kernels.common.quantized import Int8Matrix, Matrix, dequantized

# (layer, qkv [B, T, heads + 2 * kv_heads, dim], scale) -> [B, T, heads, dim]. The caller of the forward pass
# supplies it, so that the same blocks run with a cache and without one.
type Attend = Callable[[int, jax.Array, float], jax.Array]


class Model(nnx.Module):
    """The base of `GPT2` and `Llama`. A family makes its parameters in `build`, and runs them in `forward`.

    Args:
      dtype: of the matrices. None is float16 on a GPU and in the interpreter, and otherwise float32.
      backend: which kernels run. docs/backends.md has the choices.
      window: local attention: each token sees itself and this many before it. None is all.
      cache_dtype: of the keys and values: a float, "int8" or "int4". None is `dtype`.
    """

    wte: Any  # the token embedding, [padded_vocab_size, width]
    h: nnx.List  # the blocks
    ln_f: Any  # the last norm

    def __init__(
        self,
        config: Config,
        *,
        rngs: nnx.Rngs,
        dtype: DTypeLike | None = None,
        backend: str = "auto",
        window: int | None = None,
        cache_dtype: DTypeLike | None = None,
    ) -> None:
        check_name(backend)
        self.config, self.backend, self.dtype = config, backend, dtypes.matmul_dtype(dtype, backend)
        self.window = None if window is None else check_integer("window", window, 0, 2**31 - 1)
        self.cache_dtype = None if cache_dtype is None else dtypes.check_cache_dtype(cache_dtype)
        self.hooks: dict[str, tuple[Hook, ...]] = nnx.data({})
        self.build(config, rngs)
        self.lm_head = nnx.data(None if config.tie_word_embeddings else self.new_table(config.padded_vocab_size, rngs))

    def build(self, config: Any, rngs: nnx.Rngs) -> None:
        raise NotImplementedError

    def forward(
        self,
        inputs: jax.Array,
        positions: jax.Array,
        attend: Attend,
        dropout: Dropout = NO_DROPOUT,
        remat: bool = False,
    ) -> jax.Array:
        """Ids [B, T], or embeddings [B, T, width], at positions [B, T] -> the last norm's output [B, T, width]."""
        raise NotImplementedError

    def __call__(
        self, tokens: ArrayLike | None = None, lengths: ArrayLike | None = None, inputs_embeds: ArrayLike | None = None
    ) -> jax.Array:
        """tokens [B, T], right-padded to `lengths` [B] -> float32 logits [B, T, vocab_size].

        `inputs_embeds` [B, T, width] may stand in for the tokens' embeddings.
        """
        return self.logits(self.hidden_states(tokens, lengths, inputs_embeds))

    def hidden_states(
        self,
        tokens: ArrayLike | None = None,
        lengths: ArrayLike | None = None,
        inputs_embeds: ArrayLike | None = None,
        *,
        segment_ids: ArrayLike | None = None,
        dropout: Dropout = NO_DROPOUT,
        remat: bool = False,
    ) -> jax.Array:
        """The last norm's output [B, T, width], which `logits` takes.

        Args:
          segment_ids: [B, T], a number for each document in a row. Each is read as if it were alone.
          dropout: on the embeddings, and on what each block adds to the residual stream.
          remat: a gradient keeps only each block's input, and computes the rest again.
        """
        inputs, lengths = token_batch(self.config, tokens, lengths, inputs_embeds)
        positions = positions_in_segments(inputs.shape[:2], segment_ids)
        attend = functools.partial(self.attend, lengths=lengths, segment_ids=segment_ids)
        return self.forward(*without_padding(inputs, positions, lengths), attend, dropout, remat)

    def attend(
        self, layer: int, qkv: jax.Array, scale: float, *, lengths: jax.Array, segment_ids: ArrayLike | None = None
    ) -> jax.Array:
        """Causal self-attention among tokens that have nothing before them."""
        return ops.packed_attention(
            qkv.astype(self.dtype),
            kv_heads=self.config.num_key_value_heads,
            window=(self.attention_window, 0),
            scale=scale,
            lengths=lengths,
            segment_ids=segment_ids,
            backend=self.backend,
        )

    def split_heads(self, qkv: jax.Array) -> list[jax.Array]:
        """[B, T, heads + 2 * kv_heads, dim] -> q, k and v."""
        kv_heads = self.config.num_key_value_heads
        return jnp.split(qkv, [qkv.shape[2] - 2 * kv_heads, qkv.shape[2] - kv_heads], axis=2)

    @property
    def attention_window(self) -> int | None:
        """How many earlier tokens a token sees. None is all."""
        return self.window

    def new_table(self, rows: int, rngs: nnx.Rngs) -> nnx.Param:
        shape = rows, self.config.hidden_size
        return normal(rngs, shape, self.config.initializer_range, dtypes.embedding_dtype(self.dtype))

    def embed(self, inputs: jax.Array, positions: jax.Array, position_table: jax.Array | None = None) -> jax.Array:
        """The float32 embedding of each id, or each embedding as it was given, plus its position's row of a table."""
        if inputs.ndim == 3:
            return inputs if position_table is None else inputs + position_table[positions]
        table, rows = stored(self.wte), self.config.vocab_size
        if isinstance(table, Int8Matrix):
            (table, inputs), rows = table.looked_up(inputs, rows), inputs.size
        return ops.embed(
            inputs,
            None if position_table is None else positions,
            table,
            position_table,
            vocab_size=rows,
            backend=Preferred(self.backend),
        )

    @property
    def stored_head(self) -> Matrix:
        """The output matrix [padded_vocab_size, width]. Rows from vocab_size on are padding."""
        return in_dtype(self.wte if self.lm_head is None else self.lm_head, dtypes.embedding_dtype(self.dtype))

    @property
    def head(self) -> jax.Array:
        """The same, as floats even if the model is quantised."""
        return dequantized(self.stored_head, dtypes.embedding_dtype(self.dtype))

    def for_head(self, hidden: ArrayLike) -> jax.Array:
        """In the dtype that the head is multiplied in, which a replaced norm need not give."""
        return jnp.asarray(hidden, dtypes.embedding_dtype(self.dtype))

    def logits(self, hidden: ArrayLike) -> jax.Array:
        """The last norm's output [..., width] -> float32 logits [..., vocab_size]."""
        return self.padded_logits(hidden)[..., : self.config.vocab_size]

    def padded_logits(self, hidden: ArrayLike) -> jax.Array:
        """The same, with a column for each of the head's padding rows too. Cutting those off takes a copy."""
        backend = Preferred(self.backend)
        return ops.linear(self.for_head(hidden), self.stored_head, out_dtype=jnp.float32, backend=backend)

    @property
    def has_stock_head(self) -> bool:
        """False for a subclass with logits of its own, which a kernel that multiplies by `head` would miss."""
        return type(self).logits is Model.logits and type(self).padded_logits is Model.padded_logits

    def token_logprobs(
        self, hidden: jax.Array, targets: jax.Array, temperature: jax.Array | None = None
    ) -> tuple[jax.Array, jax.Array]:
        """The last norm's output [B, T, width] -> `ops.token_logprobs` of targets [B, T], from this model's logits."""
        if self.has_stock_head:  # It has no bias, so dividing its input divides the logits.
            operands = self.for_head(hidden if temperature is None else hidden / temperature), self.head, targets
            return ops.token_logprobs(*operands, vocab_size=self.config.vocab_size, backend=Preferred(self.backend))

        @jax.checkpoint  # or a gradient would keep all the logits
        def one_position(position: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
            logits = self.logits(position[0][None])[0]
            logprobs = jax.nn.log_softmax(logits if temperature is None else logits / temperature)
            picked = logprobs.at[position[1]].get(mode="fill", wrap_negative_indices=False)
            return picked, picked == logprobs.max()

        logprobs, is_greedy = jax.lax.map(
            one_position, (jax.lax.collapse(hidden, 0, 2), targets.ravel()), batch_size=min(targets.size, 256)
        )
        return logprobs.reshape(targets.shape), is_greedy.reshape(targets.shape)

    def unembed(self, hidden: ArrayLike) -> jax.Array:
        """The residual stream at any depth [..., width] -> the logits that the last norm and the head make of it."""
        return self.logits(self.ln_f(jnp.asarray(hidden, jnp.float32)))


def not_finite(model: Model) -> FloatingPointError:
    """The error to raise when the model's output is NaN or infinite. Finding the cause reads every weight."""
    for path, array in jax.tree.leaves_with_path(model):
        if not jnp.isfinite(array).all():
            name = jax.tree_util.keystr(path, simple=True, separator=".").removesuffix(".value")
            return FloatingPointError(
                f"the model's output is not finite, because {name} holds NaN or infinity: use weights from before it"
                " went wrong, or dtype='float32' if they are too large for float16"
            )
    if model.dtype == jnp.float16:
        return FloatingPointError(
            "the model's output is not finite, though its weights are: an activation most likely overflowed float16."
            " Use dtype='bfloat16' or dtype='float32' (--dtype)"
        )
    return FloatingPointError(
        "the model's output is not finite, though its weights are: check its hooks, replaced modules and inputs, and"
        " look for huge weights"
    )
