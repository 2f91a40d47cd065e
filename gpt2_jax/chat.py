"""A conversation that keeps its cache from turn to turn."""

from typing import Any

import numpy as np

from gpt2_jax.cache import KVCache
from gpt2_jax.decoding.batches import Job
from gpt2_jax.decoding.engine import Engine
from gpt2_jax.decoding.request import Request, check_strings, encode_prompts
from gpt2_jax.decoding.stream import Stream
from gpt2_jax.language_model import LanguageModel

# GPT-2 knows no chat format, but it will continue a transcript. A reply is the rest of the line.
_TURN = "User: {}\nAssistant:"
_END = "\n"


class Chat:
    """One conversation, for one thread. The options are `lm.generate`'s, and apply to every reply."""

    def __init__(self, lm: LanguageModel, **options: Any) -> None:
        stop_strings = [*check_strings("stop_strings", options.get("stop_strings")), _END]
        self._request = Request.parse(lm.config, lm.tokenizer, 1, options | {"stop_strings": stop_strings})
        if self._request.sampling.beams > 1 or self._request.sampling.returned > 1:
            raise ValueError("a chat streams one reply at a time: drop num_beams and num_return_sequences")
        self._lm, self._engine = lm, Engine(lm.model, lm.tokenizer)
        self._turns: list[list[int]] = []  # the ids of each earlier message with its reply, oldest first
        self._last: tuple[list[int], Stream] | None = None  # the latest message's ids, and its reply
        self._replies = 0

    def reply(self, message: str) -> Stream:
        """Streams the answer. If it is left unfinished, the conversation keeps the text that was taken from it."""
        config, new = self._lm.config, self._request.max_new_tokens
        prompt = encode_prompts(config, self._lm.tokenizer, [_TURN.format(message)], new)[0].tolist()
        question = prompt[len(self._lm.tokenizer.prompt_start) :]
        cache, held = self._end_last_reply()
        while sum(map(len, self._turns)) + len(prompt) + new > config.n_positions:
            del self._turns[0]
        ids = self._transcript(question)

        # Positions are absolute, so the cache is good only as far as the ids agree. The last id must give logits.
        pairs = enumerate(zip(held, ids[:-1], strict=False))
        cached = next((at for at, (old, now) in pairs if old != now), min(len(held), len(ids) - 1))
        # Each reply is another sample of the one prompt, so that a repeated message gets new draws.
        job = Job(0, self._replies, np.array(ids, np.int32))
        stream = Stream(self._engine, self._request, job, cache or KVCache.create(self._lm.model, 1), cached)
        self._last, self._replies = (question, stream), self._replies + 1
        return stream

    def _transcript(self, question: list[int]) -> list[int]:
        return self._lm.tokenizer.prompt_start + [id for turn in self._turns for id in turn] + question

    def _end_last_reply(self) -> tuple[KVCache | None, list[int]]:
        """Files the latest turn as far as it was read. Returns the cache, and the ids that it is known to hold."""
        if self._last is None:
            return None, []
        (question, stream), self._last = self._last, None
        cache, answer = stream.take_cache(), stream.completion
        held = (self._transcript(question) + answer.tokens)[:-1]
        self._turns.append(question + self._lm.tokenizer.encode(answer.text + _END))
        return cache, [] if cache is None else held
