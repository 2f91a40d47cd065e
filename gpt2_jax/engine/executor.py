"""Owns the pool, and runs the scheduler's plans on the device."""

import functools
import queue
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import numpy as np

from gpt2_jax.devices import platform
from gpt2_jax.engine import batch, programs
from gpt2_jax.engine.scheduler import Pages, Plan
from gpt2_jax.engine.sequence import Sequence
from gpt2_jax.engine.sizes import Chunk, Sizes, padded
from gpt2_jax.generation.sampling import LogitsProcessor
from gpt2_jax.models import Model
from gpt2_jax.runner import Runner, Snapshot, snapshot
from gpt2_jax.tokenization import Tokenizer
from pallas_kernels.common.backend import default_device


class Source(NamedTuple):
    """What a sequence is run by. Only sequences that agree on it can share a launch."""

    snapshot: Snapshot
    tokenizer: Tokenizer
    device: Any
    logits_processor: LogitsProcessor | None = None

    @classmethod
    def of(cls, model: Model, tokenizer: Tokenizer) -> "Source":
        return cls(snapshot(model), tokenizer, default_device())

    @property
    def unused_ids(self) -> jax.Array | None:
        return _unused_ids(self.tokenizer, self.snapshot.runner.config.vocab_size, self.device)


class Worker:
    """A thread that runs functions in order. It ends when this object is dropped, or when the program does.

    A `ThreadPoolExecutor` would refuse work once the main thread has ended, and would finish all of its own first.
    """

    def __init__(self) -> None:
        self._jobs, self._starting = queue.SimpleQueue[Any](), threading.RLock()
        self._thread = threading.Thread(target=_work, args=(self._jobs,), name="gpt2-jax engine", daemon=True)
        self.closed = threading.Event()
        weakref.finalize(self, _close, self._thread, self._jobs, self.closed)

    def submit[T](self, function: Callable[..., T], *arguments: Any) -> Future[T]:
        """The function sees the caller's default device, which a thread does not inherit."""
        future = Future[T]()
        self._jobs.put((future, jax.default_device.value, functools.partial(function, *arguments)))
        with self._starting:
            if self._thread.ident is None:
                self._thread.start()
        return future


def _work(jobs: queue.SimpleQueue[Any]) -> None:
    while job := jobs.get():
        future, device, function = job
        try:
            with jax.default_device(device):
                future.set_result(function())
        except BaseException as error:
            future.set_exception(error)
        del job, future, function  # or an idle thread would keep its engine alive


def _close(thread: threading.Thread, jobs: queue.SimpleQueue[Any], closed: threading.Event) -> None:
    closed.set()
    jobs.put(None)
    if thread.is_alive() and threading.current_thread() is threading.main_thread():
        thread.join()  # A thread that is still inside XLA when the interpreter ends can crash it.


class _Call(NamedTuple):
    kind: str  # "prefill", "draw" or "decode"
    program: Any
    runner: Runner
    arguments: tuple[Any, ...]  # those after the pool
    shape: tuple[int, ...]  # its rows, the pages in a row's table, and for a prefill the tokens in a row


class Executor:
    """A launch blocks the thread that makes it, so that is `worker`'s, and meanwhile the caller plans the next."""

    def __init__(self, sizes: Sizes, worker: Worker) -> None:
        self.sizes, self._worker = sizes, worker
        self._pool: Any = None
        self._seen: set[Any] = set()

    def grow(self, source: Source, pages: int) -> None:
        def grow() -> None:
            self._pool = programs.grown(source.snapshot.runner, self._pool, 1 + pages, self.sizes.page_size)
            jax.block_until_ready(self._pool)

        self._worker.submit(grow).result()

    def launch(self, source: Source, plan: Plan, is_idle: bool) -> Future[Any]:
        """Gives what `programs.decode` does, but the pool. Reading that waits for the whole plan.

        `is_idle` says that no earlier launch is in flight.
        """
        first = self._starting_in_prefill(plan)
        calls = self._calls(source, plan, first)
        run = functools.partial(self._run, source, calls)
        if not is_idle or {steps for _, steps in plan.decode} != {1}:
            return self._worker.submit(run)
        if first and first.limit > 1 and not self._seen.issuperset(map(self._key, calls)):
            self._compile(source, calls, upcoming=self._decode(source, [], 1, calls[-1].shape[1]))
        done = Future[Any]()  # It is too short to be worth waking two threads.
        done.set_result(run())
        return done

    def warm_up(self, source: Source) -> None:
        """Runs every program on no sequences, since a program's first run also loads it onto the device."""
        sizes = self.sizes
        calls = [self._decode(source, [], rows, pages) for rows in sizes.rows for pages in sizes.tables]
        calls += [self._prefill(source, [], chunk, pages) for chunk in sizes.chunks for pages in sizes.tables]
        calls += [self._draw(source, [], pages) for pages in sizes.tables if sizes.choosing_rows]
        jax.block_until_ready(self._worker.submit(self._run, source, calls).result())

    def _starting_in_prefill(self, plan: Plan) -> Sequence | None:
        if len(plan.decode) != 1:
            return None
        ((one, steps),) = plan.decode
        is_alone = steps == 1 and all(other is one for other, _ in plan.prefill)
        return one if is_alone and self.sizes.starts_in_prefill(one) else None

    def _calls(self, source: Source, plan: Plan, first: Sequence | None) -> list[_Call]:
        """In place of a step for `first`, prefill reads its last page to the end."""
        sizes, (prefill, decode), calls = self.sizes, plan, []
        if first:
            last = (len(first.ids) - 1) // sizes.page_size * sizes.page_size
            prefill, decode = [*(page for page in prefill if page[1] < last), (first, last)], []
        for part, chunk in sizes.in_chunks(prefill):
            pages = padded(sizes.tables, max(start for _, start in part) // sizes.page_size + 1)
            calls.append(self._prefill(source, part, chunk, pages, to_end=bool(first) and part[-1] == prefill[-1]))
        if first and batch.need_of(first.settings) == batch.SAMPLE:
            calls.append(self._draw(source, plan.decode, padded(sizes.tables, len(first.pages))))
        if decode:
            pages = padded(sizes.tables, max(len(sequence.pages) for sequence, _ in decode))
            calls.append(self._decode(source, decode, padded(sizes.rows, len(decode)), pages))
        return calls

    def _prefill(self, source: Source, prefill: Pages, chunk: Chunk, pages: int, to_end: bool = False) -> _Call:
        packed = batch.pack_prefill(prefill, chunk.rows, chunk.width, pages, self.sizes.page_size, to_end)
        arguments = packed, source.unused_ids, chunk
        return _Call("prefill", programs.PREFILL, source.snapshot.runner, arguments, (chunk.rows, pages, chunk.width))

    def _draw(self, source: Source, decode: list[tuple[Sequence, int]], pages: int) -> _Call:
        runner, static = source.snapshot.runner, programs.Static(1, 0, None, only_draws=True)
        packed = batch.pack_decode(decode, batch.Shape(1, pages, 1, runner.config.vocab_size))
        return _Call("draw", programs.DECODE[True], runner, (packed, source.unused_ids, static), (1, pages))

    def _decode(self, source: Source, decode: list[tuple[Sequence, int]], rows: int, pages: int) -> _Call:
        runner, steps = source.snapshot.for_decoding(rows, pages * self.sizes.page_size), self.sizes.most_steps(rows)
        vocab_size = runner.config.vocab_size
        static = programs.Static(steps, batch.ranked(decode, vocab_size), source.logits_processor)
        packed = batch.pack_decode(decode, batch.Shape(rows, pages, steps, vocab_size))
        arguments = packed, source.unused_ids, static
        return _Call("decode", programs.DECODE[runner.is_persistent], runner, arguments, (rows, pages))

    def _run(self, source: Source, calls: list[_Call]) -> Any:
        if new := [call for call in calls if self._key(call) not in self._seen]:
            self._compile(source, new)
        for call in calls:
            self._pool, *results = call.program(call.runner, self._pool, *call.arguments)
        results[0].copy_to_host_async()
        return results

    def _lower(self, call: _Call) -> jax.stages.Lowered:
        return call.program.lower(call.runner, self._pool, *call.arguments)

    def _key(self, call: _Call) -> tuple[Any, ...]:
        return call.kind, call.program, call.runner.structure, self._pool.tokens.shape, call.shape

    def _compile(self, source: Source, calls: list[_Call], upcoming: _Call | None = None) -> None:
        """Compiles programs side by side, into jit's cache. One that this misses compiles when it is called.

        Python lowers them one at a time, while XLA compiles the earlier ones. So the slowest, the decodes, go first.
        An `upcoming` one goes last, and is not waited for.
        """
        device = jax.default_device.value
        likely = [
            self._decode(source, [], rows, call.shape[1])
            for call in calls
            if call.kind == "decode"
            for rows in self.sizes.compiled_with(call.shape[0])
        ]
        new = {key: call for call in likely + calls if (key := self._key(call)) not in self._seen}

        def compile(lowered: jax.stages.Lowered) -> None:
            with jax.default_device(device):
                lowered.compile()

        # On a CPU, compiling one launch's two programs at once saves little time, and takes more memory.
        if upcoming or len(new) > (2 if platform() == "cpu" else 1):
            ordered = sorted(new.values(), key=lambda call: call.kind != "decode")
            with ThreadPoolExecutor() as threads:
                compiling = threads.map(compile, map(self._lower, ordered))
                if upcoming:
                    self._worker.submit(lambda: self._lower(upcoming).compile())
                list(compiling)
        self._seen = new.keys() | (self._seen if len(self._seen) < 256 else set())


@functools.lru_cache(maxsize=4)
def _unused_ids(tokenizer: Tokenizer, vocab_size: int, device: object) -> jax.Array | None:
    return jax.device_put(np.array(ids, np.int32)) if (ids := tokenizer.unused_ids(vocab_size)) else None
