"""What `bench` runs: the array-level `generate`, with the prefill and the decode loop timed apart."""

import dataclasses
import functools
import statistics
import time
from pathlib import Path

import jax
import numpy as np

from gpt2_jax import devices
from gpt2_jax.cache import bytes_per_token
from gpt2_jax.cli.profile import tracing
from gpt2_jax.generation import program
from gpt2_jax.generation.sampling import Sampling
from gpt2_jax.models import Model
from gpt2_jax.runner import Runner

_RUNS = 5
_prefill = jax.jit(program.prefill, static_argnames="max_new_tokens")
_decode = jax.jit(program.decode, donate_argnames="cache")


def check_fits(model: Model, rows: int, length: int) -> None:
    if length > (context := model.config.max_position_embeddings):
        raise ValueError(f"--prompt-length plus --steps must be under the context of {context}: lower one of them")
    if (needed := rows * length * bytes_per_token(model)) > (memory := devices.memory_bytes()) / 2:
        raise ValueError(
            f"the cache would take {needed / 1e9:,.1f} GB of the device's {memory / 1e9:,.1f}: lower --batch-size"
        )


@dataclasses.dataclass
class Workload:
    model: Model
    batch_size: int
    prompt_length: int
    steps: int

    def __post_init__(self) -> None:
        config = self.model.config
        prompts = np.random.default_rng(0).integers(config.vocab_size, size=(self.batch_size, self.prompt_length))
        inputs = program.Inputs(prompts.astype(np.int32), np.full(self.batch_size, self.prompt_length, np.int32))
        self._runner = Runner.for_decoding(self.model, self.batch_size, length=self.prompt_length + self.steps)
        # The prefill gives the first token, and each step one more. With no EOS, no row ends early.
        self._read_prompts = functools.partial(
            _prefill, self._runner, inputs, Sampling(eos_token_id=()), None, self.steps + 1
        )

    def median_seconds(self) -> tuple[float, float]:
        """Of the prefill, and of all the steps. The first run compiles, and does not count."""
        prefill, decode = zip(*[self._seconds() for _ in range(1 + _RUNS)][1:], strict=True)
        return statistics.median(prefill), statistics.median(decode)

    def trace(self, prefill_folder: Path, decode_folder: Path) -> None:
        with tracing(prefill_folder):
            started = jax.block_until_ready(self._read_prompts())
        with tracing(decode_folder):
            jax.block_until_ready(_decode(self._runner, *started))

    def bytes_per_step(self) -> float:
        """What an average step must read: the blocks, the head, and the keys and values that its rows attend to."""
        model = self.model
        weights = sum(array.nbytes for array in jax.tree.leaves((model.h, model.ln_f, model.stored_head)))
        attended = np.minimum(
            self.prompt_length + np.arange(self.steps),
            np.inf if model.attention_window is None else model.attention_window,
        )
        return weights + self.batch_size * bytes_per_token(model) * float(attended.mean())

    def _seconds(self) -> tuple[float, float]:
        start = time.perf_counter()
        started = jax.block_until_ready(self._read_prompts())
        filled = time.perf_counter()
        jax.block_until_ready(_decode(self._runner, *started))
        return filled - start, time.perf_counter() - filled
