"""Where each token is in the text that it came from. Neither tiktoken nor version 1 of tokenizers says."""

import codecs
import functools
import itertools
import unicodedata
from collections.abc import Callable, Iterator, Sequence

_DROPPABLE = ("Mn", "Cc", "Cf")  # what normalizers may remove: accents, and control and format characters
_LOOK_AHEAD = 4  # tokens, by which the place is found again after an unknown one


def token_ends(
    tokens: Sequence[bytes], is_special: Sequence[bool], text: str, drops: Callable[[str], bool]
) -> list[int]:
    """The index in `text` at which each token ends. A character belongs to the token that completes it.

    `drops` says whether the tokenizer removes a character.
    """
    decoder = codecs.getincrementaldecoder("utf-8")("replace")
    pieces = [decoder.decode(token, final=index == len(tokens)) for index, token in enumerate(tokens, 1)]
    if "".join(pieces) == text:
        return list(itertools.accumulate(map(len, pieces)))

    # The tokenizer has changed the text. The two are compared without case, white space or compatibility forms.
    @functools.cache
    def fold(character: str) -> str:
        parts = unicodedata.normalize("NFKD", unicodedata.normalize("NFKD", character).casefold())
        return "".join(c for c in parts if not (c.isspace() or (unicodedata.category(c) in _DROPPABLE and drops(c))))

    places = [index for index, character in enumerate(text) for _ in fold(character)] + [len(text)]
    keys = ["".join(map(fold, piece)) for piece in pieces]
    ends, end = [], 0
    for piece, count in zip(pieces, _matched(keys, is_special, "".join(map(fold, text)), places), strict=True):
        # What lies between this token's last character and the next token's first is white space, or was dropped.
        end = max(end, min(places[count - 1] + 1, places[count])) if count else end
        while end < places[count] and not text[end].isspace():
            end += 1
        for _ in range(len(piece) - len(piece.rstrip())):
            end += end < places[count] and text[end].isspace()
        ends.append(end)
    return [*ends[:-1], len(text)]


def _matched(keys: list[str], is_special: Sequence[bool], folded: str, places: list[int]) -> Iterator[int]:
    """How many characters of `folded` each token and those before it account for."""
    at = index = 0
    while index < len(keys):
        if folded.startswith(keys[index], at):
            at, index = at + len(keys[index]), index + 1
            yield at
            continue
        # Tokens such as <unk> do not spell their text. They share what lies before the next tokens that do.
        after, found = _next_match(keys, is_special, folded, index + 1, at + 1)
        cuts: Sequence[int] = [cut for cut in range(at + 1, found) if places[cut] > places[cut - 1] + 1]
        if len(cuts) < (count := sum(map(bool, keys[index:after])) - 1):
            cuts = range(at + 1, found)  # There are too few words, so each token is a character.
        shares = iter(cuts[:count])
        for key in keys[index:after]:
            at = next(shares, found) if key else at
            yield at
        index = after


def _next_match(keys: list[str], is_special: Sequence[bool], folded: str, index: int, at: int) -> tuple[int, int]:
    """The first ordinary token from `index` on that `folded` has from `at` on, and its place there."""
    for first in range(index, len(keys)):
        following = itertools.takewhile(lambda one: not is_special[one], range(first, len(keys))[:_LOOK_AHEAD])
        if (wanted := "".join(keys[one] for one in following)) and (found := folded.find(wanted, at)) >= 0:
            return first, found
    return len(keys), len(folded)
