"""The engine's two kinds of program: a prefill of some pages, and some decode steps. Both update the pool in place.

The pool holds each page's token ids beside its keys and values, and is all the state that the device keeps. A decode
launch leaves each row's newest token there, or PAD if the row ended. So the next launch can be queued before the host
has read this one.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from gpt2_jax import devices
from gpt2_jax.cache import KVCache, fill_pages, new_pages
from gpt2_jax.engine.batch import GREEDY, IN_POOL, PROCESS, RANK, SAMPLE, Batch
from gpt2_jax.engine.pages import SCRATCH
from gpt2_jax.engine.sizes import Chunk
from gpt2_jax.generation import loop, processors
from gpt2_jax.generation.loop import Choice, Output, Params, Rows
from gpt2_jax.generation.sampling import PAD, WARPERS, LogitsProcessor, Sampling
from gpt2_jax.generation.stops import FinishReason
from gpt2_jax.runner import Predict, Prediction, Runner
from pallas_kernels.ops.sampling.reference import is_filtered

_FEW_STEPS = 4  # Up to this many, a wait for the host after each costs less than a block of wasted steps.
# Makes a whole launch one CUDA graph. XLA would otherwise wait for the host at each loop's test and each branch.
_ONE_GRAPH = {
    "xla_gpu_enable_command_buffer": "FUSION,DYNAMIC_SLICE_FUSION,CUBLAS,CUBLASLT,CUDNN,CUSTOM_CALL,CONDITIONAL,WHILE"
}


class Pool(NamedTuple):
    keys: Any  # [layers, pages, kv_heads, page_size, dim]
    values: Any
    tokens: jax.Array  # [pages, page_size]
    logits: jax.Array  # [vocab_size], after the last chunk of prefill that `chooses`


@functools.partial(jax.jit, static_argnames=("pages", "page_size"))
def grown(runner: Runner, pool: Pool | None, pages: int, page_size: int) -> Pool:
    """A pool of this many pages, of which the first are `pool`'s."""
    tokens, logits = jnp.zeros((pages, page_size), jnp.int32), jnp.zeros(runner.config.vocab_size, jnp.float32)
    new = Pool(*new_pages(runner.model, pages, page_size), tokens, logits)
    return new if pool is None else jax.tree.map(lambda a, b: lax.dynamic_update_slice(a, b, (0,) * a.ndim), new, pool)


def prefill(
    runner: Runner, pool: Pool, packed: jax.Array, unused_ids: jax.Array | None, chunk: Chunk
) -> tuple[Pool, jax.Array, None]:
    """Each row of `pack_prefill`'s array fills one page.

    A chunk that `chooses` also gives the greedy token after its last page, as `decode` does for one step of one row.
    Any other makes no logits, so XLA drops what only they need. Its result is only there to be waited for.
    """
    (starts, lengths, places), (tokens, table) = packed[:, :3].T, jnp.split(packed[:, 3:], [chunk.width], axis=1)
    size = pool.tokens.shape[1]
    hidden, keys, values = fill_pages(runner.model, (pool.keys, pool.values), tokens, starts, lengths, table)
    ids = pool.tokens.at[_pages_at(table, starts[:, None] // size)[:, 0], : chunk.width].set(tokens)
    if not chunk.chooses:
        return Pool(keys, values, ids, pool.logits), jnp.zeros((1, 4), jnp.int32), None
    last = jnp.count_nonzero(lengths) - 1
    logits = runner.model.logits(hidden[last, lengths[last] - 1][None])[0]
    token = lax.argmax(logits if unused_ids is None else logits.at[unused_ids].set(-jnp.inf), 0, jnp.int32)
    logprob = logits[token] - jax.nn.logsumexp(logits)
    is_token = jnp.isfinite(logprob)
    reason = jnp.where(is_token, FinishReason.LENGTH.value, FinishReason.NOT_FINITE.value)
    ids = ids.at[jnp.divmod(places[last], size)].set(jnp.where(is_token, token, PAD))
    result = jnp.stack([is_token, reason, token, logprob.view(jnp.int32)])[None]
    return Pool(keys, values, ids, logits), result, None


class Static(NamedTuple):
    """What shapes a decode program, beside its arrays."""

    steps: int  # the most in a launch
    ranked: int  # the width of the top log-probabilities
    logits_processor: LogitsProcessor | None
    only_draws: bool = False  # one row's first token, from the pool's logits. With no model, that compiles sooner.


def decode(
    runner: Runner, pool: Pool, batch: Batch, unused_ids: jax.Array | None, static: Static
) -> tuple[Pool, jax.Array, Any]:
    """Runs each row's steps, or until it ends. `unused_ids` are never chosen.

    Returns the pool; int32 [B, 2 + 2 * steps], each row's count of tokens, its finish reason, the tokens and the bits
    of their log-probabilities; and the top ids and log-probabilities.
    """
    size, table, position = pool.tokens.shape[1], batch.page_table, batch.column("position")
    newest = _pages_at(table, position[:, None] // size)[:, 0], position % size
    # Prefill knows no EOS ids, so one that it chose is still there in place of PAD.
    left = jnp.where((pool.tokens[newest][:, None] == batch.eos).any(1), PAD, pool.tokens[newest])
    token = jnp.where(batch.column("token") == IN_POOL, left, batch.column("token"))
    ids, live = pool.tokens.at[newest].set(token), (token != PAD) & (batch.column("steps") > 0)
    history = processors.newest_first(ids[table].reshape(len(table), -1), position + 1, table.shape[1] * size)

    cache = KVCache(pool.keys, pool.values, position, history.shape[1], table).only(live)
    launch = _Launch(runner, batch, static, unused_ids, jnp.where(live[:, None], history, 0), cache.lengths, live)
    run = _run_persistent if runner.is_persistent else _run_op_by_op
    output, cache = (_draw(launch, pool.logits), cache) if static.only_draws else run(launch, cache)

    steps, step = batch.column("steps")[:, None], jnp.arange(static.steps)
    ended = ~live | (output.finish_reason != FinishReason.LENGTH)
    written, places = jnp.where((step == steps - 1) & ended[:, None], PAD, output.tokens), position[:, None] + 1 + step
    ids = ids.at[jnp.where(step < steps, _pages_at(table, places // size), SCRATCH), places % size].set(written)
    bits = lax.bitcast_convert_type(output.logprobs, jnp.int32)
    result = jnp.column_stack([output.lengths, output.finish_reason, output.tokens, bits])
    return Pool(cache.keys, cache.values, ids, pool.logits), result, (output.top_tokens, output.top_logprobs)


def _jit(function: Any, options: dict[str, Any], static: tuple[str, ...]) -> jax.stages.Wrapped:
    # This pass counts a full pool three times, though it is updated in place, and warns that memory will run out.
    options = options | {"xla_disable_hlo_passes": "rematerialization"}
    return jax.jit(function, donate_argnames="pool", static_argnames=static, compiler_options=options)


PREFILL = _jit(prefill, devices.NO_AUTOTUNING, ("chunk",))
# By whether the persistent kernel runs.
DECODE = {True: _jit(decode, devices.NO_AUTOTUNING, ("static",)), False: _jit(decode, _ONE_GRAPH, ("static",))}


@dataclasses.dataclass(frozen=True)
class _Launch:
    runner: Runner
    batch: Batch
    static: Static
    unused_ids: jax.Array | None
    history: jax.Array
    lengths: jax.Array  # [B]: the tokens in the cache
    live: jax.Array

    @property
    def need(self) -> jax.Array:
        return jnp.maximum(self.batch.column("need").max(), GREEDY if self.unused_ids is None else PROCESS)

    def params(self, need: int) -> Params:
        """With only the options that rows of this need have. The others are left out of the program."""
        batch, ranked = self.batch, self.static.ranked if need == RANK else None
        sampling = batch.sampling(
            need, suppress_tokens=self.unused_ids, logits_processor=self.static.logits_processor, top_logprobs=ranked
        )
        seeds = jnp.stack([batch.column(name) for name in ("seed_high", "seed_low", "prompt", "sample")], axis=1)
        generated, limit = batch.column("generated"), batch.column("steps") * self.live
        keys = loop.seeded_keys(seeds.astype(jnp.uint32), generated, self.static.steps)
        constraint = batch.lists.constraint if need >= PROCESS else None
        return Params(sampling, batch.eos, limit, self.lengths + 1, keys, None, generated, constraint)

    def rows(self, params: Params) -> Rows:
        return loop.empty_rows(self.runner.config, params, self.history, self.static.steps)


def _draw(launch: _Launch, logits: jax.Array) -> Output:
    params = launch.params(SAMPLE if launch.unused_ids is None else PROCESS)
    rows, prediction = launch.rows(params), Prediction.from_logits(logits[None])
    return loop.record(params, rows, loop.choose(params, rows, lambda: prediction, launch.runner.backend)).output


def _run_op_by_op(launch: _Launch, cache: KVCache) -> tuple[Output, KVCache]:
    """The model is in the program once, and each step branches after it."""
    runner, everything = launch.runner, launch.params(RANK)
    by_need = [launch.params(need) for need in (GREEDY, SAMPLE, PROCESS)]

    def choose(_: Params, rows: Rows, predict: Predict, backend: str) -> Choice:
        def branch(params: Params) -> Choice:
            prediction = predict()  # here, since the greedy head writes no logits
            state = processors.initial_state(params.sampling, history, runner.config.vocab_size, generated)
            choice = loop.choose(params, rows._replace(penalties=state), lambda: prediction, backend)
            top = blank
            if params is by_need[PROCESS]:
                top = lax.cond(
                    launch.need == RANK, lambda: loop.likeliest(everything, prediction.logprobs), lambda: blank
                )
            return Choice(choice.token, choice.logprob, launch.live & choice.allowed, *top)

        history, generated = rows.penalties.history, everything.generated + rows.output.lengths
        blank = jnp.zeros_like(rows.output.top_tokens[:, 0]), jnp.zeros_like(rows.output.top_logprobs[:, 0])
        return lax.switch(launch.need, [functools.partial(branch, params) for params in by_need])

    # The loop carries only the history. The branch with penalties works out the rest, so that the others do not pay.
    rows = launch.rows(everything)._replace(penalties=processors.PenaltyState(launch.history, None, None))
    rows, cache = loop.run(runner, everything, rows, cache, choose=choose, in_blocks=False)
    return rows.output, cache


def _run_persistent(launch: _Launch, cache: KVCache) -> tuple[Output, KVCache]:
    """The persistent kernel's step is too short to branch in, so each need has a loop of its own."""
    warped, processed, everything = (launch.params(need) for need in (SAMPLE, PROCESS, RANK))
    unused = jnp.zeros(0, jnp.int32) if launch.unused_ids is None else launch.unused_ids
    plain = warped._replace(sampling=Sampling(temperature=warped.sampling.temperature), spare_ids=len(unused))
    like, ranked = loop.kernel_loop(plain, launch.rows(plain)), launch.rows(everything).output

    def branch(params: Params, cache: KVCache) -> tuple[Output, KVCache]:
        ranks, params = params.sampling.top_logprobs, params._replace(like=like)
        after, cache = loop.run(launch.runner, params, launch.rows(params), cache, in_blocks=not ranks, unrolled=False)
        blanks = {} if ranks else {"top_tokens": ranked.top_tokens, "top_logprobs": ranked.top_logprobs}
        return after.output._replace(**blanks), cache

    filters = is_filtered(*(getattr(warped.sampling, name) for name in WARPERS[1:])) & (warped.sampling.temperature > 0)
    is_short = launch.batch.column("steps").max() <= _FEW_STEPS
    are_last = (unused >= launch.runner.config.vocab_size - len(unused)).all()  # The kernel can skip no others.
    is_plain = (launch.batch.column("need").max() <= SAMPLE) & ~filters.any() & are_last
    index = jnp.where(is_plain, 0, jnp.where(is_short | (launch.need == RANK), 2, 1))
    return lax.switch(index, [functools.partial(branch, params) for params in (plain, processed, everything)], cache)


def _pages_at(table: jax.Array, columns: jax.Array) -> jax.Array:
    return jnp.take_along_axis(table, columns, axis=1, mode="fill", fill_value=SCRATCH)
