"""Byte-level BPE: tiktoken does the merging, with the vocabulary of whichever checkpoint was loaded."""

import dataclasses
import re
from collections.abc import Iterable, Mapping, Sequence

import tiktoken

# GPT-2 cuts text into contractions, words, numbers, punctuation and white space. No token spans two pieces.
_PIECES = r"'(?:[sdmt]|ll|ve|re)| ?\p{L}++| ?\p{N}++| ?[^\s\p{L}\p{N}]++|\s+(?!\S)|\s"
# The lookahead above takes a stack frame for each character, and tiktoken panics at a million.
MAX_WHITESPACE_RUN = 500_000
_LONG_WHITESPACE = re.compile(rf"(?<!\s)\s{{{MAX_WHITESPACE_RUN + 1}}}")
# Far more than any context holds. Without a limit, a huge prompt would be tokenised only to be refused.
MAX_PROMPT_CHARACTERS = 1_000_000
# Unicode's white space. Python's has the separators U+001C to U+001F as well.
_WHITESPACE = "".join(char for char in map(chr, range(0x3001)) if char.isspace() and not "\x1c" <= char <= "\x1f")
_SURROGATE = re.compile("[\ud800-\udfff]")


@dataclasses.dataclass(frozen=True)
class AddedToken:
    """A string that is one token wherever it appears, such as <|endoftext|>. The fields are tokenizer.json's."""

    id: int
    content: str
    special: bool = False
    single_word: bool = False
    lstrip: bool = False
    rstrip: bool = False
    normalized: bool = False  # Matched only in the text that the others leave.


class Tokenizer:
    """Text to ids and back.

    Args:
      vocab: each ordinary token's id.
      merges: the token that each merge makes, the first to apply first.
      add_prefix_space: whether a space goes before text that starts without one.
      split_special_tokens: whether <|endoftext|> and its like stay plain text, unless `encode` is told otherwise.
      prompt_start: the ids that the model expects before a prompt: its BOS, or for GPT-2 itself none.
    """

    def __init__(
        self,
        vocab: Mapping[bytes, int],
        merges: Sequence[bytes] = (),
        added: Sequence[AddedToken] = (),
        *,
        add_prefix_space: bool = False,
        split_special_tokens: bool = False,
        prompt_start: Sequence[int] = (),
    ) -> None:
        # tiktoken has one number for a token's id and its merge's rank. Only GPT-2's own vocabulary is in that
        # order, so tiktoken gets ranks, and they are translated afterwards.
        ranked = list(dict.fromkeys([*(bytes([byte]) for byte in range(256)), *merges]))
        ranks = {token: rank for rank, token in enumerate(ranked)}
        self._bpe = tiktoken.Encoding("checkpoint", pat_str=_PIECES, mergeable_ranks=ranks, special_tokens={})
        self._id_of_rank = {rank: vocab[token] for token, rank in ranks.items() if token in vocab}
        self._bytes = {id: token for token, id in vocab.items()} | {token.id: token.content.encode() for token in added}
        self.added = {token.content: token for token in added}
        self._added_patterns = {True: _passes(added), False: _passes([token for token in added if not token.special])}
        self.split_special_tokens, self.prompt_start = split_special_tokens, list(prompt_start)
        self.vocab, self.merges, self.add_prefix_space = vocab, merges, add_prefix_space
        self.vocab_size = max(self._bytes) + 1
        self._skipped = [id for id in range(self.vocab_size) if id not in self._bytes]

    def encode(self, text: str, *, special: bool | None = None) -> list[int]:
        """The ids of `text`, with no BOS. With `special=False`, <|endoftext|> and its like stay plain text."""
        _check_text(text)
        return self._encode(text, self._added_patterns[not self.split_special_tokens if special is None else special])

    def encode_prompt(self, text: str) -> list[int]:
        """The ids of a text that the model reads first: `encode`'s, after `prompt_start` unless they begin with it."""
        ids, start = self.encode(text), self.prompt_start
        return ids if ids[: len(start)] == start else start + ids

    def decode(self, ids: Iterable[int]) -> str:
        """The text of `ids`. Bytes that are not UTF-8, such as half of an emoji, become U+FFFD."""
        return b"".join(map(self.token_bytes, ids)).decode(errors="replace")

    def token_bytes(self, id: int) -> bytes:
        """The bytes of one token, which need not be whole characters. An id that the vocabulary skips has none."""
        if not 0 <= id < self.vocab_size:
            raise ValueError(f"token id {id} is outside the vocabulary: ids run from 0 to {self.vocab_size - 1}")
        return self._bytes.get(int(id), b"")

    def unused_ids(self, rows: int) -> list[int]:
        """The rows of an embedding that spell nothing: padding, and ids that the vocabulary skips."""
        return [*(id for id in self._skipped if id < rows), *range(self.vocab_size, rows)]

    def _encode(self, text: str, patterns: Sequence[re.Pattern[str]]) -> list[int]:
        """Cuts out the added tokens that the first pattern finds, and leaves the text between them to the others."""
        if not patterns:
            return self._merge(text)
        parts = patterns[0].split(text)
        plain, added = parts[::2], [self.added[content] for content in parts[1::2]]
        for index, token in enumerate(added):
            if token.lstrip:
                plain[index] = plain[index].rstrip(_WHITESPACE)
            if token.rstrip:
                plain[index + 1] = plain[index + 1].lstrip(_WHITESPACE)
        ids = self._encode(plain[0], patterns[1:])
        for token, after in zip(added, plain[1:], strict=True):
            ids += [token.id, *self._encode(after, patterns[1:])]
        return ids

    def _merge(self, text: str) -> list[int]:
        if self.add_prefix_space and text and not text.startswith(" "):
            text = " " + text
        try:
            return [self._id_of_rank[rank] for rank in self._bpe.encode_ordinary(text)]
        except KeyError as error:
            missing = self._bpe.decode_single_token_bytes(error.args[0])
            raise ValueError(f"this vocabulary has no token for {missing!r}: take it out of the text") from None


def checked_prompt(prompt: str, name: str = "the prompt") -> str:
    """Refuses what no model could take, without tokenising it."""
    if len(prompt) > MAX_PROMPT_CHARACTERS:
        raise ValueError(f"{name} has more than {MAX_PROMPT_CHARACTERS:,} characters: cut it to fit the context")
    _check_text(prompt, name)
    return prompt


def _passes(tokens: Sequence[AddedToken]) -> list[re.Pattern[str]]:
    groups = [[token for token in tokens if token.normalized == normalized] for normalized in (False, True)]
    return [_any_of(group) for group in groups if group]


def _any_of(tokens: Sequence[AddedToken]) -> re.Pattern[str]:
    """Captures the longest of `tokens` that starts at a place."""
    choices = [
        rf"(?<!\w){re.escape(token.content)}(?!\w)" if token.single_word else re.escape(token.content)
        for token in sorted(tokens, key=lambda token: -len(token.content))
    ]
    return re.compile(f"({'|'.join(choices)})")


def _check_text(text: str, name: str = "the text") -> None:
    if not isinstance(text, str):
        raise ValueError(f"text must be a str, got {type(text).__name__}")
    if found := _SURROGATE.search(text):
        raise ValueError(
            f"{name} has a surrogate, U+{ord(found[0]):04X}, at character {found.start()}, which UTF-8 cannot"
            " encode: remove it, or check the encoding that the text was read with"
        )
    if len(text) > MAX_WHITESPACE_RUN and (found := _LONG_WHITESPACE.search(text)):
        raise ValueError(
            f"{name} has more than {MAX_WHITESPACE_RUN:,} white-space characters in a row, from character"
            f" {found.start()}: shorten that run"
        )
