"""python -m scripts.benchmarks.engine: the text API's throughput and waits, on 124M's shapes with random weights.

The first calls are timed first, so run it with no compilation cache.
"""

import statistics
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np

import gpt2_jax
from scripts.benchmarks import ours

_RNG = np.random.default_rng(0)


def seconds(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def median(call: Callable[[], object], runs: int = 5) -> float:
    """After one run that may compile."""
    return statistics.median([seconds(call) for _ in range(1 + runs)][1:])


def prompt(length: int) -> list[int]:
    """New ids each time, so that no run finds its prompts in the cache."""
    return _RNG.integers(50000, size=length).tolist()


def first_calls(lm: gpt2_jax.LanguageModel) -> None:
    text = "Alan Turing was"
    calls: dict[str, Callable[[], object]] = {
        "greedy": lambda: lm.generate(text),
        "one token": lambda: lm.generate(text, max_new_tokens=1),
        "temperature": lambda: lm.generate(text, temperature=0.8),
        "with top-p": lambda: lm.generate(text, temperature=0.8, top_p=0.9),
        "with a penalty": lambda: lm.generate(text, temperature=0.8, top_p=0.9, repetition_penalty=1.2),
        "with a stop string": lambda: lm.generate(text, temperature=0.8, stop_strings="."),
        "a long prompt": lambda: lm.generate(prompt(700)),
        "3 prompts": lambda: lm.generate([text] * 3),
        "20 prompts": lambda: lm.generate([text] * 20),
        "a stream": lambda: list(lm.stream(text)),
        "4 beams for 32 tokens": lambda: lm.generate(text, num_beams=4),
        "4 beams for 256 tokens": lambda: lm.generate(text, num_beams=4, max_new_tokens=256),
        "a score": lambda: lm.score(text),
    }
    times = {name: seconds(call) for name, call in calls.items()}
    print(
        f"first calls: {sum(times.values()):.1f} s ({', '.join(f'{k} {v:.1f}' for k, v in times.items())})", flush=True
    )


def one_request(lm: gpt2_jax.LanguageModel) -> None:
    trivial, x = jax.jit(lambda x: x + 1), np.zeros(1, np.int32)
    floor, first = (
        median(lambda: np.asarray(trivial(x)), 30),
        median(lambda: lm.generate(prompt(8), max_new_tokens=1), 30),
    )
    print(f"a warm first token: {first * 1e3:.2f} ms, where a trivial jit call takes {floor * 1e3:.2f}", flush=True)
    variants: dict[str, Any] = {"greedy": {}, "with top-p and a penalty": {"top_p": 0.9, "repetition_penalty": 1.2}}
    for name, options in variants.items():
        whole = median(lambda: lm.generate(prompt(128), max_new_tokens=256, eos_token_id=(), **options))  # noqa: B023
        print(f"one request, {name}: {whole / 256 * 1e6:.0f} microseconds a token", flush=True)
    streamed = median(lambda: list(lm.stream(prompt(128), max_new_tokens=256, eos_token_id=())))
    print(f"one stream: {streamed / 256 * 1e6:.0f} microseconds a token", flush=True)


def threads(lm: gpt2_jax.LanguageModel) -> None:
    with ThreadPoolExecutor(32) as pool:
        total = median(
            lambda: list(
                pool.map(lambda _: lm.generate("Alan Turing was", max_new_tokens=128, eos_token_id=()), range(256))
            ),
            3,
        )
    print(f"256 calls of 128 new tokens from 32 threads: {total:.2f} s", flush=True)


def mixed(lm: gpt2_jax.LanguageModel) -> None:
    lengths, new = np.random.default_rng(1).integers(16, 513, size=(2, 1024))
    runs = [list(map(prompt, lengths.tolist())) for _ in range(4)]
    total = median(
        lambda: lm.generate(runs.pop(), max_new_tokens=new, temperature=0.6, eos_token_id=(), progress=False), 3
    )
    print(f"1,024 mixed requests: {new.sum() / total:,.0f} tokens/s", flush=True)


def shared_prefix(lm: gpt2_jax.LanguageModel) -> None:
    def first_tokens(stems: Callable[[], list[list[int]]]) -> float:
        runs = [[stem + prompt(8) for stem in stems()] for _ in range(6)]
        return median(lambda: lm.generate(runs.pop(), max_new_tokens=1, progress=False))

    shared, apart = first_tokens(lambda: [prompt(768)] * 64), first_tokens(lambda: [prompt(768) for _ in range(64)])
    print(
        f"64 first tokens after 768 shared: {shared * 1e3:.1f} ms, and {apart * 1e3:.1f} with none shared", flush=True
    )


if __name__ == "__main__":
    model = ours.language_model("124M")
    for measure in (first_calls, one_request, threads, mixed, shared_prefix):
        measure(model)
