"""A conversation. The engine finds its earlier turns in the cache, so each reply reads only what is new."""

import functools
from typing import Unpack

from gpt2_jax.engine import results
from gpt2_jax.engine.options import Options, for_chat
from gpt2_jax.engine.request import PromptError, encode_chat
from gpt2_jax.engine.stream import Stream
from gpt2_jax.language_model import LanguageModel
from gpt2_jax.tokenization import Message


class Chat:
    """One conversation, for one thread. The options are `lm.generate`'s, and apply to every reply."""

    def __init__(self, lm: LanguageModel, *, system: str | None = None, **options: Unpack[Options]) -> None:
        self._lm, self._options = lm, for_chat(lm.config, lm.tokenizer, options, lm.generation_defaults)
        sampling = lm.call(self._options, 1).settings.sampling
        if sampling.beams > 1 or sampling.returned > 1:
            raise ValueError("a chat streams one reply at a time: drop num_beams and num_return_sequences")
        self._system: list[Message] = [] if system is None else [{"role": "system", "content": system}]
        self._turns: list[Message] = []  # the earlier messages and replies, oldest first
        self._last: tuple[Message, Stream] | None = None  # the latest message, and its reply
        self._replies = 0

    def reply(self, message: str) -> Stream:
        """Streams the answer. If it is left unfinished, the conversation keeps the text that was taken from it."""
        question: Message = {"role": "user", "content": message}
        call, encode = self._lm.call(self._options, 1), functools.partial(encode_chat, self._lm.tokenizer)
        request = call.check(0, encode([*self._system, question]), "a message")
        self._end_last_reply()
        while self._turns:
            try:
                request = call.check(0, encode([*self._system, *self._turns, question]))
                break
            except PromptError:  # It does not fit.
                del self._turns[:2]
        # Each reply is another sample, so that a repeated message gets new draws.
        stream = results.stream(self._lm.engine, call.source, request, sample=self._replies)
        self._last, self._replies = (question, stream), self._replies + 1
        return stream

    def _end_last_reply(self) -> None:
        if self._last is not None:
            (question, stream), self._last = self._last, None
            stream.close()
            self._turns += [question, {"role": "assistant", "content": stream.completion.text}]
