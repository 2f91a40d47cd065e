"""Beam search, and generation on a mesh. Their rows cannot come and go, so each batch runs whole, as one program."""

import dataclasses
import functools
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from gpt2_jax import devices
from gpt2_jax.cache import bytes_per_token
from gpt2_jax.engine.executor import Source
from gpt2_jax.engine.sequence import Sequence, as_dicts, id_array
from gpt2_jax.generation import program
from gpt2_jax.generation.sampling import NUMBERS, Sampling, pack_newest_first
from gpt2_jax.generation.stops import FinishReason, Spelling, StopStrings, spell
from gpt2_jax.models import not_finite
from gpt2_jax.models.inputs import power_of_two
from gpt2_jax.tokenization import Tokenizer

# The least that a prompt and its new tokens are padded to, and the most rows. A GPU hardly notices padding.
_SIZES = {"cpu": (16, 32, 32), "accelerator": (64, 256, 256)}
_CPU_CACHE_BYTES = 320 * 2**20


def batches(source: Source, sequences: list[Sequence], mesh: Mesh | None) -> list[list[Sequence]]:
    """Batches of like options and lengths, each within the devices' memory, with the earliest sequences' first."""
    alike: dict[Any, list[Sequence]] = {}
    for sequence in sorted(sequences, key=lambda one: len(one.ids)):
        sampling = sequence.settings.sampling
        lists = [
            leaf.tobytes() for name, value in vars(sampling).items() if name not in NUMBERS for leaf in _arrays(value)
        ]
        alike.setdefault((jax.tree.structure(sampling), *lists, sequence.settings.stop_strings), []).append(sequence)
    # A GPU gives the cache an eighth of its memory, which leaves room for the weights and for prefill's activations.
    budget = _CPU_CACHE_BYTES if devices.platform() == "cpu" else devices.memory_bytes() // 8
    tokens, found = budget // bytes_per_token(source.snapshot.runner.model), []
    for waiting in alike.values():
        beams = waiting[0].settings.sampling.beams
        copies = 1 if beams == 1 else 2 * beams  # reordering beams holds two caches
        while waiting:
            fit = max(min(tokens // sum(_widths(source, waiting)), _SIZES[devices.platform()][2]) // copies, 1)
            rows = devices.count(mesh) << fit.bit_length() - 1  # rounded down, since rows are padded to a power of two
            found.append(waiting[-rows:])
            del waiting[-rows:]
    order = {sequence: place for place, sequence in enumerate(sequences)}
    return sorted(found, key=lambda batch: min(map(order.__getitem__, batch)))


def run(source: Source, batch: list[Sequence], mesh: Mesh | None) -> list[list[Sequence]]:
    """For each sequence, its finished copies: one, or a beam search's best few."""
    count, (width, new), settings = devices.count(mesh), _widths(source, batch), batch[0].settings
    rows = count * power_of_two(-(-len(batch) // count))
    padded = [*batch, *[dataclasses.replace(batch[0], limit=0)] * (rows - len(batch))]
    inputs = program.Inputs(
        tokens=np.array([one.ids.tolist() + [0] * (width - len(one.ids)) for one in padded], np.int32),
        lengths=np.array([len(one.ids) for one in padded], np.int32),
        limit=np.array([one.limit for one in padded], np.int32),
        seeds=np.array([(*divmod(one.seed[0], 2**32), *one.seed[1:]) for one in padded], np.uint32),
    )
    stops = (
        StopStrings(_spelling(source.tokenizer), pack_newest_first(settings.stop_strings))
        if settings.stop_strings
        else None
    )
    sampling = _stacked([one.settings.sampling for one in padded], source)
    while True:
        runner = source.snapshot.for_decoding(rows // count * sampling.beams, width + new)
        out = devices.to_host(
            program.run(
                runner, inputs, sampling, new, mesh, stop_strings=stops, keep_cache=False, searches=sampling.beams > 1
            )
        )
        if FinishReason.TIMED_OUT not in out.finish_reason:
            break
        source.snapshot.give_up_persistent()

    def finished(sequence: Sequence, row: int) -> Sequence:
        new, reason = (row, slice(out.lengths[row])), FinishReason(out.finish_reason[row])
        copy = dataclasses.replace(
            sequence, ids=sequence.ids + id_array(out.tokens[new]), logprobs=out.logprobs[new].tolist()
        )
        copy.top_logprobs = as_dicts(out.top_tokens[new], out.top_logprobs[new]) if sampling.top_logprobs else []
        copy.publish(not_finite(runner.model) if reason == FinishReason.NOT_FINITE else reason.name.lower())
        return copy

    each = len(out.lengths) // rows
    return [[finished(one, index * each + rank) for rank in range(each)] for index, one in enumerate(batch)]


def _widths(source: Source, batch: list[Sequence]) -> tuple[int, int]:
    """What the prompts and the new tokens are padded to."""
    context, (prompt, new, _) = source.snapshot.runner.config.max_position_embeddings, _SIZES[devices.platform()]
    prompt, new = max(prompt, *(len(one.ids) for one in batch)), max(new, *(one.limit for one in batch))
    return min(power_of_two(prompt), context), min(power_of_two(new), context)


def _stacked(each: list[Sampling], source: Source) -> Sampling:
    """Options that differ only in their numbers, as one with a number for each row."""
    first, unused = each[0], source.tokenizer.unused_ids(source.snapshot.runner.config.vocab_size)
    changes: dict[str, Any] = {
        name: np.array([getattr(one, name) for one in each]) for name in NUMBERS if getattr(first, name) is not None
    }
    if unused:
        changes["suppress_tokens"] = [*unused, *([] if first.suppress_tokens is None else first.suppress_tokens)]
    return dataclasses.replace(
        first, **changes, num_return_sequences=first.num_return_sequences if first.beams > 1 else None
    )


def _arrays(value: Any) -> list[np.ndarray]:
    return [leaf for leaf in jax.tree.leaves(value) if isinstance(leaf, np.ndarray)]


@functools.lru_cache(maxsize=4)
def _spelling(tokenizer: Tokenizer) -> Spelling:
    return jax.device_put(spell([tokenizer.token_bytes(id) for id in range(tokenizer.vocab_size)]))
