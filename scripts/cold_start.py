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
    with tempfile.TemporaryDirectory() as cache:
        for state in ("an empty", "a warm"):
            first, last = _seconds(model, cache)
            print(f"{model}, {state} compilation cache: first token after {first:.1f} s, all 32 after {last:.1f} s")


def _seconds(model: str, cache: str) -> tuple[float, float]:
    command = [sys.executable, "-m", "gpt2_jax.cli", "generate", "Alan Turing was", "--model", model]
    environment, start = os.environ | {"JAX_COMPILATION_CACHE_DIR": cache}, time.perf_counter()
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE) as process:
        arrivals = []
        while process.stdout and process.stdout.read(1):
            arrivals.append(time.perf_counter() - start)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command)
    return arrivals[0], arrivals[-1]


if __name__ == "__main__":
    typer.run(main)
