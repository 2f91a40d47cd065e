"""A `Tokenizer` as the two files that transformers reads."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from gpt2_jax.checkpoint.merges import last_parts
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
        "added_tokens": [dataclasses.asdict(token) for token in added],
        "pre_tokenizer": byte_level,
        "post_processor": _template(tokenizer) if tokenizer.prompt_start else None,
        "decoder": byte_level,
        "model": {"type": "BPE", "vocab": vocab, "merges": merges},
    }


def tokenizer_config_json(tokenizer: Tokenizer, config: GPT2Config) -> dict[str, Any]:
    added = {token.id: token.content for token in tokenizer.added.values()}
    ids: dict[str, Any] = {"bos_token": config.bos_token_id, "eos_token": config.eos_token_id}
    return {
        "tokenizer_class": "GPT2Tokenizer",
        "add_prefix_space": tokenizer.add_prefix_space,
        "split_special_tokens": tokenizer.split_special_tokens,
        "model_max_length": config.n_positions,
        "unk_token": None,  # or transformers adds <|endoftext|> to a vocabulary that has none
    } | {role: added.get(id) for role, id in ids.items()}


def _template(tokenizer: Tokenizer) -> dict[str, Any]:
    """The post-processor that puts `prompt_start` before a text."""
    name = tokenizer.decode(tokenizer.prompt_start)
    start = {"SpecialToken": {"id": name, "type_id": 0}}
    first, second = ({"Sequence": {"id": id, "type_id": 0}} for id in "AB")
    return {
        "type": "TemplateProcessing",
        "single": [start, first],
        "pair": [start, first, start, second],
        "special_tokens": {name: {"id": name, "ids": tokenizer.prompt_start, "tokens": [name]}},
    }


def _spelling(token: bytes) -> str:
    return token.decode("latin-1").translate(_FROM_LATIN_1)


def _pairs(merges: Sequence[bytes], vocab: Mapping[bytes, int]) -> Iterator[Sequence[bytes]]:
    """A `Tokenizer` knows only the token that each merge makes. Its two parts are what the other merges leave of it."""
    ranks = {token: rank for rank, token in enumerate(dict.fromkeys(merges))}
    for token in ranks:
        parts = last_parts(token, lambda pair: ranks.get(pair[0] + pair[1]))
        # A merge that never applies still keeps its place, with any two parts that the vocabulary has.
        splits = ((token[:at], token[at:]) for at in range(1, len(token)))
        yield from [parts] if len(parts) == 2 else [pair for pair in splits if all(part in vocab for part in pair)][:1]
