"""From a sequence's ids to its text, all at once or as they arrive."""

import asyncio
import codecs
import collections
import contextlib
import dataclasses
import threading
import weakref
from collections.abc import AsyncIterator, Callable, Iterator

from gpt2_jax.engine.sequence import Progress, Sequence


@dataclasses.dataclass(frozen=True)
class Completion:
    """What the model added to a prompt."""

    text: str  # without the EOS, and cut before a stop string
    tokens: list[int]  # uncut, EOS included
    logprobs: list[float]  # of `tokens`, under the model's own distribution
    finish_reason: str | None  # "eos", "stop", "length", "banned" or "cancelled"; None while a stream is unfinished
    top_logprobs: list[dict[int, float]] | None = None  # for each token, the likeliest ids, likeliest first


class Detokenizer:
    """Follows one sequence. It holds back half a character, and anything that may turn out to begin a stop string.

    It joins the tokens' bytes, since for some tokenizers `decode` drops the space before the first word.
    """

    def __init__(self, sequence: Sequence, prompt_length: int) -> None:
        self._sequence, self._start, self._stops = sequence, prompt_length, sequence.settings.stop_strings
        self._decoder, self._held = codecs.getincrementaldecoder("utf-8")("replace"), b""
        self._pieces: list[str] = []
        self.count, self.reason = 0, None  # the tokens read, and the finish reason once that has been

    def read(self, progress: Progress, most: int | None = None) -> str:
        """Takes in the new tokens, or the first `most` of them. Returns the text that is now certain."""
        count = progress.generated if most is None else min(progress.generated, self.count + most)
        outcome = progress.outcome if count == progress.generated else None
        if isinstance(outcome, BaseException):
            if count == self.count:
                raise outcome
            outcome = None
        tokens = self._sequence.ids[self._start + self.count : self._start + count - (outcome == "eos")]
        data = self._held + b"".join(map(self._sequence.settings.spell, tokens))
        end = self._certain(data) if outcome is None else self._before_stop(data)
        self._pieces.append(self._decoder.decode(data[:end], final=outcome is not None))
        self._held, self.count, self.reason = data[end:], count, outcome  # type: ignore[assignment]
        return self._pieces[-1]

    def completion(self) -> Completion:
        sequence, count = self._sequence, self.count
        top = sequence.top_logprobs[:count] if sequence.settings.sampling.top_logprobs else None
        tokens = sequence.ids[self._start : self._start + count].tolist()
        return Completion("".join(self._pieces), tokens, sequence.logprobs[:count], self.reason, top)

    def _before_stop(self, data: bytes) -> int:
        return min((data.index(stop) for stop in self._stops if stop in data), default=len(data))

    def _certain(self, data: bytes) -> int:
        """How many bytes come before the longest ending that a stop string starts with."""
        first = max(len(data) - max(map(len, self._stops), default=0), 0)
        doubtful = (at for at in range(first, len(data)) if any(stop.startswith(data[at:]) for stop in self._stops))
        return next(doubtful, len(data))


def completion_of(sequence: Sequence) -> Completion:
    """Of one that has finished."""
    detokenizer = Detokenizer(sequence, len(sequence.ids) - sequence.generated)
    detokenizer.read(sequence.progress)
    return detokenizer.completion()


class _Signal:
    """Wakes whoever waits for a sequence: a thread, or a task of an event loop."""

    def __init__(self) -> None:
        self.event = threading.Event()
        self.wake_task: Callable[[], object] = lambda: None

    def __call__(self, _: object = None) -> None:
        self.event.set()
        with contextlib.suppress(RuntimeError):  # The loop has closed.
            self.wake_task()


class Stream(Iterator[str], AsyncIterator[str]):
    """Pieces of one completion's text, for `for` or `async for`. It starts at once, and ends if it is dropped."""

    def __init__(self, sequence: Sequence, start: Callable[[], None], cancel: Callable[[], None]) -> None:
        self._sequence, self._detokenizer = sequence, Detokenizer(sequence, len(sequence.ids))
        self._signal = sequence.notify = _Signal()
        self._cancel, self._is_cancelled = weakref.finalize(self, cancel), False
        self._cancel.atexit = False
        start()

    @property
    def completion(self) -> Completion:
        """The completion so far. Its text is the pieces that have been returned."""
        completion = self._detokenizer.completion()
        is_cut = self._is_cancelled and completion.finish_reason is None
        return dataclasses.replace(completion, finish_reason="cancelled") if is_cut else completion

    def result(self) -> Completion:
        """Waits for the end, and gives the whole completion."""
        collections.deque(self, maxlen=0)
        return self.completion

    def cancel(self) -> None:
        """Ends the stream where it has been read to, and frees its pages. Any thread may call it."""
        self._is_cancelled = True
        self.close()

    def close(self) -> None:
        """The same, but `completion.finish_reason` stays None."""
        self._cancel()
        self._signal()

    def __next__(self) -> str:
        """A piece is one token's text, where that is certain."""
        while True:
            self._signal.event.clear()
            if piece := self._take(1):
                return piece
            if self._is_over:
                raise StopIteration
            try:
                self._signal.event.wait()
            except KeyboardInterrupt:
                self.close()
                raise

    async def __anext__(self) -> str:
        """A piece is all the text that is ready, so that a server sends few and large messages when it is busy."""
        loop, woken = asyncio.get_running_loop(), asyncio.Event()
        self._signal.wake_task = lambda: loop.call_soon_threadsafe(woken.set)
        while not (piece := self._take(None)):
            if self._is_over:
                raise StopAsyncIteration
            await woken.wait()
            woken.clear()
        return piece

    @property
    def _is_over(self) -> bool:
        return self._detokenizer.reason is not None or not self._cancel.alive

    def _take(self, most: int | None) -> str:
        """Text that is ready, if there is any."""
        while not self._is_over and (progress := self._sequence.progress) != (self._detokenizer.count, None):
            if piece := self._detokenizer.read(progress, most):
                return piece
        return ""
