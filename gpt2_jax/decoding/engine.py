"""Runs padded batches for the text-level API.

It cuts `generate` into three programs, dispatched back to back with nothing read between them: the prefill, which does
not depend on the options; the first token; and the loop, which does not depend on the prompt's length. So a call that
is new in one respect compiles only one of the two that hold the model. On a mesh, the three are one program.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from flax import nnx
from jax.sharding import Mesh

from gpt2_jax import devices, persistent
from gpt2_jax.cache import KVCache
from gpt2_jax.config import GPT2Config
from gpt2_jax.decoding import batches, beams, loop
from gpt2_jax.decoding.batches import Batch, Job
from gpt2_jax.decoding.loop import Output, Plan, Rows
from gpt2_jax.decoding.request import Request
from gpt2_jax.decoding.sampling import pack_newest_first
from gpt2_jax.decoding.stops import Spelling, StopStrings, spell
from gpt2_jax.inputs import power_of_two
from gpt2_jax.model import GPT2
from gpt2_jax.steps import Prediction, fill
from gpt2_jax.tokenizer import Tokenizer
from pallas_kernels.decode_step import Stack


class _Structure:
    """A model's tree structure, hashed once."""

    def __init__(self, model: GPT2) -> None:
        self.tree: Any = jax.tree.structure(model)
        self._hash = hash(self.tree)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, _Structure) and self.tree == other.tree)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class FlatModel:
    """A model as a plain tuple. Flattening an NNX module on each call would take longer than several GPU steps."""

    arrays: tuple[jax.Array, ...]
    structure: _Structure = dataclasses.field(metadata={"static": True})

    def build(self) -> GPT2:
        return jax.tree.unflatten(self.structure.tree, self.arrays)


@dataclasses.dataclass
class Decoding:
    """A batch in progress on the device. It belongs to one call, so threads share nothing that changes."""

    model: FlatModel
    stack: Stack | None
    plan: Plan
    rows: Rows
    cache: KVCache

    def run(self, steps: int | None = None) -> Output:
        """Dispatches `steps` steps, or with None all that are left. The result outlives later calls."""
        self.rows, self.cache = _run(self.model, self.stack, self.plan, self.rows, self.cache, steps)
        return self.rows.output


class Engine:
    def __init__(self, model: GPT2, tokenizer: Tokenizer) -> None:
        self.model, self.tokenizer = model, tokenizer
        self._structure = _Structure(model)
        self._variables = jax.tree.leaves(model, is_leaf=lambda node: isinstance(node, nnx.Variable))

    def complete(self, request: Request, jobs: Sequence[Job], mesh: Mesh | None = None) -> Output:
        """Runs the jobs to their end. The result is on the host, with a row for each sequence returned."""
        if mesh is not None:
            return self._complete_on(mesh, request, jobs)
        if request.sampling.beams == 1:
            return jax.device_get(self.start(request, jobs).run())
        model = self._flat_model()
        batch, stop_strings, logits, cache = self._prefill(model, request, jobs, None, 0)
        stack = persistent.stack_for(self.model, len(logits) * request.sampling.beams, cache)
        return jax.device_get(_search(model, stack, batch, stop_strings, logits, cache))

    def start(self, request: Request, jobs: Sequence[Job], cache: KVCache | None = None, cached: int = 0) -> Decoding:
        """Dispatches the prefill and the first token. A `cache` holds each job's first `cached` ids, and is used up."""
        model = self._flat_model()
        batch, stop_strings, logits, cache = self._prefill(model, request, jobs, cache, cached)
        plan, rows = _first_token(self.model.config, self.model.backend, batch, stop_strings, logits, cache.lengths)
        return Decoding(model, persistent.stack_for(self.model, len(logits), cache), plan, rows, cache)

    def _complete_on(self, mesh: Mesh, request: Request, jobs: Sequence[Job]) -> Output:
        count, longest = devices.count(mesh), max(len(job.ids) for job in jobs)
        each = power_of_two(-(-len(jobs) // count))
        capacity = batches.capacity(self.model.config, request, each, longest)
        prompts = batches.pad_prompts([job.ids for job in jobs], count * each, capacity)
        batch = batches.describe(request, jobs, count * each, capacity)
        stack = persistent.stack_for(self.model, each * request.sampling.beams, None)
        whole = devices.put((self._flat_model(), stack, batch.sampling, self._stops(request)), mesh, devices.WHOLE)
        shared = devices.put((*prompts, batch._replace(sampling=None)), mesh, devices.BY_ROWS)
        return devices.to_host(_complete_on_each(whole, shared, mesh))

    def _prefill(
        self, model: FlatModel, request: Request, jobs: Sequence[Job], cache: KVCache | None, cached: int
    ) -> tuple[Batch, StopStrings | None, jax.Array, KVCache]:
        rows, longest = power_of_two(len(jobs)), max(len(job.ids) for job in jobs)
        capacity = batches.capacity(self.model.config, request, rows, longest) if cache is None else cache.max_length
        tokens, lengths = batches.pad_prompts([job.ids[cached:] for job in jobs], rows, capacity)
        if cache is None:
            logits, filled = _fill_new(model, tokens, lengths, capacity)
        else:
            logits, filled = _fill_from(model, tokens, lengths, cache, np.full(rows, cached, np.int32))
        return batches.describe(request, jobs, rows, capacity), self._stops(request), logits, filled

    def _stops(self, request: Request) -> StopStrings | None:
        return StopStrings(self._spelling, pack_newest_first(request.stop_strings)) if request.stop_strings else None

    def _flat_model(self) -> FlatModel:
        # Read on each call, so that parameters updated in place take effect.
        return FlatModel(tuple(variable.get_raw_value() for variable in self._variables), self._structure)

    @functools.cached_property
    def _spelling(self) -> Spelling:
        return jax.device_put(spell([self.tokenizer.token_bytes(id) for id in range(self.tokenizer.vocab_size)]))


@functools.partial(jax.jit, static_argnames="capacity")
def _fill_new(flat: FlatModel, tokens: jax.Array, lengths: jax.Array, capacity: int) -> tuple[jax.Array, KVCache]:
    model = flat.build()
    return fill(model, tokens, KVCache.create(model, len(tokens), capacity), lengths, empty=True)


@functools.partial(jax.jit, donate_argnames="cache")
def _fill_from(
    flat: FlatModel, tokens: jax.Array, lengths: jax.Array, cache: KVCache, cached: jax.Array
) -> tuple[jax.Array, KVCache]:
    return fill(flat.build(), tokens, cache.with_lengths(cached), lengths)


def _prepare(config: GPT2Config, batch: Batch, stop_strings: Any, prompt_end: jax.Array) -> tuple[Plan, Rows]:
    width, keys = batch.history.shape[1], None
    if batch.seeds is not None:
        seeds = jax.random.wrap_key_data(batch.seeds[:, :2], impl="threefry2x32")
        keys = loop.draw_keys(seeds, batch.seeds[:, 2], batch.seeds[:, 3], width)
    plan = Plan(batch.sampling, loop.eos_ids(config, batch.sampling), batch.limit, prompt_end, keys, stop_strings)
    return plan, loop.empty_rows(config, plan, batch.history, width)


@functools.partial(jax.jit, static_argnames=("config", "backend"))
def _first_token(
    config: GPT2Config, backend: str, batch: Batch, stop_strings: Any, logits: jax.Array, prompt_end: jax.Array
) -> tuple[Plan, Rows]:
    plan, rows = _prepare(config, batch, stop_strings, prompt_end)
    rows = loop.record(plan, rows, loop.choose(plan, rows, Prediction.from_logits(logits), backend))
    # Adding nothing gives the plan a buffer of its own: the cache's is about to be donated.
    return plan._replace(prompt_end=prompt_end + 0), rows


@functools.partial(jax.jit, static_argnames="steps", donate_argnames="cache")
def _run(
    flat: FlatModel, stack: Stack | None, plan: Plan, rows: Rows, cache: KVCache, steps: int | None
) -> tuple[Rows, KVCache]:
    return loop.run(flat.build(), stack, plan, rows, cache, steps)


@jax.jit
def _search(
    flat: FlatModel, stack: Stack | None, batch: Batch, stop_strings: Any, logits: jax.Array, cache: KVCache
) -> Output:
    model = flat.build()
    return beams.search(model, stack, *_prepare(model.config, batch, stop_strings, cache.lengths), logits, cache)[0]


@functools.partial(jax.jit, static_argnames="mesh")
def _complete_on_each(whole: Any, shared: Any, mesh: Mesh) -> Output:
    """Each device decodes its own rows to their end, and never waits for another."""

    def own_rows(whole: Any, shared: Any) -> Output:
        (flat, stack, sampling, stop_strings), (tokens, lengths, batch) = whole, shared
        model, batch = flat.build(), batch._replace(sampling=sampling.take(devices.row_numbers(len(tokens), mesh)))
        logits, cache = _fill_new(flat, tokens, lengths, batch.history.shape[1])
        if sampling.beams > 1:
            return _search(flat, stack, batch, stop_strings, logits, cache)
        plan, rows = _first_token(model.config, model.backend, batch, stop_strings, logits, cache.lengths)
        return loop.run(model, stack, plan, rows, cache)[0].output

    return devices.on_each(own_rows, mesh, (devices.WHOLE, devices.BY_ROWS), devices.BY_ROWS)(whole, shared)
