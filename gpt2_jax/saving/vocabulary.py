"""A `Tokenizer` as the two files that transformers reads."""

import dataclasses
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from gpt2_jax.checkpoint.vocabulary import TO_LATIN_1
from gpt2_jax.config import GPT2Config
from gpt2_jax.tokenizer import Tokenizer

_FROM_LATIN_1 = {byte: letter for letter, byte in TO_LATIN_1.items()}


def tokenizer_json(tokenizer: Tokenizer) -> dict[str, Any]:
    special = {token.id: token.content for token in tokenizer.added.values() if token.special}
    vocab = {special.get(id) or _spelling(token): id for token, id in tokenizer.vocab.items()}
    merges = [" ".join(map(_spelling, pair)) for pair in _pairs(tokenizer.merges, tokenizer.vocab)]
    added = sorted(tokenizer.added.values(), key=lambda token: token.id)
    byte_level = {"type": "ByteLevel", "add_prefix_space": tokenizer.add_prefix_space, "trim_offsets": True}
    return {
        "version": "1.0",
        "added_tokens": [dataclasses.asdict(token) | {"normalized": False} for token in added],
        "pre_tokenizer": byte_level,
        "decoder": byte_level,
        "model": {"type": "BPE", "vocab": vocab, "merges": merges},
    }


def tokenizer_config_json(tokenizer: Tokenizer, config: GPT2Config) -> dict[str, Any]:
    added = {token.id: token.content for token in tokenizer.added.values()}
    ids: dict[str, Any] = {"bos_token": config.bos_token_id, "eos_token": config.eos_token_id}
    return {
        "tokenizer_class": "GPT2Tokenizer",
        "add_prefix_space": tokenizer.add_prefix_space,
        "model_max_length": config.n_positions,
        "unk_token": None,  # or transformers adds <|endoftext|> to a vocabulary that has none
    } | {role: added.get(id) for role, id in ids.items()}


def _spelling(token: bytes) -> str:
    return token.decode("latin-1").translate(_FROM_LATIN_1)


def _pairs(merges: Sequence[bytes], vocab: Mapping[bytes, int]) -> Iterator[Sequence[bytes]]:
    """A `Tokenizer` knows only the token that each merge makes. Its two parts are what the other merges leave of it."""
    ranks = {token: rank for rank, token in enumerate(dict.fromkeys(merges))}
    for token in ranks:
        parts = [bytes([byte]) for byte in token]
        while len(parts) > 2:
            rank, at = min((ranks.get(a + b, math.inf), at) for at, (a, b) in enumerate(itertools.pairwise(parts)))
            if rank == math.inf:
                break
            parts[at : at + 2] = [parts[at] + parts[at + 1]]
        # A merge that never applies still keeps its place, with any two parts that the vocabulary has.
        splits = ((token[:at], token[at:]) for at in range(1, len(token)))
        yield from [parts] if len(parts) == 2 else [pair for pair in splits if all(part in vocab for part in pair)][:1]
