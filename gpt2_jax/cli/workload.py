"""What `bench` runs: the programs behind `lm.generate`, with the prefill and the decode loop timed apart."""

import dataclasses
import statistics
import time
from pathlib import Path

import jax
import numpy as np

from gpt2_jax.cache import bytes_per_token
from gpt2_jax.cli.profile import tracing
from gpt2_jax.decoding.batches import Job
from gpt2_jax.decoding.engine import Decoding, Engine
from gpt2_jax.decoding.request import Request
from gpt2_jax.decoding.sampling import Sampling
from gpt2_jax.language_model import LanguageModel

_RUNS = 5


@dataclasses.dataclass
class Workload:
    lm: LanguageModel
    batch_size: int
    prompt_length: int
    steps: int

    def __post_init__(self) -> None:
        config = self.lm.config
        if self.prompt_length + self.steps >= config.n_positions:
            raise ValueError(
                f"--prompt-length {self.prompt_length} plus --steps {self.steps} must be under the context of"
                f" {config.n_positions}: lower one of them"
            )
        prompts = np.random.default_rng(0).integers(config.vocab_size, size=(self.batch_size, self.prompt_length))
        self._jobs = [Job(row, 0, ids.astype(np.int32)) for row, ids in enumerate(prompts)]
        # The prefill gives the first token, and each step one more. With no EOS, no row ends early.
        self._request = Request(Sampling(eos_token_id=()), self.steps + 1, stop_strings=(), seed=0)
        self._engine = Engine(self.lm.model, self.lm.tokenizer)

    def median_seconds(self) -> tuple[float, float]:
        """Of the prefill, and of all the steps. The first run compiles, and does not count."""
        prefill, decode = zip(*[self._seconds() for _ in range(1 + _RUNS)][1:], strict=True)
        return statistics.median(prefill), statistics.median(decode)

    def trace(self, prefill_folder: Path, decode_folder: Path) -> None:
        with tracing(prefill_folder):
            decoding = self._prefill()
        with tracing(decode_folder):
            jax.block_until_ready(decoding.run())

    def bytes_per_step(self) -> float:
        """What an average step must read: the blocks, the head, and the keys and values that its rows attend to."""
        model = self.lm.model
        weights = sum(array.nbytes for array in jax.tree.leaves((model.h, model.ln_f, model.stored_head)))
        attended = np.minimum(
            self.prompt_length + np.arange(self.steps), np.inf if model.window is None else model.window
        )
        return weights + self.batch_size * bytes_per_token(model) * float(attended.mean())

    def _prefill(self) -> Decoding:
        decoding = self._engine.start(self._request, self._jobs)
        jax.block_until_ready(decoding.rows)
        return decoding

    def _seconds(self) -> tuple[float, float]:
        start = time.perf_counter()
        decoding = self._prefill()
        filled = time.perf_counter()
        jax.block_until_ready(decoding.run())
        return filled - start, time.perf_counter() - filled
