"""Feeds a call's requests to the engine, and hands back their results."""

import functools
import queue
from collections.abc import Generator, Iterable, Iterator

from jax.sharding import Mesh

from gpt2_jax import devices
from gpt2_jax.engine import static
from gpt2_jax.engine.engine import Engine
from gpt2_jax.engine.executor import Source
from gpt2_jax.engine.request import CheckedRequest
from gpt2_jax.engine.sequence import Sequence
from gpt2_jax.engine.stream import Completion, Stream, completion_of
from gpt2_jax.progress import ProgressBar

type Result = Completion | list[Completion]  # a list with `num_return_sequences`

_BATCHES_AHEAD = 2  # The engine always has the next batch waiting, but a long input is never all in memory.


def as_completed(
    engine: Engine, source: Source, requests: Iterable[CheckedRequest | Exception], mesh: Mesh | None, bar: ProgressBar
) -> Generator[tuple[int, Result | Exception]]:
    """Each request's index and result, as it finishes. If the caller stops early, the rest are cancelled."""
    window = _BATCHES_AHEAD * engine.sizes(source).rows[-1] * devices.count(mesh)
    unread, finished = enumerate(requests), queue.SimpleQueue[Sequence]()
    pending: dict[Sequence, int] = {}  # each one's request
    samples: dict[int, list[Sequence]] = {}  # each request's, until all have finished
    remaining: dict[int, int] = {}
    try:
        while True:
            fresh, errors = list[Sequence](), list[tuple[int, Exception]]()
            while len(pending) + len(errors) < window and (item := next(unread, None)):
                if isinstance(request := item[1], Exception):
                    errors.append((item[0], request))
                    continue
                samples[item[0]] = sequences = sequences_of(request, mesh)
                remaining[item[0]] = len(sequences)
                pending |= dict.fromkeys(sequences, item[0])
                fresh += sequences
            whole = [one for one in fresh if mesh is not None or one.settings.sampling.beams > 1]
            if joining := [one for one in fresh if mesh is None and one.settings.sampling.beams == 1]:
                for sequence in joining:
                    sequence.notify = finished.put
                engine.submit(source, joining)
            bar.add(len(errors))
            yield from errors
            if not pending and not errors:
                return
            for sequence, results in (
                _static(engine, source, whole, mesh, bar) if whole else _ready(finished, pending, bar)
            ):
                index = pending.pop(sequence)
                samples[index][sequence.seed[2] : sequence.seed[2] + 1] = results
                remaining[index] -= 1
                if not remaining[index]:
                    del remaining[index]
                    bar.add()
                    yield index, _result(samples.pop(index))
    finally:
        engine.cancel(pending)


def in_order(results: Generator[tuple[int, Result | Exception]]) -> Iterator[Result]:
    done, due = {}, 0
    for index, result in results:
        done[index] = result
        while due in done:
            if isinstance(result := done.pop(due), Exception):
                results.close()
                raise result
            yield result
            due += 1


def stream(engine: Engine, source: Source, request: CheckedRequest, sample: int = 0) -> Stream:
    if (count := request.settings.sampling.returned) > 1:
        raise ValueError(f"a stream is one text, got num_return_sequences={count}: drop it")
    (sequence,) = sequences_of(request, None)
    sequence.streams, sequence.seed = True, (*request.seed, sample)

    def search() -> None:  # No token is certain until the search ends.
        ((best,),) = engine.run(functools.partial(static.run, source, [sequence], None))
        sequence.ids, sequence.logprobs, sequence.top_logprobs = best.ids, best.logprobs, best.top_logprobs
        sequence.publish(best.progress.outcome)

    start = search if request.settings.sampling.beams > 1 else functools.partial(engine.submit, source, [sequence])
    return Stream(sequence, start, functools.partial(engine.cancel, [sequence]))


def sequences_of(request: CheckedRequest, mesh: Mesh | None) -> list[Sequence]:
    """One for each sample. A beam search is one, whatever it returns."""
    settings, grammar = request.settings, request.settings.grammar
    if grammar and mesh is not None:
        raise ValueError("json_schema, regex and choices cannot be combined with mesh=: drop one of them")
    return [
        Sequence(
            request.ids[:],
            request.limit,
            settings,
            (*request.seed, sample),
            matcher=grammar.matcher() if grammar else None,
        )
        for sample in range(1 if settings.sampling.beams > 1 else settings.sampling.returned)
    ]


def _ready(
    finished: queue.SimpleQueue[Sequence], pending: dict[Sequence, int], bar: ProgressBar
) -> Iterator[tuple[Sequence, list[Sequence]]]:
    """Waits for one sequence, if any is running, and also takes those that have finished beside it."""
    if pending:
        with bar:  # off the screen whenever the caller runs, and may print
            first = finished.get()
        yield from ((one, [one]) for one in [first, *(finished.get() for _ in range(finished.qsize()))])


def _static(
    engine: Engine, source: Source, sequences: list[Sequence], mesh: Mesh | None, bar: ProgressBar
) -> Iterator[tuple[Sequence, list[Sequence]]]:
    for batch in static.batches(source, sequences, mesh):
        with bar:
            results = engine.run(functools.partial(static.run, source, batch, mesh))
        yield from zip(batch, results, strict=True)


def _result(sequences: list[Sequence]) -> Result | Exception:
    for sequence in sequences:
        if isinstance(error := sequence.progress.outcome, Exception):
            return error
    completions = list(map(completion_of, sequences))
    return completions if sequences[0].settings.sampling.num_return_sequences else completions[0]
