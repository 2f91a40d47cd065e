"""A text's score, and its words'."""

import bisect
import dataclasses
import itertools
import math
import re


@dataclasses.dataclass(frozen=True)
class Word:
    """`text` is the scored text's [start:end]."""

    text: str
    start: int
    end: int
    logprob: float


@dataclasses.dataclass(frozen=True)
class Score:
    """How likely each token of a text is, given all before it. Logarithms are natural.

    A first token with nothing before it, not even a BOS, is given and not predicted: its numbers are all 0.
    """

    tokens: list[int]
    logprobs: list[float]
    is_greedy: bool  # whether every token was the likeliest
    text: str
    offsets: list[tuple[int, int]]  # each token's (start, end) in `text`; together they cover it, with no overlap
    entropies: list[float]  # of the distribution that each token was scored in
    ranks: list[int]  # 1 for the likeliest token
    top_logprobs: list[dict[int, float]] | None  # for each token, the likeliest ids, likeliest first
    # Before each token and after the last: the log-probability of a word boundary, if one is there, and otherwise 0.
    boundary_logprobs: list[float] = dataclasses.field(repr=False)

    def words(self, *, boundary_correction: bool = False) -> list[Word]:
        """The text's words, split at white space. A word's tokens include those of the white space before it.

        Args:
          boundary_correction: a space shows that the word before it has ended, so its probability is moved to that
            word, as in Pimentel and Meister (2024), "How to Compute the Probability of a Word".
        """
        starts = [start for start, _ in self.offsets]
        spans: list[tuple[int, int]] = []
        firsts: list[int] = []  # each word's first token
        for found in re.finditer(r"\S+", self.text):
            first = bisect.bisect_left(starts, spans[-1][1]) if spans else 0
            if spans and (first == len(starts) or starts[first] > found.start()):
                spans[-1] = spans[-1][0], found.end()  # One token reaches into both words, so they count as one.
            else:
                spans.append(found.span())
                firsts.append(first)
        words = []
        for (start, end), (first, after) in zip(spans, itertools.pairwise([*firsts, len(starts)]), strict=True):
            logprob = math.fsum(self.logprobs[first:after])
            if boundary_correction:
                logprob += self.boundary_logprobs[after] - self.boundary_logprobs[first]
            words.append(Word(self.text[start:end], start, end, logprob))
        return words
