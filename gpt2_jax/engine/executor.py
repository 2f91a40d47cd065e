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
from gpt2_jax.engine.sizes import Sizes, padded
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
    kind: str  # "prefill" or "decode"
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
        """Gives what `programs.decode` does, but the pool; or None if the plan is only prefill.

        `is_idle` says that no earlier launch is in flight.
        """
        sizes, calls = self.sizes, []
        for part, (rows, width) in sizes.in_chunks(plan.prefill):
            pages = padded(sizes.tables, max(start for _, start in part) // sizes.page_size + 1)
            calls.append(self._prefill(source, part, rows, pages, width))
        if plan.decode:
            pages = padded(sizes.tables, max(len(sequence.pages) for sequence, _ in plan.decode))
            calls.append(self._decode(source, plan.decode, padded(sizes.rows, len(plan.decode)), pages))
        if is_idle and {steps for _, steps in plan.decode} == {1}:  # too short to be worth waking two threads
            done = Future[Any]()
            done.set_result(self._run(source, calls))
            return done
        return self._worker.submit(self._run, source, calls)

    def warm_up(self, source: Source) -> None:
        """Runs every program on no sequences, since a program's first run also loads it onto the device."""
        sizes = self.sizes
        calls = [self._decode(source, [], rows, pages) for rows in sizes.rows for pages in sizes.tables]
        calls += [
            self._prefill(source, [], rows, pages, width) for rows, width in sizes.chunks for pages in sizes.tables
        ]
        self._worker.submit(self._run, source, calls).result()

    def _prefill(self, source: Source, prefill: Pages, rows: int, pages: int, width: int) -> _Call:
        packed = batch.pack_prefill(prefill, rows, width, pages, self.sizes.page_size)
        return _Call("prefill", programs.PREFILL, source.snapshot.runner, (packed, width), (rows, pages, width))

    def _decode(self, source: Source, decode: list[tuple[Sequence, int]], rows: int, pages: int) -> _Call:
        runner, steps = source.snapshot.for_decoding(rows, pages * self.sizes.page_size), self.sizes.most_steps(rows)
        vocab_size = runner.config.vocab_size
        static = programs.Static(steps, batch.ranked(decode, vocab_size), source.logits_processor)
        packed = batch.pack_decode(decode, batch.Shape(rows, pages, steps, vocab_size))
        unused = _unused_ids(source.tokenizer, vocab_size, source.device)
        return _Call("decode", programs.DECODE[runner.is_persistent], runner, (packed, unused, static), (rows, pages))

    def _run(self, source: Source, calls: list[_Call]) -> Any:
        if new := [call for call in calls if self._key(call) not in self._seen]:
            self._compile(source, new)
        results = None
        for call in calls:
            if call.kind == "prefill":
                self._pool, results = call.program(call.runner, self._pool, *call.arguments), None
            else:
                self._pool, *results = call.program(call.runner, self._pool, *call.arguments)
                results[0].copy_to_host_async()
        if results is None:
            jax.block_until_ready(self._pool)  # or a long prompt's chunks would all be queued, and none cancelled
        return results

    def _key(self, call: _Call) -> tuple[Any, ...]:
        return call.program, call.runner.structure, self._pool.tokens.shape, call.shape

    def _compile(self, source: Source, calls: list[_Call]) -> None:
        """Compiles programs side by side, into jit's cache. One that this misses compiles when it is called.

        Python lowers them one at a time, while XLA compiles the earlier ones. So the slowest, the decodes, go first.
        """
        make: dict[str, Callable[..., _Call]] = {"prefill": self._prefill, "decode": self._decode}
        device = jax.default_device.value
        likely = [
            make[call.kind](source, [], rows, *call.shape[1:])
            for call in calls
            for rows in self.sizes.compiled_with(call.kind, call.shape[0])
        ]
        new = {key: call for call in likely + calls if (key := self._key(call)) not in self._seen}

        def compile(lowered: jax.stages.Lowered) -> None:
            with jax.default_device(device):
                lowered.compile()

        # On a CPU, compiling one launch's two programs at once saves little time, and takes more memory.
        if len(new) > (2 if platform() == "cpu" else 1):
            ordered = sorted(new.values(), key=lambda call: call.kind == "prefill")
            with ThreadPoolExecutor() as threads:
                list(threads.map(compile, (c.program.lower(c.runner, self._pool, *c.arguments) for c in ordered)))
        self._seen = new.keys() | (self._seen if len(self._seen) < 256 else set())


@functools.lru_cache(maxsize=4)
def _unused_ids(tokenizer: Tokenizer, vocab_size: int, device: object) -> jax.Array | None:
    return jax.device_put(np.array(ids, np.int32)) if (ids := tokenizer.unused_ids(vocab_size)) else None
