"""python -m scripts.benchmarks.serving [--tiny]: the server, grammars and bulk generation, beside the library itself.

It runs 124M's shapes with random weights. The clients are other processes, which must not import JAX. `--tiny` only
checks that the script works.
"""

import asyncio
import faulthandler
import json
import multiprocessing
import signal
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING, Any
from unittest import mock

import aiohttp
import numpy as np

if TYPE_CHECKING:
    from gpt2_jax import LanguageModel

TINY = "--tiny" in sys.argv
CLIENTS, PROCESSES, TIMEOUT = 8 if TINY else 256, 1 if TINY else 4, 40
LENGTHS, NEW = np.random.default_rng(1).integers(16, 33 if TINY else 513, size=(2, 16 if TINY else 1024)).tolist()
SAMPLING: dict[str, Any] = {"temperature": 0.6, "eos_token_id": []}
PERSON = {"name": {"type": "string", "maxLength": 40}, "age": {"type": "integer", "minimum": 0, "maximum": 120}}
SCHEMA = {
    "type": "array",
    "minItems": 100,
    "items": {"type": "object", "properties": PERSON, "required": list(PERSON), "additionalProperties": False},
}
_RNG = np.random.default_rng()  # New prompts each time, so that no run finds its own in the cache.


def prompts() -> list[list[int]]:
    return [_RNG.integers(256, 50000, size=length).tolist() for length in LENGTHS]


def timed[T](call: Callable[..., T], *arguments: Any, **options: Any) -> tuple[float, T]:
    start = time.perf_counter()
    result = call(*arguments, **options)
    return time.perf_counter() - start, result


def report(name: str, seconds: list[float], engine: float | None = None) -> float:
    rates = [sum(NEW) / one for one in seconds]
    rate, each = statistics.median(rates), ", ".join(f"{one:,.0f}" for one in rates)
    print(f"{name}: {rate:,.0f} tokens/s ({each})" + (f", {rate / engine:.0%} of the engine's" if engine else ""))
    return rate


def library(lm: "LanguageModel") -> float:
    runs = [timed(lm.generate, prompts(), max_new_tokens=NEW, progress=False, **SAMPLING)[0] for _ in range(3)]
    engine = report("the engine, all requests at once", runs)
    with ThreadPoolExecutor(CLIENTS) as pool:
        calls = zip(prompts(), NEW, strict=True)
        seconds, _ = timed(lambda: list(pool.map(lambda c: lm.generate(c[0], max_new_tokens=c[1], **SAMPLING), calls)))
    report(f"the engine, from {CLIENTS} threads", [seconds], engine)
    return engine


def file_to_file(lm: "LanguageModel", engine: float) -> None:
    """The whole command but loading. The first run is not warm, and is left out."""
    from gpt2_jax import cli

    def once(folder: Path) -> float:
        with (folder / "in.jsonl").open("w") as file:
            for id, (ids, new) in enumerate(zip(prompts(), NEW, strict=True)):
                text = lm.tokenizer.decode(ids)
                if len(lm.tokenizer.encode(text)) != len(ids):  # With no merges, only a letter is one token.
                    text = "".join(chr(ord("a") + id % 26) for id in ids)
                print(json.dumps({"id": id, "prompt": text, "max_new_tokens": new}), file=file)
        flags = ["--prompts", str(folder / "in.jsonl"), "--out", str(folder / "out.jsonl"), "--temperature", "0.6"]
        with mock.patch("gpt2_jax.cli.models.load", return_value=lm):
            seconds, _ = timed(cli.app, ["generate", *flags, "--overwrite"], standalone_mode=False)
        with (folder / "out.jsonl").open() as file:
            assert sum(len(json.loads(line)["tokens"]) for line in file) == sum(NEW)
        return seconds

    with tempfile.TemporaryDirectory() as folder, mock.patch.object(lm, "generation_defaults", {"eos_token_id": []}):
        report("from a file to a file", [once(Path(folder)) for _ in range(3)][1:], engine)


def grammars(lm: "LanguageModel") -> None:
    new = 16 if TINY else 96
    for batch in (1, 4 if TINY else 32):
        each = []
        for options in ({}, {"json_schema": SCHEMA}):
            given: Any = {"max_new_tokens": new, "progress": False, **SAMPLING, **options}
            runs: Any = [timed(lm.generate, ["People:"] * batch, **given) for _ in range(3)][1:]
            assert all(len(one.tokens) == new for _, completions in runs for one in completions)
            each.append(statistics.mean(seconds for seconds, _ in runs) / new * 1e6)
        print(f"a token at batch {batch}: {each[1]:,.0f} microseconds under a JSON schema, {each[0]:,.0f} with none")


async def post(session: aiohttp.ClientSession, url: str, body: bytes, streams: bool) -> tuple[float, int]:
    """The seconds to the first text, and the number of new tokens."""
    start = time.perf_counter()
    async with session.post(url, data=body, headers={"content-type": "application/json"}) as response:
        if response.status != 200:
            raise RuntimeError(await response.text())
        data = await response.content.readany()
        first = time.perf_counter() - start
        data += await response.read()
    reply = json.loads(data.split(b"\n\n")[-3].removeprefix(b"data: ") if streams else data)
    return first, reply["usage"]["completion_tokens"]


def client(url: str, bodies: list[dict[str, Any]], connections: int, start: float) -> tuple[float, list[Any]]:
    """In another process, from the time `start`. Returns the time at the end, and what each `post` did."""
    unsent, results = iter([(json.dumps(body).encode(), "stream" in body) for body in bodies]), []

    async def connection() -> None:
        async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(total=TIMEOUT)) as session:
            await asyncio.sleep(start - time.time())
            for body in unsent:
                results.append(await post(session, url, *body))

    async def everyone() -> None:
        await asyncio.gather(*(connection() for _ in range(connections)))

    asyncio.run(everyone())
    return time.time(), results


def over_http(lm: "LanguageModel", engine: float, url: str, pool: ProcessPoolExecutor) -> None:
    def body(ids: list[int], new: int, streams: bool) -> dict[str, Any]:
        stream = {"stream": True, "stream_options": {"include_usage": True}} if streams else {}
        return {"model": "124M", "prompt": ids, "max_tokens": new, **SAMPLING, **stream}

    def mixed(streams: bool) -> float:
        bodies = [body(*request, streams) for request in zip(prompts(), NEW, strict=True)]
        start, each = time.time() + 0.5, CLIENTS // PROCESSES
        parts = [pool.submit(client, url, bodies[at::PROCESSES], each, start) for at in range(PROCESSES)]
        ends, results = zip(*(part.result(TIMEOUT) for part in parts), strict=True)
        assert sum(tokens for part in results for _, tokens in part) == sum(NEW)
        return max(ends) - start

    def first_piece(ids: list[int]) -> float:
        start, stream = time.perf_counter(), lm.stream(ids, max_new_tokens=8, **SAMPLING)
        next(stream)
        seconds = time.perf_counter() - start
        stream.result()
        return seconds

    short = [_RNG.integers(256, 50000, size=(30, 16)).tolist() for _ in range(2)]
    direct = statistics.median(map(first_piece, short[0]))
    _, results = pool.submit(client, url, [body(ids, 8, True) for ids in short[1]], 1, 0).result(TIMEOUT)
    served = statistics.median(first for first, _ in results)
    print(f"a stream's first token: {served * 1e3:.2f} ms over HTTP, {direct * 1e3:.2f} ms from the library")
    report(f"over HTTP from {CLIENTS} clients", [mixed(False) for _ in range(2)], engine)
    report("the same, streamed", [mixed(True) for _ in range(2)], engine)


def main() -> None:
    from gpt2_jax.models import SIZES, GPT2Config
    from gpt2_jax.server import app, process
    from scripts.benchmarks import ours

    faulthandler.dump_traceback_later(240, exit=True)  # A hang shows where it is, and ends.
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    with mock.patch.dict(SIZES, {"124M": GPT2Config(n_layer=1, n_embd=16, n_head=1, n_positions=64)} if TINY else {}):
        lm = ours.language_model("124M")
    listener, access = process.bind("127.0.0.1", 0, None)
    start, plain_interval = time.perf_counter(), sys.getswitchinterval()

    def measure() -> None:
        print(f"warm after {time.perf_counter() - start:.1f} s")
        servers_interval = sys.getswitchinterval()
        sys.setswitchinterval(plain_interval)  # The library is timed as it runs with no server.
        engine = library(lm)
        sys.setswitchinterval(servers_interval)
        over_http(lm, engine, process.url_of(listener) + "/v1/completions", pool)
        sys.setswitchinterval(plain_interval)
        file_to_file(lm, engine)
        grammars(lm)
        print(f"{time.perf_counter() - start:.0f} s in all")
        signal.raise_signal(signal.SIGTERM)

    with listener, ProcessPoolExecutor(PROCESSES, multiprocessing.get_context("spawn")) as pool:
        for _ in range(PROCESSES):  # They start while the model warms up.
            pool.submit(time.sleep, 1)
        process.run(app.Service(lm, "124M", access, max_queue=2048), listener, on_warm=measure)


if __name__ == "__main__":
    main()
