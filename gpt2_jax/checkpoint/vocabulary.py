"""A `Tokenizer` from tokenizer.json, or from the older vocab.json and merges.txt."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from gpt2_jax.checkpoint.files import read_json, reading
from gpt2_jax.tokenizer import AddedToken, Tokenizer

END_OF_TEXT = "<|endoftext|>"

# These files spell a token with one visible character for each byte. A byte that is visible in Latin-1 stands for
# itself, and the others take U+0100 onwards, in order: that is why a space is "Ġ".
_VISIBLE = {*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)}
TO_LATIN_1 = {byte: byte for byte in _VISIBLE} | dict(enumerate(sorted(set(range(256)) - _VISIBLE), start=0x100))
_ALPHABET = frozenset(map(chr, TO_LATIN_1))

# What tokenizer.json must say, where it says anything, for tiktoken to give the same ids.
_REQUIRED: dict[str, dict[str, Any]] = {
    "normalizer": {"type": None},
    "pre_tokenizer": {"type": "ByteLevel", "use_regex": True},
    "model": {"type": "BPE", "continuing_subword_prefix": None, "end_of_word_suffix": None},
}


def read_tokenizer(folder: Path) -> Tokenizer:
    path = folder / "tokenizer.json"
    return _from_tokenizer_json(path) if path.is_file() else _from_vocab_and_merges(folder)


def _from_tokenizer_json(path: Path) -> Tokenizer:
    with reading(path):
        saved = read_json(path)
        for section, fields in _REQUIRED.items():
            for field, required in fields.items():
                if (value := (saved.get(section) or {}).get(field, required) or None) != required:
                    raise ValueError(f"its {section} has {field} {value!r}, and only GPT-2's {required!r} is supported")
        vocab = _vocab(saved["model"]["vocab"])
        merges = _merges(saved["model"]["merges"], vocab)
        added = [_added_token(fields) for fields in saved.get("added_tokens", ())]
        return Tokenizer(vocab, merges, added, add_prefix_space=saved["pre_tokenizer"]["add_prefix_space"])


def _from_vocab_and_merges(folder: Path) -> Tokenizer:
    with reading(path := folder / "vocab.json"):
        ids = read_json(path)
        vocab = _vocab(ids)
    with reading(path := folder / "merges.txt"):
        if not (lines := path.read_text(encoding="utf-8-sig").splitlines()):
            raise ValueError("it is empty: copy or download it again")
        merges = _merges((line for line in lines if line.strip() and not line.startswith("#version")), vocab)
    # Each version of transformers listed the added tokens in another place. The later ones say more, and win.
    with reading(path := folder / "added_tokens.json"):
        extra = read_json(path) if path.is_file() else {}
        added = {content: _added_token({"id": id, "content": content}) for content, id in extra.items()}
    with reading(path := folder / "tokenizer_config.json"):
        settings = read_json(path) if path.is_file() else {}
        ids |= extra
        for role in ("bos_token", "eos_token", "unk_token", "pad_token"):
            token = settings.get(role) or END_OF_TEXT
            if (content := token if isinstance(token, str) else token["content"]) in ids:
                added[content] = AddedToken(ids[content], content, special=True)
        for id, fields in settings.get("added_tokens_decoder", {}).items():
            added[fields["content"]] = _added_token(fields | {"id": int(id)})
    return Tokenizer(vocab, merges, list(added.values()), add_prefix_space=settings.get("add_prefix_space", False))


def _token_bytes(spelling: str) -> bytes:
    """A special token may sit in the vocabulary as plain text, outside the alphabet."""
    return spelling.translate(TO_LATIN_1).encode("latin-1") if _ALPHABET.issuperset(spelling) else spelling.encode()


def _vocab(ids: Mapping[str, int]) -> dict[bytes, int]:
    if not ids:
        raise ValueError("its vocabulary is empty")
    return {_token_bytes(spelling): _checked_id(spelling, id) for spelling, id in ids.items()}


def _merges(merges: Iterable[str | Sequence[str]], vocab: Mapping[bytes, int]) -> list[bytes]:
    """Takes each merge as "a b" or as ["a", "b"], and returns the tokens that they make."""
    tokens = []
    for merge in merges:
        pair = merge.split() if isinstance(merge, str) else merge
        if len(pair) != 2 or (token := _token_bytes("".join(pair))) not in vocab:
            raise ValueError(f"the merge {merge!r:.60} is not two parts that make a token of the vocabulary")
        tokens.append(token)
    return tokens


def _added_token(fields: Mapping[str, Any]) -> AddedToken:
    names = {field.name for field in dataclasses.fields(AddedToken)}
    token = AddedToken(**{name: value for name, value in fields.items() if name in names})
    if not token.content:
        raise ValueError(f"the added token {token.id} is empty")
    _checked_id(token.content, token.id)
    return token


def _checked_id(token: str, id: Any) -> int:
    if type(id) is not int or id < 0:
        raise ValueError(f"the id of {token!r:.60} must be an integer from 0 up, got {id!r:.60}")
    return id
