"""Runs a model against a cache: many tokens at once (prefill), or one a row (a decode step).

This is the one place that chooses between the model's modules and the persistent decode kernel. That kernel restates
the block, so it runs only for a model that is stock in every way.
"""

import contextlib
import dataclasses
import functools
import itertools
import logging
import operator
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.extend.core import set_current_trace
from jax.typing import ArrayLike

import pallas_kernels as ops
from gpt2_jax import description
from gpt2_jax.cache import KVCache
from gpt2_jax.devices import platform
from gpt2_jax.models import Config, Model, differences, has_adapter, merged
from gpt2_jax.models.inputs import concrete, token_batch
from gpt2_jax.quantize import QuantizationConfig
from pallas_kernels.common.backend import Preferred, choose, on_hopper
from pallas_kernels.common.mosaic import WGMMA_ROWS
from pallas_kernels.common.quantized import Int8Matrix
from pallas_kernels.ops import decode_step as persistent

# A longer prompt is read this many tokens at a time, which bounds the memory for its activations.
PREFILL_CHUNK = {"cpu": 1024, "accelerator": 4096}
# The persistent kernel gives a head's keys to one or two workers. Op by op, a long row's are shared among all.
_LONGEST_PERSISTENT = 2048
_TIMED_OUT = "the persistent decode kernel timed out, since its blocks could not all run at once"


class Prediction(NamedTuple):
    """What the model says of each row's next token. XLA computes only the fields that are used."""

    logits: jax.Array  # [B, vocab_size]
    normaliser: jax.Array  # [B]: their log-sum-exp
    best: jax.Array  # [B]: the first id with the largest logit
    best_logprob: jax.Array  # [B]
    padded: jax.Array | None = None  # [B, padded_vocab_size], if `logits` and `normaliser` are made from that

    @property
    def logprobs(self) -> jax.Array:
        return self.logits - self.normaliser[:, None]

    @classmethod
    def from_logits(cls, logits: jax.Array) -> "Prediction":
        normaliser = jax.nn.logsumexp(logits, axis=1)
        return cls(logits, normaliser, jax.lax.argmax(logits, 1, jnp.int32), logits.max(1) - normaliser)

    @classmethod
    def from_hidden(cls, model: Model, hidden: jax.Array) -> "Prediction":
        if not model.has_stock_head:
            return cls.from_logits(model.logits(hidden))
        padded, vocab_size, backend = model.padded_logits(hidden), model.config.vocab_size, Preferred(model.backend)
        prediction = cls.from_logits(padded[:, :vocab_size])._replace(padded=padded)
        if isinstance(model.stored_head, Int8Matrix):  # `greedy_token` writes no logits, but it needs floats
            return prediction
        best, logprob = ops.greedy_token(hidden, model.head, vocab_size=vocab_size, backend=backend)
        return prediction._replace(best=best, best_logprob=logprob)


type Predict = Callable[[], Prediction]  # Calling it runs the head, so a branch of a program can have its own.


@dataclasses.dataclass(frozen=True, eq=False)
class _Structure:
    """All of a model but its arrays. Equal ones are the same object, so jit need not compare them on each call."""

    tree: Any
    config: Config
    backend: str


_structure = functools.lru_cache(maxsize=256)(_Structure)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Runner:
    """A model as a plain tuple, to pass into jit: flattening an NNX module takes longer than several GPU steps."""

    arrays: tuple[Any, ...]
    structure: _Structure = dataclasses.field(metadata={"static": True})
    stack: persistent.Stack | None = None  # the small parameters, if the persistent kernel is what decodes

    @classmethod
    def of(cls, model: Model) -> "Runner":
        """The model as it is now. It decodes op by op."""
        return snapshot(model).runner

    @classmethod
    def for_decoding(cls, model: Model, rows: int, cache: KVCache | None = None, length: int = 0) -> "Runner":
        """The fastest way to step `rows` rows of up to `length` tokens, with a cache of this one's dtype."""
        return snapshot(model).for_decoding(rows, length, None if cache is None else cache.dtype)

    @property
    def model(self) -> Model:
        return jax.tree.unflatten(self.structure.tree, self.arrays)

    @property
    def config(self) -> Config:
        return self.structure.config

    @property
    def backend(self) -> str:
        return self.structure.backend

    @property
    def is_persistent(self) -> bool:
        return self.stack is not None

    def prefill(
        self, inputs: jax.Array, cache: KVCache, lengths: jax.Array, *, empty: bool = False, all_logits: bool = False
    ) -> tuple[jax.Array, KVCache]:
        """The public `prefill`, without its checks or its jit. `empty` promises an empty cache, which is not read."""
        model, chunk = self.model, PREFILL_CHUNK[platform()]
        if inputs.shape[1] > chunk:
            hidden, cache = _prefill_in_chunks(model, inputs, cache, lengths, chunk)
        else:
            hidden, cache = cache.prefill(model, inputs, lengths, empty=empty)
        if not all_logits:
            hidden = jnp.take_along_axis(hidden, lengths[:, None, None] - 1, axis=1)
        valid = (lengths > 0) & (cache.lengths <= cache.max_length)
        hidden = jnp.where(valid[:, None, None], hidden, jnp.nan)
        return model.logits(hidden if all_logits else hidden[:, 0]), cache

    def decode(
        self, token: jax.Array, cache: KVCache, live: Any = None, like: persistent.Loop | None = None
    ) -> tuple[Predict, Any, KVCache]:
        """The public `decode_step`, without its checks or its jit. If the flag is set, it timed out: all is garbage.

        The rows outside the mask `live` [B] may be skipped, and their predictions are then garbage too. A program that
        also has a `kernel_loop` compiles only one kernel, if it says that this step is `like` that loop.
        """
        if self.stack is None:
            if live is not None and cache.page_table is not None:
                cache = cache.only(live)
            hidden, cache = cache.decode(self.model, token, _row_multiple(self.model, len(token)))
            return functools.partial(Prediction.from_hidden, self.model, hidden), False, cache
        limits = jnp.ones_like(cache.lengths) if live is None else live.astype(jnp.int32)
        if like is None:
            loop = persistent.Loop.one_step(limits)
        else:
            loop = like._replace(limits=limits, temperature=jax.tree.map(lambda hot: 0 * hot, like.temperature))
        step = self.kernel_loop(token, cache, loop)
        prediction = Prediction(step.logits, step.normaliser, step.token[:, 0], step.logprob[:, 0])
        return lambda: prediction, step.timed_out, cache.holding(step.keys, step.values, cache.lengths + 1)

    def kernel_loop(
        self, token: jax.Array, cache: KVCache, loop: persistent.Loop, chooses: bool = True
    ) -> persistent.Step:
        """Steps that the persistent kernel takes in one launch."""
        assert self.stack is not None
        model = self.model
        return ops.decode_step(
            *(description.matrices(model), self.stack, token, cache.keys, cache.values, cache.lengths),
            block=description.block(model),
            dtype=model.dtype,
            vocab_size=model.config.vocab_size,
            page_table=cache.page_table,
            window=model.attention_window,
            epsilon=model.ln_f.epsilon,
            **description.rope(model),
            loop=loop._replace(limits=jnp.minimum(loop.limits, cache.max_length - cache.lengths)),
            chooses=chooses,
            backend=Preferred(model.backend),  # A CPU's pages are too small for the interpreted kernel.
        )


def prefill(
    model: Model,
    tokens: ArrayLike | None = None,
    cache: KVCache | None = None,
    lengths: ArrayLike | None = None,
    *,
    inputs_embeds: ArrayLike | None = None,
    all_logits: bool = False,
    donate: bool = False,
) -> tuple[jax.Array, KVCache]:
    """Appends tokens [B, T], or `inputs_embeds` [B, T, width], right-padded to `lengths`, to the cache.

    Returns the float32 logits [B, vocab_size] after each row's last token, or with `all_logits` [B, T, vocab_size], and
    the longer cache. With `donate`, the cache is updated in place and the one passed in is gone. Inside a caller's jit
    nothing can raise, so an id outside the vocabulary or a full cache gives NaN logits for that row. So does a row of
    no tokens, anywhere.
    """
    inputs, lengths = token_batch(model.config, tokens, lengths, inputs_embeds)
    if not isinstance(cache, KVCache):
        raise ValueError(f"prefill needs a cache, such as KVCache.create(model, {len(inputs)}), got {cache!r}")
    cache.check_fits(model, len(inputs), lengths)
    return _PREFILL[donate](Runner.of(model), inputs, cache, lengths, all_logits=all_logits)


def decode_step(model: Model, token: ArrayLike, cache: KVCache, *, donate: bool = False) -> tuple[jax.Array, KVCache]:
    """Appends one token a row, token [B], to the cache. The rest is as in `prefill`."""
    ids = np.asarray(token) if concrete(token) else jnp.asarray(token)
    if ids.ndim != 1:
        raise ValueError(f"token must have shape [batch], one id for each row, got {ids.shape}")
    tokens, _ = token_batch(model.config, ids[:, None], None)
    cache.check_fits(model, len(tokens), 1)
    longest = int(np.max(np.asarray(cache.lengths))) if concrete(cache.lengths) else cache.max_length
    runner = Runner.for_decoding(model, len(tokens), cache, longest)
    logits, timed_out, cache = _STEP[donate](runner, tokens[:, 0], cache)
    if runner.is_persistent and concrete(timed_out) and timed_out:
        raise timeout_error(model)
    return logits, cache


def timeout_error(model: Model) -> TimeoutError:
    """For a call that cannot run again, since it may have used up its cache. Later calls go op by op."""
    snapshot(model).timed_out = True
    return TimeoutError(f"{_TIMED_OUT}, as on a shared GPU: call again, and this model will decode op by op")


def _step(runner: Runner, token: jax.Array, cache: KVCache) -> tuple[jax.Array, Any, KVCache]:
    if not runner.is_persistent:
        predict, timed_out, cache = runner.decode(token, cache)
        return predict().logits, timed_out, cache
    step = runner.kernel_loop(token, cache, persistent.Loop.one_step(jnp.ones_like(cache.lengths)), chooses=False)
    cache = cache.holding(step.keys, step.values, cache.lengths + 1)
    return jnp.where(step.timed_out, jnp.nan, step.logits), step.timed_out, cache


_jit_prefill = functools.partial(jax.jit, Runner.prefill, static_argnames="all_logits")
_PREFILL = {False: _jit_prefill(), True: _jit_prefill(donate_argnames="cache")}
_STEP = {False: jax.jit(_step), True: jax.jit(_step, donate_argnames="cache")}


def _row_multiple(model: Model, rows: int) -> int:
    """The matmul kernels take rows in eights. Padding once saves launches in each layer, but a hook would see it."""
    uses_kernels = on_hopper() and rows > (8 if QuantizationConfig.of(model) else WGMMA_ROWS)
    return 8 if uses_kernels and rows % 8 and not differences(model) else 1


def _prefill_in_chunks(
    model: Model, inputs: jax.Array, cache: KVCache, lengths: jax.Array, chunk: int
) -> tuple[jax.Array, KVCache]:
    def read(cache: KVCache, part: tuple[jax.Array, jax.Array]) -> tuple[KVCache, jax.Array]:
        return cache.prefill(model, part[0], jnp.clip(lengths - part[1], 0, chunk))[::-1]

    batch, width, *rest = inputs.shape
    padded = jnp.pad(inputs, [(0, 0), (0, -width % chunk), *[(0, 0)] * len(rest)])
    parts = padded.reshape(batch, -1, chunk, *rest).swapaxes(0, 1)
    cache, hidden = jax.lax.scan(read, cache, (parts, jnp.arange(0, width, chunk)))
    return hidden.swapaxes(0, 1).reshape(batch, padded.shape[1], -1)[:, :width], cache


@jax.jit
def _stacked(runner: Runner) -> persistent.Stack:
    return description.stack(runner.model)


def _where_traced(arrays: Iterable[Any]) -> contextlib.AbstractContextManager[Any]:
    """Puts work on these arrays outside any loop that only closes over them. XLA would do it again at each turn."""
    traces = [array._trace for array in arrays if isinstance(array, jax.core.Tracer)]
    if any(trace is not traces[0] for trace in traces) or not jax.sharding.get_abstract_mesh().empty:
        return contextlib.nullcontext()
    return set_current_trace(traces[0])


class Snapshot:
    """A model as it was at one moment, and what has been worked out from it."""

    def __init__(self, model: Model, timed_out: bool) -> None:
        nodes = list(_mutable_nodes(model))
        self._variables = [node for node in nodes if isinstance(node, nnx.Variable)]
        self._containers = [node for node in nodes if not isinstance(node, nnx.Variable)]
        self._contents, self.timed_out = self._contents_now(), timed_out
        self._is_mutable = any(isinstance(array, np.ndarray) for array in jax.tree.leaves(model))  # JAX's never change
        if has_adapter(model) and concrete(model) and not QuantizationConfig.of(model):
            with jax.ensure_compile_time_eval():  # Merged once, an adapter costs a step nothing.
                model = merged(model)
        arrays, tree = jax.tree.flatten(model)
        self.runner = Runner(tuple(arrays), _structure(tree, model.config, model.backend))
        self._persistent: Runner | None = None
        self._obstacles: dict[tuple[int, np.dtype | None], str | None] = {}

    def is_current(self) -> bool:
        """Whether the model's attributes are still the very same objects."""
        now = self._contents_now()
        return not self._is_mutable and len(now) == len(self._contents) and all(map(operator.is_, now, self._contents))

    def for_decoding(self, rows: int, length: int, cache_dtype: np.dtype | None = None) -> Runner:
        if (rows, cache_dtype) not in self._obstacles:
            self._obstacles[rows, cache_dtype] = description.obstacle(self.runner.model, rows, cache_dtype)
        obstacle = _TIMED_OUT if self.timed_out else self._obstacles[rows, cache_dtype]
        if obstacle is None and length > _LONGEST_PERSISTENT:
            obstacle = f"the persistent kernel takes rows of up to {_LONGEST_PERSISTENT:,} tokens"
        if choose("decode_step", Preferred(self.runner.backend), unsupported=obstacle).is_reference:
            return self.runner
        if not concrete(self.runner):  # Stacking is then part of the caller's program.
            with _where_traced(self.runner.arrays):
                return dataclasses.replace(self.runner, stack=_stacked(self.runner))
        if self._persistent is None:
            with jax.ensure_compile_time_eval():
                self._persistent = dataclasses.replace(self.runner, stack=_stacked(self.runner))
        return self._persistent

    def give_up_persistent(self) -> None:
        """After a timeout, for work that will now be done again."""
        self.timed_out, self._persistent = True, None
        logging.getLogger("gpt2_jax").warning("%s: decoding op by op from now on, which is slower", _TIMED_OUT)

    def _contents_now(self) -> list[Any]:
        held = [*itertools.chain.from_iterable(self._containers)]
        return [*held, *map(type, held), *map(nnx.Variable.get_raw_value, self._variables)]


_snapshots = weakref.WeakKeyDictionary[Model, Snapshot]()


def snapshot(model: Model) -> Snapshot:
    """The same object for as long as the model stays unchanged, which takes microseconds to check."""
    if (last := _snapshots.get(model)) is None or not last.is_current():
        last = _snapshots[model] = Snapshot(model, last is not None and last.timed_out)
    return last


def _mutable_nodes(node: Any) -> Iterator[nnx.Variable | Iterable[Any]]:
    """Each variable in a pytree, and a live view of what each module, dict and list in it holds."""
    if isinstance(node, nnx.Variable):
        yield node
    elif not jax.tree_util.all_leaves([node]):
        yield (
            node
            if isinstance(node, list)
            else (node if isinstance(node, dict) else getattr(node, "__dict__", {})).values()
        )
        for child in jax.tree_util.flatten_one_level(node)[0]:
            yield from _mutable_nodes(child)
