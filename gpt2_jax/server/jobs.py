"""One request's completions: checked, run in the engine, and handed to the event loop."""

import asyncio
import collections
import contextlib
import functools
from collections.abc import AsyncGenerator, Callable, Iterator
from typing import Any

import numpy as np

from gpt2_jax.engine import results
from gpt2_jax.engine.options import for_chat
from gpt2_jax.engine.request import encode_chat, is_ids
from gpt2_jax.engine.sequence import Sequence
from gpt2_jax.engine.stream import Completion, Detokenizer
from gpt2_jax.language_model import LanguageModel
from gpt2_jax.models.inputs import check_ids
from gpt2_jax.progress import ProgressBar
from gpt2_jax.server.protocol import Body, ChatBody, CompletionBody
from gpt2_jax.tokenization import checked_prompt

type Piece = tuple[int, Completion]  # a choice's index, and what it has added since its last piece


class Job:
    """Making one checks the whole request, and runs nothing. Choice i is sample i % n of prompt i // n."""

    def __init__(self, lm: LanguageModel, body: Body) -> None:
        self._lm, self._body, options = lm, body, body.options()
        if isinstance(body, ChatBody):
            most = body.max_completion_tokens or body.max_tokens
            options |= {"max_new_tokens": most} if most else {"max_length": lm.config.max_position_embeddings}
            call = lm.call(for_chat(lm.config, lm.tokenizer, options, lm.generation_defaults), 1)
            self._requests = [call.check(0, encode_chat(lm.tokenizer, body.plain_messages()), "the chat")]
        else:
            assert isinstance(body, CompletionBody)
            call = lm.call(options | {"max_new_tokens": body.max_tokens or 1}, len(body.prompt))
            self._requests = [call.check(*pair) for pair in enumerate(body.prompt)] if body.max_tokens else []
        self._source, self.is_search = call.source, call.settings.sampling.beams > 1 and bool(self._requests)
        self.prompts: list[list[int]] = [request.ids.tolist() for request in self._requests]
        if isinstance(body, CompletionBody) and not body.max_tokens:
            self.prompts = [self._to_score(prompt) for prompt in body.prompt]
        self._sequences = [one for request in self._requests for one in results.sequences_of(request, None)]

    def _to_score(self, prompt: Any) -> list[int]:
        """The ids of a prompt that nothing follows, which may therefore fill the context."""
        config, context = self._lm.config, self._lm.config.max_position_embeddings
        if isinstance(prompt, str):
            prompt = self._lm.tokenizer.encode_prompt(checked_prompt(prompt)) or [config.bos_token_id]
        if not is_ids(prompt):
            raise ValueError("each prompt must be a string or a list of one or more ids")
        if len(prompt) > context and not self._body.truncate:
            raise ValueError(f"a prompt of {len(prompt)} tokens is past the context of {context}: shorten it")
        check_ids(config, np.array(prompt))
        return prompt[-context:]

    def search(self) -> Iterator[list[Piece]]:
        """Each prompt's beams. Taking the next may run a batch of beam searches, and wait for it."""
        found = results.as_completed(
            self._lm.engine, self._source, self._requests, None, ProgressBar("", 0, shown=False)
        )
        for index, beams in found:
            if isinstance(beams, Exception):
                raise beams
            assert isinstance(beams, list)
            yield list(enumerate(beams, index * self._body.n))

    async def pieces(self, on_first_token: Callable[[], object]) -> AsyncGenerator[list[Piece]]:
        """Whatever is new, each time that something is. Without a stream, a piece is a whole choice.

        Closing the generator cancels what is left.
        """
        if not self._sequences:
            yield [(index, Completion("", [], [], "length")) for index in range(self._body.choice_count)]
            return
        changed, waker, streams = asyncio.Queue[Sequence](), _waker(asyncio.get_running_loop()), self._body.stream
        unfinished = {one: _Reader(one, index) for index, one in enumerate(self._sequences)}
        first = [on_first_token]

        def notify(sequence: Sequence) -> None:
            """On the engine's thread. A reply that is not streamed wakes the loop only at its end."""
            if first and sequence.generated:
                first.pop()()
            sequence.streams = streams
            if streams or sequence.is_done:
                waker.call_soon(functools.partial(changed.put_nowait, sequence))

        for sequence in self._sequences:
            sequence.notify, sequence.streams = notify, True
        self._lm.engine.submit(self._source, self._sequences)
        try:
            while unfinished:
                ready = dict.fromkeys([await changed.get(), *(changed.get_nowait() for _ in range(changed.qsize()))])
                pieces = [unfinished[one].read() for one in ready if one in unfinished]
                for index, piece in pieces:
                    if piece.finish_reason:
                        del unfinished[self._sequences[index]]
                yield pieces
        finally:
            self._lm.engine.cancel(unfinished)


class _Reader:
    def __init__(self, sequence: Sequence, index: int) -> None:
        self._sequence, self._index, self._start = sequence, index, len(sequence.ids)
        self._detokenizer = Detokenizer(sequence, self._start)

    def read(self) -> Piece:
        sequence, progress = self._sequence, self._sequence.progress
        if isinstance(progress.outcome, BaseException):
            raise progress.outcome
        new, text = slice(self._detokenizer.count, progress.generated), self._detokenizer.read(progress)
        tokens, top = (
            sequence.ids[self._start + new.start : self._start + new.stop].tolist(),
            sequence.top_logprobs[new],
        )
        return self._index, Completion(text, tokens, sequence.logprobs[new], progress.outcome, top)


class _Waker:
    """`call_soon_threadsafe`, but with one system call for all of a launch's sequences."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop, self._due, self._is_scheduled = loop, collections.deque[Callable[[], None]](), False

    def call_soon(self, callback: Callable[[], None]) -> None:
        self._due.append(callback)
        if not self._is_scheduled:
            self._is_scheduled = True
            with contextlib.suppress(RuntimeError):  # The loop has closed.
                self._loop.call_soon_threadsafe(self._run)

    def _run(self) -> None:
        self._is_scheduled = False
        while self._due:
            self._due.popleft()()


_waker = functools.lru_cache(maxsize=1)(_Waker)
