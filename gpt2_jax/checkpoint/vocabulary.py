"""A `Tokenizer` from tokenizer.json, or from the older vocab.json and merges.txt."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from gpt2_jax.checkpoint.added_tokens import END_OF_TEXT, added_token, checked_id, read_added_tokens
from gpt2_jax.checkpoint.files import read_json, read_optional_json, reading
from gpt2_jax.checkpoint.merges import Pair, reachable_tokens
from gpt2_jax.tokenizer import AddedToken, Tokenizer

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


class _Saved(NamedTuple):
    """What either form of a tokenizer holds. The last three are only in tokenizer.json."""

    ids: dict[str, int]
    vocab: dict[bytes, int]
    merges: list[bytes]
    added: Sequence[AddedToken] = ()
    add_prefix_space: bool = False
    bos_token: str | None = None


def read_tokenizer(folder: Path, *, split_special_tokens: bool | None = None) -> Tokenizer:
    whole = (path := folder / "tokenizer.json").is_file()
    saved = _from_tokenizer_json(path) if whole else _from_vocab_and_merges(folder)
    added = read_added_tokens(folder, saved.ids, saved.added)
    with reading(path := folder / "tokenizer_config.json"):
        settings = read_optional_json(path)
        add_prefix_space, bos_token = saved.add_prefix_space, saved.bos_token
        # transformers' GPT2Tokenizer builds its own splitter, whatever tokenizer.json says.
        if not whole or (settings.get("tokenizer_class") or "GPT2").startswith("GPT2"):
            add_prefix_space = settings.get("add_prefix_space", add_prefix_space)
        if not whole and settings.get("add_bos_token"):
            token = settings.get("bos_token") or END_OF_TEXT
            bos_token = token if isinstance(token, str) else token["content"]
        if split_special_tokens is None:
            split_special_tokens = settings.get("split_special_tokens", False)
    return Tokenizer(
        *(saved.vocab, saved.merges, added),
        add_prefix_space=add_prefix_space,
        split_special_tokens=split_special_tokens,
        prompt_start=[token.id for token in added if token.content == bos_token],
    )


def _from_tokenizer_json(path: Path) -> _Saved:
    with reading(path):
        saved = read_json(path)
        for section, fields in _REQUIRED.items():
            for field, required in fields.items():
                if (value := (saved.get(section) or {}).get(field, required) or None) != required:
                    raise ValueError(f"its {section} has {field} {value!r}, and only GPT-2's {required!r} is supported")
        model = saved["model"]
        vocab = _vocab(model["vocab"])
        pairs = _pairs(model["merges"], vocab)
        # With ignore_merges, a word that is a token is taken whole, as tiktoken takes it.
        merges = [b"".join(pair) for pair in pairs] if model.get("ignore_merges") else reachable_tokens(pairs)
        added = [added_token(fields) for fields in saved.get("added_tokens", ())]
        bos_token = _leading_token(saved.get("post_processor") or {})
        return _Saved(model["vocab"], vocab, merges, added, saved["pre_tokenizer"]["add_prefix_space"], bos_token)


def _leading_token(processor: Mapping[str, Any]) -> str | None:
    """The special token that a post-processor's template puts before the text."""
    templates = [step["single"] for step in processor.get("processors", [processor]) if step.get("single")]
    return templates[0][0].get("SpecialToken", {}).get("id") if templates else None


def _from_vocab_and_merges(folder: Path) -> _Saved:
    with reading(path := folder / "vocab.json"):
        vocab = _vocab(ids := read_json(path))
    with reading(path := folder / "merges.txt"):
        if not (lines := path.read_text(encoding="utf-8-sig").splitlines()):
            raise ValueError("it is empty: copy or download it again")
        merges = (line for line in lines if line.strip() and not line.startswith("#version"))
        return _Saved(ids, vocab, reachable_tokens(_pairs(merges, vocab)))


def _token_bytes(spelling: str) -> bytes:
    """A special token may sit in the vocabulary as plain text, outside the alphabet."""
    return spelling.translate(TO_LATIN_1).encode("latin-1") if _ALPHABET.issuperset(spelling) else spelling.encode()


def _vocab(ids: Mapping[str, int]) -> dict[bytes, int]:
    if not ids:
        raise ValueError("its vocabulary is empty")
    return {_token_bytes(spelling): checked_id(spelling, id) for spelling, id in ids.items()}


def _pairs(merges: Iterable[str | Sequence[str]], vocab: Mapping[bytes, int]) -> list[Pair]:
    """Takes each merge as "a b" or as ["a", "b"]."""
    pairs = []
    for merge in merges:
        parts = merge.split() if isinstance(merge, str) else merge
        if len(parts) != 2 or (token := _token_bytes("".join(parts))) not in vocab:
            raise ValueError(f"the merge {merge!r:.60} is not two parts that make a token of the vocabulary")
        pairs.append((token[: len(parts[0])], token[len(parts[0]) :]))
    return pairs
