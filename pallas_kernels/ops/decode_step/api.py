"""`decode_step`: its arguments are checked here, and the kernel or the reference chosen."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from pallas_kernels.common.backend import Backend, choose
from pallas_kernels.common.dispatch import dispatch
from pallas_kernels.common.quantized import QuantizedMatrix
from pallas_kernels.ops.decode_attention.api import as_index, as_page_table, checked_window
from pallas_kernels.ops.decode_attention.quantized import Cache
from pallas_kernels.ops.decode_step import kernel, reference
from pallas_kernels.ops.decode_step.reference import Rows, Step
from pallas_kernels.ops.decode_step.weights import Block, Matrices, Stack, bits_of
from pallas_kernels.ops.rope.api import cos_and_sin
from pallas_kernels.ops.sampling import noise


class Loop(NamedTuple):
    """Asks for several steps, each of which reads the token that the last one chose."""

    steps: int
    limits: jax.Array  # [B]: the most of them that each row takes. It also stops where its cache is full.
    eos: jax.Array  # [B, n]: a row takes only one more step after it chooses one of these
    temperature: jax.Array | None = None  # [B], to draw as `sample`'s kernel does. 0 or None is greedy.
    keys: jax.Array | None = None  # [B, steps], from `jax.random.key`, if there is a temperature
    spare_ids: int = 0  # at the vocabulary's end. They have logits, but are never chosen.

    @classmethod
    def one_step(cls, limits: jax.Array) -> "Loop":
        """Greedy, for the rows whose limit is 1."""
        return cls(1, limits, jnp.zeros((len(limits), 0), jnp.int32))


def decode_step(
    matrices: Matrices,
    stack: Stack,
    token: jax.Array,
    keys: Cache,
    values: Cache,
    lengths: jax.Array,
    *,
    block: Block,
    vocab_size: int,
    dtype: DTypeLike = jnp.float16,
    page_table: ArrayLike | None = None,
    window: int | None = None,
    epsilon: float = 1e-5,
    inverse_frequencies: ArrayLike | None = None,
    rope_scale: float = 1.0,
    loop: Loop | None = None,
    chooses: bool = True,
    backend: Backend = "auto",
) -> Step:
    """Embedding, every layer, the cache append, the final norm, the head and the choice of a token.

    Args:
      token: [B]. An id outside the vocabulary gives its row NaN logits.
      keys, values, lengths, page_table, window: as in `decode_attention`. A row's new token has position `lengths`.
        A row with no room for it gets NaN, and costs nothing if no later row has room.
      vocab_size: the rows of the embedding and the head that are real.
      dtype: what quantised matrices multiply in. Floats multiply in their own.
      inverse_frequencies: [dim / 2], to rotate the queries and keys as `rope` does, with `rope_scale` as its `scale`.
      chooses: False saves a barrier, and gives None for the normaliser, the token and its log-probability.

    Check `timed_out` in the result: it is how the kernel reports that its blocks could not all run at once.
    """
    token, lengths = as_index("token", token), as_index("lengths", lengths)
    table, first = None if page_table is None else as_page_table(page_table), matrices.layers[0]["qkv"]
    dtype = jnp.dtype(dtype if isinstance(first, QuantizedMatrix) else first.dtype)
    _check_weights(block, matrices, stack, vocab_size)
    _check_cache(block, len(matrices.layers), keys, values, dtype)
    _, pages, _, slots, dim = keys.shape
    batch, capacity = (pages, slots) if table is None else (len(table), table.shape[1] * slots)
    if not token.shape == lengths.shape == (batch,):
        raise ValueError(f"token {token.shape} and lengths {lengths.shape} must be ({batch},), one for each row")
    if inverse_frequencies is not None and jnp.shape(inverse_frequencies) != (dim // 2,):
        raise ValueError(f"inverse_frequencies must have shape ({dim // 2},), got {jnp.shape(inverse_frequencies)}")
    window = checked_window(window, capacity)
    room = (capacity if table is None else _paged_capacity(table, lengths, pages, slots, window)) - lengths
    steps, limits, eos, temperature, draw_keys, spare_ids = _checked(loop, batch, vocab_size)
    if steps > 1 and not chooses:
        raise ValueError("each step of a loop reads the token that the last one chose, so it needs chooses=True")
    positions = lengths + jnp.arange(steps)[:, None]
    rows = Rows(
        *(token, lengths, jnp.where(lengths < 0, 0, jnp.clip(jnp.minimum(limits, room), 0, steps)), eos, table),
        rotation=None if inverse_frequencies is None else cos_and_sin(positions, inverse_frequencies, rope_scale),
        temperature=None if temperature is None else jnp.where(temperature > 0, temperature, 0).astype(jnp.float32),
        seeds=None if draw_keys is None else noise.seed_from(list(jax.random.key_data(draw_keys).T)),
    )
    unsupported = kernel.unsupported(block, matrices, batch, dtype) or kernel.unsupported_cache(keys, table is not None)
    step: Step = dispatch(
        choose("decode_step", backend, unsupported=unsupported),
        kernel.decode_step,
        reference.decode_step,
        *(matrices, stack, rows, keys, values),
        steps=steps,
        chooses=chooses,
        block=block,
        dtype=dtype,
        vocab_size=vocab_size,
        spare_ids=spare_ids,
        window=window,
        epsilon=float(epsilon),
    )
    if not chooses:
        return step._replace(normaliser=None, token=None, logprob=None)
    return step if loop else step._replace(token=step.token[:, 0], logprob=step.logprob[:, 0])


def _checked(loop: Loop | None, batch: int, vocab_size: int) -> Loop:
    if loop is None:
        return Loop.one_step(jnp.ones(batch, jnp.int32))
    shapes = [getattr(array, "shape", None) for array in loop[1:-1]]
    wanted = [(batch,), (batch, loop.eos.shape[-1]), (batch,), (batch, loop.steps)]
    if loop.steps < 1 or shapes not in (wanted, [*wanted[:2], None, None]):
        raise ValueError(
            f"a loop needs 1 or more steps, and arrays of shapes {wanted}, or no temperature and keys: got {loop.steps}"
            f" and {shapes}"
        )
    if not 0 <= loop.spare_ids < vocab_size:
        raise ValueError(f"spare_ids must be from 0 to {vocab_size - 1}, got {loop.spare_ids}")
    return loop._replace(limits=as_index("limits", loop.limits), eos=as_index("eos", loop.eos))


def _paged_capacity(table: jax.Array, lengths: jax.Array, pages: int, size: int, window: int | None) -> jax.Array:
    """[B]: where the first page begins that a row would read or write, and that is not in the pool."""
    starts = size * jnp.arange(table.shape[1], dtype=jnp.int32)
    is_past = False if window is None else starts + size <= lengths[:, None] - window
    return jnp.where(is_past | (table >= 0) & (table < pages), size * table.shape[1], starts).min(1)


def _check_weights(block: Block, matrices: Matrices, stack: Stack, vocab_size: int) -> None:
    """The kernel reads every layer's matrices by their addresses alone, so each must be just like the first's."""
    for layer in matrices.layers:
        if (shapes := {name: tuple(matrix.shape) for name, matrix in layer.items()}) != block.shapes:
            raise ValueError(f"this block needs matrices of shapes {block.shapes}, got {shapes}")
    every = [matrix for layer in matrices.layers for matrix in layer.values()]
    if len({(bits_of(m), getattr(m, "dtype", None), getattr(m, "group_size", None)) for m in every}) > 1:
        raise ValueError("the layers' matrices must all have one dtype, or all be quantised alike")
    bits = bits_of(every[0])
    wanted = block.width, sum(rows for rows, _ in block.shapes.values()), len(matrices.layers), bits == 8, bits == 4
    layers = len(stack.numbers) - stack.start("attention_scales", 0)
    if (stack.size("norms"), stack.size("biases"), layers, stack.size("scales") > 0, stack.grids is not None) != wanted:
        raise ValueError("the stack was not made from these layers")
    tables, rows = [table.shape for table in matrices[1:] if table is not None], matrices.tokens.shape[0]
    if any(shape[1:] != (block.width,) for shape in tables) or not 0 < vocab_size <= min(rows, tables[-1][0]):
        raise ValueError(f"the tables must be {block.width} wide and cover {vocab_size} ids, got {tables}")


def _check_cache(block: Block, layers: int, keys: Cache, values: Cache, dtype: DTypeLike) -> None:
    if keys.shape != values.shape or keys.shape[::2] != (layers, block.kv_heads, block.dim) or len(keys.shape) != 5:
        raise ValueError(
            f"keys and values must be [{layers}, batch, {block.kv_heads}, capacity, {block.dim}], got {keys.shape} and"
            f" {values.shape}"
        )
    kinds = [getattr(cache, "bits", None) or cache.dtype for cache in (keys, values)]  # type: ignore[union-attr]
    if str(kinds[0]) != str(kinds[1]) or (isinstance(keys, jax.Array) and keys.dtype != dtype):
        raise ValueError(f"keys and values must be {dtype}, as the matrices are, or quantised alike, got {kinds}")
