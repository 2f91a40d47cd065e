"""How long `gpt2-jax generate` takes from a new process, with the weights on disk.

usage: python -m scripts.cold_start MODEL
"""

import os
import subprocess
import sys
import tempfile
import time

import typer


def main(model: str) -> None:
    for tokens in (1, 32):
        with tempfile.TemporaryDirectory() as cache:
            cold, warm = (_seconds(model, tokens, cache) for _ in range(2))
        print(f"{model}, {tokens} new: {cold:.1f} s with an empty compilation cache, {warm:.1f} s with a warm one")


def _seconds(model: str, tokens: int, cache: str) -> float:
    command = [sys.executable, "-m", "gpt2_jax.cli", "generate", "Alan Turing was", "--model", model]
    environment, start = os.environ | {"JAX_COMPILATION_CACHE_DIR": cache}, time.perf_counter()
    subprocess.run([*command, "--max-new-tokens", str(tokens)], env=environment, check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - start


if __name__ == "__main__":
    typer.run(main)
