"""The text-level API: a model and its tokenizer, from strings to strings."""

import contextlib
import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from jax.sharding import Mesh
from jax.typing import DTypeLike
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from gpt2_jax import devices, saving, scoring
from gpt2_jax.checkpoint import load_checkpoint
from gpt2_jax.config import GPT2Config
from gpt2_jax.decoding import batches
from gpt2_jax.decoding.batches import Job
from gpt2_jax.decoding.engine import Engine
from gpt2_jax.decoding.request import Request, encode_prompts
from gpt2_jax.decoding.stream import Stream
from gpt2_jax.decoding.text import Completion, Transcriber
from gpt2_jax.model import GPT2
from gpt2_jax.quantize import Scheme, quantize
from gpt2_jax.quantize.calibration import MOST_TOKENS, windows
from gpt2_jax.tokenizer import Tokenizer
from pallas_kernels.backend import check_hardware


def load(
    source: str | os.PathLike[str] = "openai-community/gpt2",
    *,
    dtype: DTypeLike | None = None,
    backend: str = "auto",
    window: int | None = None,
    cache_dtype: DTypeLike | None = None,
    revision: str | None = None,
    tokenizer: str | os.PathLike[str] | None = None,
    split_special_tokens: bool | None = None,
) -> "LanguageModel":
    """Opens a checkpoint by its hub name or its folder. `dtype`, `backend`, `window` and `cache_dtype` are `GPT2`'s.

    Args:
      tokenizer: another hub name or folder to take the tokenizer from.
      split_special_tokens: whether <|endoftext|> and its like are plain text. None is as the tokenizer was saved.
    """
    check_hardware(backend)
    model, vocabulary = load_checkpoint(
        source,
        dtype=dtype,
        backend=backend,
        window=window,
        cache_dtype=cache_dtype,
        revision=revision,
        tokenizer=tokenizer,
        split_special_tokens=split_special_tokens,
    )
    return LanguageModel(model, vocabulary)


class LanguageModel:
    """Generates and scores text. docs/generating.md lists the options. Threads may share one."""

    def __init__(self, model: GPT2, tokenizer: Tokenizer) -> None:
        self._engine = Engine(model, tokenizer)

    @property
    def model(self) -> GPT2:
        return self._engine.model

    @property
    def tokenizer(self) -> Tokenizer:
        return self._engine.tokenizer

    @property
    def config(self) -> GPT2Config:
        return self.model.config

    def generate(self, prompts: str | Iterable[str], *, mesh: Mesh | None = None, **options: Any) -> Any:
        """A prompt gives a Completion, or with `num_return_sequences` a list. Many give a list of those, in order.

        The devices of a `mesh` share the prompts. Every process that has some of them makes the same call.
        """
        results = list(self.generate_iter(prompts, mesh=mesh, **options))
        return results[0] if isinstance(prompts, str) else results

    def generate_iter(
        self, prompts: str | Iterable[str], *, mesh: Mesh | None = None, **options: Any
    ) -> Iterator[Completion | list[Completion]]:
        """`generate`, yielding each result once it and those before it are done. All prompts are checked first."""
        is_many = isinstance(prompts, Iterable) and not isinstance(prompts, str | bytes)
        request, encoded = self._parse(list(prompts) if is_many else [prompts], options)
        return (
            completions if request.sampling.num_return_sequences else completions[0]
            for completions in self._complete_in_order(request, encoded, mesh)
        )

    def stream(self, prompt: str, **options: Any) -> Stream:
        """An iterator over pieces of text which, joined, are `generate`'s. Its `.completion` is the result so far."""
        request, (ids,) = self._parse([prompt], options)
        return Stream(self._engine, request, Job(0, 0, ids))

    def score(self, text: str | Sequence[str], *, context: str | Sequence[str] = "", mesh: Mesh | None = None) -> Any:
        """The Score of `text` after `context`, or after BOS if that is empty. Lists give a list."""
        return scoring.score(self.model, self.tokenizer, text, context=context, mesh=mesh)

    def perplexity(self, text: str, *, stride: int | None = None, mesh: Mesh | None = None) -> float:
        """The perplexity of a text of any length, in windows `stride` tokens apart. None is the context length."""
        return scoring.perplexity(self.model, self.tokenizer, text, stride=stride, mesh=mesh)

    def quantize(self, kind: str, *, group_size: int | None = None, calibration: str | None = None) -> "LanguageModel":
        """A new model whose matrices are "int8" or "int4". This one stays as it is.

        Args:
          group_size: for int4, the weights that share a scale: 32, 64 or 128. None is 32.
          calibration: a text like those that the model will read, to fit the rounding to. int4 needs one to be good.
        """
        scheme, tokens = Scheme.parse(kind, group_size), None
        if calibration is not None:
            tokens = windows(self.model, self.tokenizer, calibration, MOST_TOKENS, "to calibrate on")
        return LanguageModel(quantize(self.model, scheme, tokens), self.tokenizer)

    def save(self, folder: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Writes a folder that `load` opens, and transformers too unless the model is quantised.

        A model that is there stays, unless `overwrite`.
        """
        saving.save(self.model, self.tokenizer, folder, overwrite=overwrite)

    def _parse(self, prompts: Sequence[Any], options: dict[str, Any]) -> tuple[Request, list[np.ndarray]]:
        request = Request.parse(self.config, self.tokenizer, len(prompts), options)
        return request, encode_prompts(self.config, self.tokenizer, prompts, request.max_new_tokens)

    def _complete_in_order(
        self, request: Request, prompts: Sequence[np.ndarray], mesh: Mesh | None
    ) -> Iterator[list[Completion]]:
        returned = request.sampling.returned
        samples = returned if request.sampling.beams == 1 else 1  # a beam search is one job with several results
        span = max(batches.sorting_span() * devices.count(mesh) // samples, 1)
        done: dict[tuple[int, int], Completion] = {}
        bar = _progress_bar(len(prompts) * samples) if len(prompts) > 1 and sys.stderr.isatty() else None
        for due in range(0, len(prompts), span):
            indices = range(due, min(due + span, len(prompts)))
            jobs = [Job(index, sample, prompts[index]) for index in indices for sample in range(samples)]
            for batch in batches.group(self.model, request, jobs, devices.count(mesh)):
                with bar or contextlib.nullcontext():  # off the screen whenever the caller runs, and may print
                    done |= self._complete(request, batch, returned // samples, mesh)
                    if bar:
                        bar.advance(bar.task_ids[0], len(batch))
                while all((due, sample) in done for sample in range(returned)):
                    yield [done.pop((due, sample)) for sample in range(returned)]
                    due += 1

    def _complete(
        self, request: Request, jobs: Sequence[Job], each: int, mesh: Mesh | None
    ) -> dict[tuple[int, int], Completion]:
        """Runs one batch of jobs with `each` results. Returns them by (prompt, sample)."""
        output, done = self._engine.complete(request, jobs, mesh), {}
        for row in range(len(jobs) * each):
            job, rank = jobs[row // each], row % each
            transcriber = Transcriber(self.tokenizer, request.stop_strings, bool(request.sampling.top_logprobs))
            transcriber.read(output, row)
            done[job.prompt, job.sample + rank] = transcriber.completion
        return done


def _progress_bar(total: int) -> Progress:
    columns = *Progress.get_default_columns(), MofNCompleteColumn()
    bar = Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False, redirect_stderr=False)
    bar.add_task("Generating", total=total)
    return bar
