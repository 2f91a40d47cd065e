"""Which pages of the cache are free, shared, or worth keeping for a later prompt. Plain Python."""

import collections
import functools
import hashlib
from array import array
from typing import Any

SCRATCH = 0  # The page that padding reads and writes. No sequence gets it.


def page_hashes(previous: bytes, ids: array[int], page_size: int) -> list[bytes]:
    """Names each full page of `ids` by every token up to its end, given the hash of the page before the first."""
    data, size = ids.tobytes(), page_size * ids.itemsize
    return [previous := _chained(previous + data[end - size : end]) for end in range(size, len(data) + 1, size)]


@functools.lru_cache(maxsize=512)  # Prompts that share a prefix tend to come together.
def _chained(data: bytes) -> bytes:
    return hashlib.sha256(data).digest()


class PageAllocator:
    """Pages 1 to `count`, counted by reference. A full page keeps its contents until its place is needed."""

    def __init__(self) -> None:
        self._users = [0]  # of each page, from SCRATCH on
        self._unused = collections.OrderedDict[int, None]()  # the first to be taken first
        self._by_hash: dict[bytes, int] = {}
        self._hash_of: dict[int, bytes] = {}

    @property
    def count(self) -> int:
        return len(self._users) - 1

    @property
    def free(self) -> int:
        return len(self._unused)

    def grow(self, count: int) -> None:
        for page in range(self.count + 1, count + 1):
            self._users.append(0)
            self._shelve(page)

    def take(self) -> int:
        """An empty page if there is one, and otherwise the one that was used longest ago."""
        page, _ = self._unused.popitem(last=False)
        if page in self._hash_of:
            del self._by_hash[self._hash_of.pop(page)]
        self._users[page] = 1
        return page

    def find(self, hashes: list[bytes]) -> list[int]:
        """The pages that hold these, up to the first that none does."""
        found: list[Any] = [*map(self._by_hash.get, hashes), None]
        return found[: found.index(None)]

    def in_use(self, pages: list[int]) -> int:
        return sum(self._users[page] > 0 for page in pages)

    def share(self, pages: list[int]) -> None:
        for page in pages:
            if not self._users[page]:
                del self._unused[page]
            self._users[page] += 1

    def remember(self, page: int, hash: bytes) -> None:
        """Lets `find` give this page, unless another already holds the same tokens."""
        if self._by_hash.setdefault(hash, page) == page:
            self._hash_of[page] = hash

    def forget(self) -> None:
        """For when the pages' contents are lost, or were made by other weights."""
        self._by_hash.clear()
        self._hash_of.clear()

    def release(self, pages: list[int]) -> None:
        for page in reversed(pages):  # A page is of no use without those before it, so the last is evicted first.
            self._users[page] -= 1
            if not self._users[page]:
                self._shelve(page)

    def _shelve(self, page: int) -> None:
        self._unused[page] = None
        self._unused.move_to_end(page, last=page in self._hash_of)
