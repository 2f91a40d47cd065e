"""Groups prompts into batches of bounded memory, and pads them to shapes that seldom need a new program."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from gpt2_jax.config import GPT2Config
from gpt2_jax.decoding.loop import platform
from gpt2_jax.decoding.request import Request
from gpt2_jax.decoding.sampling import PAD
from gpt2_jax.inputs import power_of_two
from gpt2_jax.model import GPT2
from pallas_kernels.backend import default_device


class _Sizes(NamedTuple):
    shortest_prompt: int  # every prompt is padded to at least this
    cache_tokens: int  # a cache has room for at least this many in all its rows together
    most_rows: int


# A CPU pays for every padded token and every unused slot of the cache. A GPU hardly notices them in a small batch.
_SIZES = {"cpu": _Sizes(16, 128, 32), "accelerator": _Sizes(64, 8192, 256)}
_CPU_CACHE_BYTES = 320 * 2**20
_SHORTEST_CACHE = 64
_BATCHES_PER_SORT = 16


class Job(NamedTuple):
    """One row of work: a sample of a prompt, or all its beams."""

    prompt: int
    sample: int
    ids: np.ndarray


class Batch(NamedTuple):
    """What the first decoding step needs besides logits. Rows past the jobs are padding, and end at once."""

    sampling: Any
    history: Any  # [B, capacity], newest first
    limit: Any  # [B]
    seeds: Any  # uint32 [B, 4]: the seed's two halves, the prompt's number and the sample's


def sorting_span() -> int:
    """How many prompts are sorted together. That bounds the results that wait for an earlier one."""
    return _SIZES[platform()].most_rows * _BATCHES_PER_SORT


def group(model: GPT2, request: Request, jobs: Sequence[Job], devices: int = 1) -> Iterator[list[Job]]:
    """Batches of similar lengths, each within the devices' memory budget, with the earliest prompts' batches first."""
    waiting = sorted(jobs, key=lambda job: len(job.ids))
    batches = []
    while waiting:
        rows = devices * _most_rows(model, request, len(waiting[-1].ids))
        batches.append(waiting[-rows:])
        del waiting[-rows:]
    yield from sorted(batches, key=lambda batch: min(job.prompt for job in batch))


def capacity(config: GPT2Config, request: Request, rows: int, longest: int) -> int:
    """The cache's length for `rows` prompts of up to `longest` tokens."""
    # Beam search moves its whole cache at each step, so it gets no more than it needs.
    generous = _SIZES[platform()].cache_tokens // rows if request.sampling.beams == 1 else 0
    return min(power_of_two(max(longest + request.max_new_tokens, generous, _SHORTEST_CACHE)), config.n_positions)


def pad_prompts(prompts: Sequence[np.ndarray], rows: int, capacity: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns (tokens [rows, T], lengths [rows]). A padding row has one token."""
    longest = max(_SIZES[platform()].shortest_prompt, *map(len, prompts))
    width = power_of_two(longest)
    if platform() == "cpu" and 64 < longest <= width * 3 // 4:  # finer steps where padding is dear
        width = width * 3 // 4
    tokens, lengths = np.zeros((rows, min(width, capacity)), np.int32), np.ones(rows, np.int32)
    for row, ids in enumerate(prompts):
        tokens[row, : len(ids)], lengths[row] = ids, len(ids)
    return tokens, lengths


def describe(request: Request, jobs: Sequence[Job], rows: int, capacity: int) -> Batch:
    history = np.full((rows, capacity), PAD, np.int32)
    limit, seeds, prompts = np.ones(rows, np.int32), np.zeros((rows, 4), np.uint32), np.zeros(rows, np.int32)
    for row, job in enumerate(jobs):
        seed, number = request.seed_of(job.prompt)
        history[row, : len(job.ids)] = job.ids[::-1]
        limit[row], prompts[row] = request.max_new_tokens, job.prompt
        seeds[row] = *divmod(seed, 2**32), number, job.sample
    return Batch(request.sampling.take(prompts), history, limit, seeds if request.sampling.samples else None)


def _most_rows(model: GPT2, request: Request, longest: int) -> int:
    config, most, beams = model.config, _SIZES[platform()].most_rows, request.sampling.beams
    # A GPU gives the cache an eighth of its memory, which leaves room for the weights and for prefill's activations.
    memory = default_device().memory_stats() if platform() != "cpu" else None
    budget = memory["bytes_limit"] // 8 if memory else _CPU_CACHE_BYTES
    row_bytes = 2 * config.n_layer * config.n_embd * model.dtype.itemsize * capacity(config, request, most, longest)
    copies = 1 if beams == 1 else 2 * beams  # reordering beams holds two caches
    fit = max(min(budget // row_bytes, most) // copies, 1)
    return 2 ** (fit.bit_length() - 1)  # rounded down, since a batch is padded up to a power of two
