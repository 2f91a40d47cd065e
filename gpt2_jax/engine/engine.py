"""The loop that serves every caller of one model: schedule, launch, read."""

import collections
import concurrent.futures
import functools
import queue
import weakref
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax
import numpy as np

from gpt2_jax.cache import default_dtype
from gpt2_jax.checks import check_integer
from gpt2_jax.engine.executor import Executor, Source, Worker
from gpt2_jax.engine.scheduler import Plan, Scheduler
from gpt2_jax.engine.sequence import Sequence, as_dicts
from gpt2_jax.engine.sizes import Sizes, padded
from gpt2_jax.generation.stops import FinishReason
from gpt2_jax.models import not_finite
from gpt2_jax.runner import Snapshot

_LAUNCHES_IN_FLIGHT = 2


class Stats(NamedTuple):
    running: int
    waiting: int
    pages: int
    pages_in_use: int
    prefilled_tokens: int  # in all, less those that were found in the cache
    generated_tokens: int


class Engine:
    """Any thread may call its public methods. The others run on its own, which starts with the first sequence."""

    def __init__(self, max_batch_size: int | None = None, cache_tokens: int | None = None) -> None:
        self.max_batch_size = (
            None if max_batch_size is None else check_integer("max_batch_size", max_batch_size, 1, 4096)
        )
        self.cache_tokens = None if cache_tokens is None else check_integer("cache_tokens", cache_tokens, 2)
        self._launcher, self._planner = Worker(), Worker()
        self._messages = queue.SimpleQueue[Callable[[], None]]()
        self._is_summoned = False
        self._sizes = weakref.WeakKeyDictionary[Snapshot, dict[Any, Sizes]]()
        self._backlog = collections.OrderedDict[Sequence, Source]()  # waiting for another source's sequences to end
        self._launches = collections.deque[tuple[Plan, concurrent.futures.Future[Any]]]()
        self._scheduler = Scheduler(1, 1)
        self._layout: object = None  # what the pool was made for
        self._device: Any = None
        self._filled_by: Callable[[], Snapshot | None] = lambda: None
        self._prefilled = self._generated = 0

    @property
    def stats(self) -> Stats:
        scheduler, pages = self._scheduler, self._scheduler.pages
        sequences = len(scheduler.running), len(scheduler.waiting) + len(self._backlog)
        return Stats(*sequences, pages.count, pages.count - pages.free, self._prefilled, self._generated)

    def sizes(self, source: Source) -> Sizes:
        known = self._sizes.setdefault(source.snapshot, {})
        if source.device not in known:
            known[source.device] = Sizes.choose(source.snapshot.runner.model, self.max_batch_size, self.cache_tokens)
        return known[source.device]

    def submit(self, source: Source, sequences: list[Sequence]) -> None:
        processors = ((one, one.settings.sampling.logits_processor) for one in sequences)
        sources = {one: source if own is None else source._replace(logits_processor=own) for one, own in processors}
        self._send(functools.partial(self._backlog.update, sources))

    def cancel(self, sequences: Iterable[Sequence]) -> None:
        if unfinished := [sequence for sequence in sequences if not sequence.is_done]:
            self._send(functools.partial(self._end, unfinished, "cancelled"))

    def run[T](self, function: Callable[[], T]) -> T:
        """Runs other work on the device, between two launches. The caller only waits, so Ctrl-C reaches it at once."""
        return self._launcher.submit(function).result()

    def warm_up(self, source: Source) -> None:
        """Gives the pool its full size, and compiles every program for that."""

        def warm_up() -> None:
            self._serve()
            self._use(source)
            self._grow(source, self._executor.sizes.pools[-1])
            self._executor.warm_up(source)

        with jax.default_device(source.device):  # as in `_serve`, since jit keeps programs apart by it
            self._planner.submit(warm_up).result()

    def _send(self, message: Callable[[], None]) -> None:
        self._messages.put(message)
        if not self._is_summoned:  # A busy engine may never return to take another call, and they would pile up.
            self._is_summoned = True
            self._planner.submit(self._serve)

    def _serve(self) -> None:
        """Runs each source's sequences in turn, until there are none."""
        self._is_summoned = False
        self._take_messages()
        while self._backlog and not self._planner.closed.is_set():
            source = next(iter(self._backlog.values()))
            try:
                with jax.default_device(source.device):
                    self._use(source)
                    while self._has_work(source):
                        self._step(source)
            except Exception as error:
                self._fail(source, error)

    def _take_messages(self) -> None:
        while not self._messages.empty():
            self._messages.get()()

    def _has_work(self, source: Source) -> bool:
        self._take_messages()
        while self._backlog and next(iter(self._backlog.values())) == source:
            self._scheduler.add(self._backlog.popitem(last=False)[0])
        is_busy = self._scheduler.running or self._scheduler.waiting or self._launches
        return bool(is_busy) and not self._planner.closed.is_set()

    def _use(self, source: Source) -> None:
        """The pool stays for any model of the same shapes, but its contents only for the very same model."""
        if self._layout is not None and self._filled_by() is source.snapshot and self._device == source.device:
            return
        model, sizes = source.snapshot.runner.model, self.sizes(source)
        shape = len(model.h), model.config.num_key_value_heads, model.config.head_dim, model.config.vocab_size
        layout = shape, default_dtype(model), sizes
        if layout != self._layout or source.device != self._device:
            self._executor, self._scheduler = (
                Executor(sizes, self._launcher),
                Scheduler(sizes.page_size, sizes.rows[-1]),
            )
        self._scheduler.pages.forget()
        self._layout, self._device, self._filled_by = layout, source.device, weakref.ref(source.snapshot)

    def _fail(self, source: Source, error: Exception) -> None:
        """Whatever failed may have used up the pool, so every running sequence is lost. The others start afresh."""
        self._discard_launches()
        scheduler = self._scheduler
        lost = [*scheduler.running] or [*scheduler.waiting] or [*self._backlog][:1]
        for sequence in reversed(scheduler.waiting):
            self._backlog[sequence], sequence.queued = source, 0
            self._backlog.move_to_end(sequence, last=False)
        self._layout = None
        scheduler.waiting.clear()
        self._end(lost, error)

    def _step(self, source: Source) -> None:
        """Launches if it can, and otherwise reads the oldest launch."""
        scheduler, sizes = self._scheduler, self._executor.sizes
        # A grammar needs each token before it can say what may follow, so with one there is no running ahead.
        if len(self._launches) < (1 if any(one.matcher for one in scheduler.running) else _LAUNCHES_IN_FLIGHT):
            if scheduler.pages.count < sizes.pools[-1]:
                self._grow(source, padded(sizes.pools, scheduler.pages_wanted()))
            plan = scheduler.schedule(*sizes.launch(scheduler))
            if plan.prefill or plan.decode:
                self._launches.append((plan, self._executor.launch(source, plan, is_idle=not self._launches)))
                self._prefilled += sum(min(sizes.page_size, len(one.ids) - 1 - start) for one, start in plan.prefill)
                scheduler.launched(plan)
                return
        plan, launch = self._launches.popleft()
        self._read(source, plan, *launch.result())

    def _grow(self, source: Source, pages: int) -> None:
        if pages > self._scheduler.pages.count:
            self._executor.grow(source, pages)
            self._scheduler.pages.grow(pages)

    def _read(self, source: Source, plan: Plan, result: jax.Array, top: tuple[jax.Array, jax.Array]) -> None:
        rows = np.asarray(result)[: len(plan.decode)]
        if FinishReason.TIMED_OUT in rows[:, 1]:
            source.snapshot.give_up_persistent()
            self._discard_launches()
            self._scheduler.restart()
            return
        tokens, bits = np.split(rows[:, 2:], 2, axis=1)
        logprobs = bits.view(np.float32)
        for row, ((sequence, steps), (count, reason)) in enumerate(zip(plan.decode, rows[:, :2].tolist(), strict=True)):
            sequence.queued -= steps
            if sequence.is_done:
                continue
            width = sequence.settings.sampling.top_logprobs
            ranks = as_dicts(*(np.asarray(part)[row, :count, :width] for part in top)) if width else []
            self._generated += count
            outcome = sequence.extend(tokens[row, :count].tolist(), logprobs[row, :count].tolist(), ranks)
            if outcome is None and reason == FinishReason.BANNED:
                outcome = "banned"
            elif outcome is None and reason == FinishReason.NOT_FINITE:
                outcome = not_finite(source.snapshot.runner.model)
            if outcome is None:
                sequence.publish()
            else:
                self._scheduler.finish(sequence, outcome)

    def _end(self, sequences: list[Sequence], outcome: str | BaseException) -> None:
        for sequence in sequences:
            self._backlog.pop(sequence, None)
            if not sequence.is_done:
                self._scheduler.finish(sequence, outcome)

    def _discard_launches(self) -> None:
        concurrent.futures.wait([launch for _, launch in self._launches])
        self._launches.clear()
