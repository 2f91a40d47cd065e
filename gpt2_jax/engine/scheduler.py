"""Which sequences run in the next launch, and in which pages. Plain Python: nothing here knows of JAX.

Sequences join in the order that they came, and when pages run out the youngest gives its own back. So the oldest always
makes progress, and none starves.

Prefill reads all of a prompt but its last token. That one is the first decode step's input, so a sequence starts the
same way whether its pages were just filled, shared, or filled again after it was preempted.
"""

import collections
import itertools
from typing import NamedTuple

from gpt2_jax.engine.pages import PageAllocator, page_hashes
from gpt2_jax.engine.sequence import Sequence

_LOOKAHEAD = 1024  # new tokens that a sequence is expected to need pages for

type Pages = list[tuple[Sequence, int]]  # a page of a sequence each, by the position of its first token


class Plan(NamedTuple):
    """One launch. The device runs launches in order, so a plan may count on all that earlier ones write."""

    prefill: Pages
    decode: list[tuple[Sequence, int]]  # a sequence each, with its number of steps


class Scheduler:
    def __init__(self, page_size: int, max_batch_size: int) -> None:
        self.page_size, self.max_batch_size, self.pages = page_size, max_batch_size, PageAllocator()
        self.waiting = collections.OrderedDict[Sequence, None]()
        self.running: dict[Sequence, None] = {}  # the oldest first

    def add(self, sequence: Sequence) -> None:
        self.waiting[sequence] = None

    def pages_for(self, tokens: int) -> int:
        return -(-tokens // self.page_size)

    def pages_wanted(self) -> int:
        """Enough for a full batch to run a good while with no preemption."""
        batch = [*self.running, *itertools.islice(self.waiting, max(self.max_batch_size - len(self.running), 0))]
        return sum(self.pages_for(len(one.ids) + one.queued + min(one.unscheduled, _LOOKAHEAD)) for one in batch)

    def schedule(self, steps: int, prefill_pages: int) -> Plan:
        """Plans up to `steps` decode steps for each sequence, after up to `prefill_pages` pages of prefill.

        The caller launches the plan, and then calls `launched`.
        """
        plan, preempted = Plan([], []), False
        for sequence in list(self.running):
            while sequence in self.running and not self._reserve(sequence, steps):
                self.preempt(next(reversed(self.running)))
                preempted = True
        # One that has had its last step launched still holds pages, but needs no row.
        active = [sequence for sequence in self.running if sequence.unscheduled]
        for sequence in active:
            self._prefill(sequence, plan, prefill_pages)
        while (
            self.waiting and not preempted and len(active) < self.max_batch_size and len(plan.prefill) < prefill_pages
        ):
            if not self._admit(sequence := next(iter(self.waiting)), steps):
                break
            active.append(sequence)
            self._prefill(sequence, plan, prefill_pages)
        # A new batch reads all its prompts first, so that no step runs part full. It does so over several launches,
        # because the device would stand idle while one for them all was planned.
        if len(plan.prefill) == prefill_pages > 0 and not any(one.generated + one.queued for one in active):
            return plan
        for sequence in active:
            if sequence.is_decoding and not (sequence.matcher and sequence.queued):
                most = sequence.matcher.prepare(steps) if sequence.matcher else steps
                plan.decode.append((sequence, min(most, sequence.unscheduled)))
        return plan

    def launched(self, plan: Plan) -> None:
        for sequence, steps in plan.decode:
            sequence.queued += steps

    def finish(self, sequence: Sequence, outcome: str | BaseException) -> None:
        """Ends it, wherever it is. Its full pages stay to be found, as by a chat's next turn."""
        if sequence in self.running:
            if not isinstance(outcome, BaseException):
                self._remember(sequence, len(sequence.ids) - 1 if sequence.is_decoding else 0)
            self._release(sequence)
        self.waiting.pop(sequence, None)
        sequence.publish(outcome)

    def preempt(self, sequence: Sequence) -> None:
        """Takes its pages, and puts it first in the queue. The tokens of steps already launched still count."""
        self._remember(sequence, len(sequence.ids) - 1 if sequence.is_decoding else 0)
        self._release(sequence)
        self.waiting[sequence] = None
        self.waiting.move_to_end(sequence, last=False)

    def restart(self) -> None:
        """For when the launches in flight, and the pages' contents, are lost."""
        for sequence in reversed(list(self.running)):
            self.preempt(sequence)
        for sequence in self.waiting:
            sequence.queued = 0
        self.pages.forget()

    def _admit(self, sequence: Sequence, steps: int) -> bool:
        if sequence.queued:  # It was preempted, and some of its tokens have yet to be read.
            return False
        cached = self.pages.find(self._hashes(sequence, len(sequence.ids) - 1))
        needed, free = self._pages_needed(sequence, steps), self.pages.free
        if needed > free and needed - self.pages.in_use(cached) > free:  # The first test mostly saves the count.
            return False
        self.pages.share(cached)
        sequence.pages, sequence.prefilled = cached, len(cached) * self.page_size
        self.running[sequence] = self.waiting.pop(sequence)
        return self._reserve(sequence, steps)

    def _prefill(self, sequence: Sequence, plan: Plan, most: int) -> None:
        if sequence.is_decoding:
            return
        end = len(sequence.ids) - 1
        starts = range(sequence.prefilled, end, self.page_size)[: most - len(plan.prefill)]
        plan.prefill.extend((sequence, start) for start in starts)
        done = min(sequence.prefilled + len(starts) * self.page_size, end)
        self._remember(sequence, done)  # at once, so that even a sequence in this same launch can share them
        sequence.prefilled, sequence.is_decoding = done, done == end

    def _pages_needed(self, sequence: Sequence, steps: int) -> int:
        return self.pages_for(len(sequence.ids) + sequence.queued + min(steps, sequence.unscheduled))

    def _reserve(self, sequence: Sequence, steps: int) -> bool:
        missing = self._pages_needed(sequence, steps) - len(sequence.pages)
        if missing > self.pages.free:
            return False
        sequence.pages.extend(self.pages.take() for _ in range(missing))
        return True

    def _hashes(self, sequence: Sequence, tokens: int) -> list[bytes]:
        """Of the full pages among its first `tokens`."""
        hashes, size = sequence.hashes, self.page_size
        if len(hashes) < tokens // size:
            hashes += page_hashes(hashes[-1] if hashes else b"", sequence.ids[len(hashes) * size : tokens], size)
        return hashes[: tokens // size]

    def _remember(self, sequence: Sequence, tokens: int) -> None:
        """Lets later prompts find its full pages that lie past those prefilled, among its first `tokens`."""
        first = sequence.prefilled // self.page_size
        for page, hash in zip(sequence.pages[first:], self._hashes(sequence, tokens)[first:], strict=False):
            self.pages.remember(page, hash)

    def _release(self, sequence: Sequence) -> None:
        self.pages.release(sequence.pages)
        sequence.pages, sequence.is_decoding = [], False
        del self.running[sequence]
