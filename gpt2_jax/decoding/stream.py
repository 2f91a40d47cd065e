"""Text as it is generated."""

from collections.abc import Generator, Iterator

import jax

from gpt2_jax.cache import KVCache
from gpt2_jax.decoding.batches import Job
from gpt2_jax.decoding.engine import Decoding, Engine
from gpt2_jax.decoding.loop import Output, platform
from gpt2_jax.decoding.request import Request
from gpt2_jax.decoding.text import Completion, Transcriber

# A chunk must take the device longer than Python takes to fetch and transcribe the one before.
STEPS_PER_CHUNK = {"cpu": 1, "accelerator": 16}


class Stream(Iterator[str]):
    """Pieces of one completion's text. Nothing runs until the first is asked for, and it may be dropped at any time."""

    def __init__(
        self, engine: Engine, request: Request, job: Job, cache: KVCache | None = None, cached: int = 0
    ) -> None:
        if request.sampling.returned > 1:
            raise ValueError(f"a stream is one text, got num_return_sequences={request.sampling.returned}: drop it")
        self._transcriber = Transcriber(engine.tokenizer, request.stop_strings, bool(request.sampling.top_logprobs))
        self._source = _Source(engine, request, job, cache, cached)
        self._outputs = self._source.outputs()

    @property
    def completion(self) -> Completion:
        """The completion so far. Its text is the pieces that have been returned."""
        return self._transcriber.completion

    def __next__(self) -> str:
        while self.completion.finish_reason is None:
            if text := self._transcriber.read(next(self._outputs), 0):
                return text
        raise StopIteration

    def close(self) -> None:
        """Ends the stream, and frees its cache."""
        self.take_cache()

    def take_cache(self) -> KVCache | None:
        """Ends the stream. Returns its cache, if one survives, which holds all but the last of the ids so far."""
        self._outputs.close()
        decoding, self._source.decoding = self._source.decoding, None
        # An interrupt can fall between a call's using up the cache and our storing the next.
        return None if decoding is None or jax.tree.leaves(decoding.cache)[0].is_deleted() else decoding.cache


class _Source:
    """The device's side of a stream. It does not refer back to the Stream, so dropping that frees the cache at once."""

    def __init__(self, engine: Engine, request: Request, job: Job, cache: KVCache | None, cached: int) -> None:
        self._arguments = engine, request, job, cache, cached
        self.decoding: Decoding | None = None

    def outputs(self) -> Generator[Output]:
        engine, request, job, cache, cached = self._arguments
        if request.sampling.beams > 1:  # no token is certain until the search ends
            yield engine.complete(request, [job])
            return
        self.decoding = decoding = engine.start(request, [job], cache, cached)
        yield jax.device_get(decoding.rows.output)  # at once: the next program may have yet to compile

        steps, ready = STEPS_PER_CHUNK[platform()], None
        for _ in range(1, request.max_new_tokens, steps):
            ahead = decoding.run(steps)  # keeps the device busy while the caller has the chunk before
            if ready is not None:
                yield jax.device_get(ready)
            ready = ahead
        if ready is not None:
            yield jax.device_get(ready)
