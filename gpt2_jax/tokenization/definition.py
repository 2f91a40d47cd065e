"""A tokenizer's definition, which is the contents of tokenizer.json: what we look up in it, and our few edits."""

import secrets
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

type Definition = dict[str, Any]

END_OF_TEXT = "<|endoftext|>"
# Twice the largest vocabulary in use. Tables are made with a row for each id.
MAX_TOKEN_ID = 2_000_000

# A byte-level vocabulary spells a token with one visible character for each byte. A byte that is visible in Latin-1
# stands for itself, and the others take U+0100 onwards, in order: that is why a space is "Ġ".
_VISIBLE = {*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)}
_TO_LATIN_1 = {byte: byte for byte in _VISIBLE} | dict(enumerate(sorted(set(range(256)) - _VISIBLE), start=0x100))
_FROM_LATIN_1 = {byte: letter for letter, byte in _TO_LATIN_1.items()}
_ALPHABET = frozenset(map(chr, _TO_LATIN_1))

_ALIAS_PREFIX = str(secrets.randbits(96))


def to_bytes(spelling: str) -> bytes:
    """A token of a byte-level vocabulary. A special token may sit there as plain text, outside the alphabet."""
    return spelling.translate(_TO_LATIN_1).encode("latin-1") if _ALPHABET.issuperset(spelling) else spelling.encode()


def to_spelling(token: bytes) -> str:
    return token.decode("latin-1").translate(_FROM_LATIN_1)


def byte_level_bpe(vocab: Mapping[str, int], merges: Sequence[str]) -> Definition:
    """GPT-2's kind of tokenizer. A merge is two spellings with a space between them."""
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
    model = {"type": "BPE", "vocab": vocab, "merges": merges}
    return {"version": "1.0", "added_tokens": [], "pre_tokenizer": byte_level, "decoder": byte_level, "model": model}


def added_token(id: int, fields: Mapping[str, Any]) -> dict[str, Any]:
    """An entry of `added_tokens`: a string that is one token wherever it appears, such as <|endoftext|>."""
    if not isinstance(content := fields["content"], str) or not content:
        raise ValueError(f"the added token {id!r:.60} must be a non-empty string, got {content!r:.60}")
    defaults = dict.fromkeys(("special", "single_word", "lstrip", "rstrip"), False)
    defaults["normalized"] = not fields.get("special")
    flags = {name: bool(fields.get(name, default)) for name, default in defaults.items()}
    return {"id": _checked_id(content, id), "content": content, **flags}


def vocabulary(definition: Definition) -> dict[str, int]:
    """Each token's id, by its spelling. A Unigram model lists its tokens in order, each with a score."""
    if not (vocab := definition["model"]["vocab"]):
        raise ValueError("its vocabulary is empty")
    if isinstance(vocab, list):
        return {spelling: id for id, (spelling, _) in enumerate(vocab)}
    return {spelling: _checked_id(spelling, id) for spelling, id in vocab.items()}


def steps(component: Mapping[str, Any] | None) -> Iterator[Mapping[str, Any]]:
    """A pre-tokenizer, post-processor or decoder, with each Sequence in it replaced by its members."""
    if component and component.get("type") == "Sequence":
        for step in next(value for value in component.values() if isinstance(value, list)):
            yield from steps(step)
    elif component:
        yield component


def with_added_in_vocabulary(definition: Definition) -> Definition:
    """The library ignores an added token's own id and gives it the next one, unless the vocabulary has it too."""
    model, added = definition["model"], {token["content"]: token["id"] for token in definition["added_tokens"]}
    if isinstance(model["vocab"], list):
        return definition
    return definition | {"model": model | {"vocab": model["vocab"] | added}}


def alias(id: int) -> str:
    """A spelling for a special token that no text has by chance or design."""
    return f"{_ALIAS_PREFIX}{id:07}"


def with_aliases(definition: Definition, aliases: Mapping[str, str]) -> Definition:
    """The same tokenizer, in which special tokens are spelled by their aliases, and their own spellings are plain text.

    The library's own switch would not do: it still finds a special token that the vocabulary has, as Unigram's does.
    """
    anywhere = {"single_word": False, "normalized": False}  # An alias that was not matched would show as digits.
    added = [
        token | anywhere | {"content": aliases[token["content"]]} if token["special"] else token
        for token in definition["added_tokens"]
        if token["content"] in aliases or not token["special"]
    ]
    model = dict(definition["model"])
    if isinstance(vocab := model["vocab"], list):
        model["vocab"] = [[aliases.get(spelling, spelling), score] for spelling, score in vocab]
    else:
        model["vocab"] = {aliases.get(spelling, spelling): id for spelling, id in vocab.items()}
    if "merges" in model:  # Older files give a merge as "a b", and newer ones as ["a", "b"].
        pairs = (merge.split(" ") if isinstance(merge, str) else merge for merge in model["merges"])
        model["merges"] = [pair for pair in pairs if aliases.keys().isdisjoint((*pair, "".join(pair)))]
    if model.get("unk_token") in aliases:
        model["unk_token"] = aliases[model["unk_token"]]
    return definition | {"added_tokens": added, "model": model, "post_processor": None}


def _checked_id(token: str, id: object) -> int:
    if type(id) is not int or not 0 <= id <= MAX_TOKEN_ID:
        raise ValueError(f"the id of {token!r:.60} must be an integer from 0 to {MAX_TOKEN_ID:,}, got {id!r:.60}")
    return id
