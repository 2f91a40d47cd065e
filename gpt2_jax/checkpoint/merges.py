"""Which of a vocabulary's merges can ever apply.

transformers joins two tokens only if that pair is listed, and tiktoken whenever the result is a token. They agree on
a vocabulary that was trained in one go. One that was extended with another language's merges has tokens that no text
reaches, because an older merge takes their bytes first. With those left out, the two agree again.
"""

import hashlib
import itertools
from collections.abc import Callable, Sequence

type Pair = tuple[bytes, bytes]

# GPT-2's own merges, which most checkpoints have, all apply. Finding that out again would slow every start.
_GPT2_SHA256 = "926f6a98bde1a0847d5e2be2a5a9cbc236bc5121a251d2268a1c97d2f24e4ff4"


def reachable_tokens(merges: Sequence[Pair]) -> list[bytes]:
    """The tokens whose own bytes merge into them, in the order of the merges that complete them."""
    if hashlib.sha256(b"\n".join(map(b"\t".join, merges))).hexdigest() != _GPT2_SHA256:
        ranks = {pair: rank for rank, pair in enumerate(merges)}
        merges = [pair for pair in merges if last_parts(b"".join(pair), ranks.get) == pair]
    return list(map(b"".join, merges))


def last_parts(token: bytes, rank_of: Callable[[Pair], int | None]) -> tuple[bytes, ...]:
    """Merges the token's bytes until two parts are left, or until no merge applies."""
    parts = [token[at : at + 1] for at in range(len(token))]
    while len(parts) > 2:
        ranked = [(rank, at) for at, rank in enumerate(map(rank_of, itertools.pairwise(parts))) if rank is not None]
        if not ranked:
            break
        _, at = min(ranked)
        parts[at : at + 2] = [parts[at] + parts[at + 1]]
    return tuple(parts)
