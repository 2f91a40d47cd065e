"""The two libraries that do the encoding: tiktoken for GPT-2's own tokenizer, and tokenizers for every other."""

import contextlib
import hashlib
import json
import re
from collections.abc import Iterator, Sequence
from typing import Any

import tiktoken
import tokenizers

from gpt2_jax.tokenization.definition import Definition, alias, steps, to_bytes, vocabulary, with_added_in_vocabulary

# GPT-2 splits text into contractions, words, numbers, punctuation and white space. No token spans two of these.
_GPT2_PATTERN = r"'(?:[sdmt]|ll|ve|re)| ?\p{L}++| ?\p{N}++| ?[^\s\p{L}\p{N}]++|\s+(?!\S)|\s"
_GPT2_SHA256 = "69122dc648c9eef97c5fc6eec302371d9d5b8f5c26ec9e098f6cb3eb44514024"
# No two tokens of this form can overlap in a text, so it does not matter which of them is looked for first.
_BRACKETED = re.compile(r"[<\[][^<>\[\]]+[>\]]")


def is_gpt2(definition: Definition) -> bool:
    """Whether this is GPT-2's own tokenizer, perhaps with a few more special tokens.

    tiktoken joins two parts whenever the result is a token, lowest id first, where tokenizers joins only the pairs
    that are listed, in their order. The two agree on GPT-2's vocabulary, but not on every other.
    """
    model, splitter = definition["model"], definition.get("pre_tokenizer") or {}
    if (
        (splitter.get("type"), splitter.get("use_regex", True)) != ("ByteLevel", True)
        or splitter.get("add_prefix_space", True)
        or definition.get("normalizer")
        or any(step.get("special_tokens") or "cls" in step for step in steps(definition.get("post_processor")))
        or any(model.get(field) for field in ("continuing_subword_prefix", "end_of_word_suffix", "ignore_merges"))
        or not all(map(_is_plain_special_token, definition["added_tokens"]))
        or "merges" not in model
    ):
        return False
    added = {token["content"] for token in definition["added_tokens"]}
    ordinary = sorted((id, spelling) for spelling, id in model["vocab"].items() if spelling not in added)
    merges = [merge if isinstance(merge, str) else " ".join(merge) for merge in model["merges"]]
    return hashlib.sha256(json.dumps([ordinary, merges]).encode()).hexdigest() == _GPT2_SHA256


def _is_plain_special_token(token: dict[str, Any]) -> bool:
    has_options = token["lstrip"] or token["rstrip"] or token["single_word"]
    return token["special"] and not has_options and bool(_BRACKETED.fullmatch(token["content"]))


class TiktokenEncoder:
    """For a definition that `is_gpt2`."""

    def __init__(self, definition: Definition) -> None:
        special = {token["content"]: token["id"] for token in definition["added_tokens"]}
        ranks = {to_bytes(token): id for token, id in definition["model"]["vocab"].items() if token not in special}
        self._encoding = tiktoken.Encoding("gpt2", pat_str=_GPT2_PATTERN, mergeable_ranks=ranks, special_tokens=special)

    def encode(self, text: str, special: bool) -> list[int]:
        return self._encoding.encode(text, allowed_special="all") if special else self._encoding.encode_ordinary(text)


class LibraryEncoder:
    """For any definition. It never truncates or pads, and never skips a merge as BPE dropout does."""

    def __init__(self, definition: Definition) -> None:
        definition = with_added_in_vocabulary(definition)
        model, self._unknown = dict(definition["model"]), None
        if "merges" in model:
            model |= {"type": "BPE", "dropout": None}  # Old files name no type, and the library would guess.
            # With no token for unknown characters, BPE would drop them silently. This one shows where it would.
            if model.get("unk_token") is None:
                self._unknown = max(vocabulary(definition).values()) + 1
                model["unk_token"] = alias(self._unknown)
                model["vocab"] = model["vocab"] | {model["unk_token"]: self._unknown}
        with _as_value_error():
            text = json.dumps(definition | {"model": model, "truncation": None, "padding": None})
            loaded: Any = tokenizers.Tokenizer.from_str(text)
            # From version 1 of the library, a tokenizer has to be compiled before it encodes.
            self._tokenizer = loaded.compile() if hasattr(loaded, "compile") else loaded
        for token in definition["added_tokens"]:
            if (id := self._tokenizer.token_to_id(token["content"])) != token["id"]:
                raise ValueError(f"the added token {token['content']!r} has id {token['id']}, but the next id is {id}")

    def encode(self, text: str) -> list[int]:
        ids = self._encode(text)
        if self._unknown is not None and self._unknown in ids:
            missing = next((letter for letter in dict.fromkeys(text) if self._unknown in self._encode(letter)), text)
            raise ValueError(f"this vocabulary has no token for {missing!r:.60}: take it out of the text")
        return ids

    def decode(self, ids: Sequence[int]) -> str:
        return self._tokenizer.decode(ids, skip_special_tokens=False)

    def added_before(self, text: str) -> list[int]:
        """The ids that the post-processor puts before a text."""
        bare, whole = self._encode(text), self._encode(text, add_special_tokens=True)
        return next(whole[:at] for at in range(len(whole) + 1) if whole[at : at + len(bare)] == bare)

    def _encode(self, text: str, add_special_tokens: bool = False) -> list[int]:
        with _as_value_error():
            return self._tokenizer.encode(text, add_special_tokens=add_special_tokens).ids


@contextlib.contextmanager
def _as_value_error() -> Iterator[None]:
    """Before version 1, the library's errors are of the class Exception itself."""
    try:
        yield
    except Exception as error:
        raise ValueError(f"the tokenizers library says: {error}") from None
