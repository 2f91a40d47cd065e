"""Encoding a text of any size in bounded memory, with any tokenizer.

A cut changes the ids near it, and a text may have no safe place for one. So consecutive pieces overlap. The ids change
from one piece's to the next's in the middle of the overlap, far from both cuts, where the two are seen to agree.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator

CHARACTERS_AT_ONCE = 1 << 17
OVERLAP = 2048
# Inside a run such as "-----", the next piece must start where a token does. No token is longer than this.
_STARTS_TO_TRY = 256


def encode_pieces(encode: Callable[[str], list[int]], parts: Iterable[str]) -> Iterator[list[int]]:
    """Lists of ids which, joined, are `encode("".join(parts))`."""
    held: list[str] = []
    given: list[int] = []  # the first ids of the held text, which the piece before has already given
    size, limit = 0, CHARACTERS_AT_ONCE
    for part in parts:
        for start in range(0, len(part), CHARACTERS_AT_ONCE):
            held.append(part[start : start + CHARACTERS_AT_ONCE])
            if (size := size + len(held[-1])) < limit:
                continue
            ids = encode(text := "".join(held))
            if overlap := _find_overlap(encode, text, ids):
                text, settled, doubtful = overlap
                yield _after(given, ids[: len(ids) - doubtful])
                given = settled
            held, size, limit = [text], len(text), max(CHARACTERS_AT_ONCE, 2 * len(text))
    yield _after(given, encode("".join(held)))


def _find_overlap(encode: Callable[[str], list[int]], text: str, ids: list[int]) -> tuple[str, list[int], int] | None:
    """An ending of the text that has, away from its start, the same ids alone as it has in the text.

    Returns it, its first ids, which more text will not change, and the number of its other ids.
    """
    for length in range(OVERLAP, OVERLAP + _STARTS_TO_TRY):
        ending = encode(text[-length:])
        pairs = zip(ending, encode(text[-length : -OVERLAP // 2]), strict=False)
        settled = [id for id, _ in itertools.takewhile(lambda pair: pair[0] == pair[1], pairs)]
        shared = ending[len(settled) // 2 :]
        if len(shared) <= len(ids) and ids[len(ids) - len(shared) :] == shared:
            return text[-length:], settled, len(ending) - len(settled)
    return None


def _after(given: list[int], ids: list[int]) -> list[int]:
    if ids[: len(given)] != given:
        raise ValueError(
            f"this tokenizer's ids depend on text more than {OVERLAP // 2:,} characters away, so the text cannot be"
            " tokenised in pieces: shorten its longest runs of one character"
        )
    return ids[len(given) :]
