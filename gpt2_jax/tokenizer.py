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


class Tokenizer:
    """Text to ids and back.

    Args:
      vocab: each ordinary token's id.
      merges: the token that each merge makes, the first to apply first.
      add_prefix_space: whether a space goes before text that starts without one.
    """

    def __init__(
        self,
        vocab: Mapping[bytes, int],
        merges: Sequence[bytes] = (),
        added: Sequence[AddedToken] = (),
        *,
        add_prefix_space: bool = False,
    ) -> None:
        # tiktoken has one number for a token's id and its merge's rank. Only GPT-2's own vocabulary is in that
        # order, so tiktoken gets ranks, and they are translated afterwards.
        ranked = list(dict.fromkeys([*(bytes([byte]) for byte in range(256)), *merges]))
        ranks = {token: rank for rank, token in enumerate(ranked)}
        self._bpe = tiktoken.Encoding("checkpoint", pat_str=_PIECES, mergeable_ranks=ranks, special_tokens={})
        self._id_of_rank = {rank: vocab[token] for token, rank in ranks.items() if token in vocab}
        self._bytes = {id: token for token, id in vocab.items()} | {token.id: token.content.encode() for token in added}
        self.added = {token.content: token for token in added}
        self._added_pattern = {True: _any_of(added), False: _any_of([token for token in added if not token.special])}
        self.vocab, self.merges, self.add_prefix_space = vocab, merges, add_prefix_space
        self.vocab_size = max(self._bytes) + 1

    def encode(self, text: str, *, special: bool = True) -> list[int]:
        """The ids of `text`, with no BOS. With `special=False`, <|endoftext|> and its like stay plain text."""
        _check_text(text)
        parts = self._added_pattern[special].split(text)
        plain, added = parts[::2], [self.added[content] for content in parts[1::2]]
        for index, token in enumerate(added):
            if token.lstrip:
                plain[index] = plain[index].rstrip(_WHITESPACE)
            if token.rstrip:
                plain[index + 1] = plain[index + 1].lstrip(_WHITESPACE)
        ids = self._merge(plain[0])
        for token, after in zip(added, plain[1:], strict=True):
            ids += [token.id, *self._merge(after)]
        return ids

    def decode(self, ids: Iterable[int]) -> str:
        """The text of `ids`. Bytes that are not UTF-8, such as half of an emoji, become U+FFFD."""
        return b"".join(map(self.token_bytes, ids)).decode(errors="replace")

    def token_bytes(self, id: int) -> bytes:
        """The bytes of one token, which need not be whole characters. An id that the vocabulary skips has none."""
        if not 0 <= id < self.vocab_size:
            raise ValueError(f"token id {id} is outside the vocabulary: ids run from 0 to {self.vocab_size - 1}")
        return self._bytes.get(int(id), b"")

    def _merge(self, text: str) -> list[int]:
        if self.add_prefix_space and text and not text.startswith(" "):
            text = " " + text
        try:
            return [self._id_of_rank[rank] for rank in self._bpe.encode_ordinary(text)]
        except KeyError as error:
            missing = self._bpe.decode_single_token_bytes(error.args[0])
            raise ValueError(f"this vocabulary has no token for {missing!r}: take it out of the text") from None


def _any_of(tokens: Sequence[AddedToken]) -> re.Pattern[str]:
    """Captures the longest of `tokens` that starts at a place. With no tokens it never matches."""
    choices = [
        rf"(?<!\w){re.escape(token.content)}(?!\w)" if token.single_word else re.escape(token.content)
        for token in sorted(tokens, key=lambda token: -len(token.content))
    ]
    return re.compile(f"({'|'.join(choices) or '(?!)'})")


def _check_text(text: str) -> None:
    if not isinstance(text, str):
        raise ValueError(f"text must be a str, got {type(text).__name__}")
    if found := _SURROGATE.search(text):
        raise ValueError(
            f"the text has a surrogate, U+{ord(found[0]):04X}, at character {found.start()}, which UTF-8 cannot"
            " encode: remove it, or check the encoding that the text was read with"
        )
    if len(text) > MAX_WHITESPACE_RUN and (found := _LONG_WHITESPACE.search(text)):
        raise ValueError(
            f"the text has more than {MAX_WHITESPACE_RUN:,} white-space characters in a row, from character"
            f" {found.start()}: shorten that run"
        )
