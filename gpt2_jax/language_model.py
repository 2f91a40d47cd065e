"""The text-level API: a model and its tokenizer, from strings to strings."""

import copy
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from typing import Any, Literal, Self, Unpack, overload

from jax.sharding import Mesh
from jax.typing import DTypeLike

from gpt2_jax import models, scoring
from gpt2_jax.checkpoint import Checkpoint, derived, load_checkpoint, save_adapter, save_checkpoint
from gpt2_jax.engine import results
from gpt2_jax.engine.engine import Engine
from gpt2_jax.engine.executor import Source
from gpt2_jax.engine.options import Options, for_chat
from gpt2_jax.engine.request import Call, Prompt, each_prompt, encode_chat, is_one_prompt
from gpt2_jax.engine.results import Result
from gpt2_jax.engine.stream import Completion, Stream
from gpt2_jax.models import Config, Model
from gpt2_jax.models.hooks import Hook
from gpt2_jax.progress import ProgressBar
from gpt2_jax.quantize import QuantizationConfig, quantize
from gpt2_jax.quantize.calibration import MOST_TOKENS, windows
from gpt2_jax.scoring import Score
from gpt2_jax.tokenization import Message, Tokenizer
from pallas_kernels.common.backend import check_hardware

type Location = str | os.PathLike[str]


class CallOptions(Options, total=False):
    mesh: Mesh | None  # Its devices share the prompts. Every process that has some of them makes the same call.
    progress: bool | None  # None shows a bar for several prompts, on a terminal


def load(
    source: Location = "openai-community/gpt2",
    *,
    dtype: DTypeLike | None = None,
    backend: str = "auto",
    window: int | None = None,
    cache_dtype: DTypeLike | None = None,
    revision: str | None = None,
    subfolder: str | None = None,
    tokenizer: Location | None = None,
    adapter: Location | None = None,
    split_special_tokens: bool | None = None,
    generation_defaults: Mapping[str, Any] | None = None,
    max_batch_size: int | None = None,
    cache_tokens: int | None = None,
) -> "LanguageModel":
    """Opens a checkpoint by its hub name, folder or file. `dtype`, `backend`, `window` and `cache_dtype` are `GPT2`'s.

    Args:
      revision: a hub model's branch, tag or commit.
      subfolder: where the model is, within the repository or folder.
      tokenizer: another hub name or folder to take the tokenizer from.
      adapter: the hub name or folder of a LoRA adapter in PEFT's format, to apply to the model.
      split_special_tokens: whether <|endoftext|> and its like are plain text. None is as the tokenizer was saved.
      generation_defaults: options of `generate`, in place of those in generation_config.json.
      max_batch_size: the most sequences that decode at once. None suits the device.
      cache_tokens: the most tokens that the engine's cache may grow to hold. None suits the device.
    """
    check_hardware(backend)
    checkpoint = load_checkpoint(
        source,
        dtype=dtype,
        backend=backend,
        window=window,
        cache_dtype=cache_dtype,
        revision=revision,
        subfolder=subfolder,
        tokenizer=tokenizer,
        adapter=adapter,
        split_special_tokens=split_special_tokens,
        generation_defaults=generation_defaults,
    )
    lm = LanguageModel(
        checkpoint.model,
        checkpoint.tokenizer,
        generation_defaults=checkpoint.generation_defaults,
        max_batch_size=max_batch_size,
        cache_tokens=cache_tokens,
    )
    lm._metadata = checkpoint.metadata
    return lm


class LanguageModel:
    """Generates and scores text. docs/generating.md lists the options. Threads may share one.

    Attributes:
      model: may be changed in place, or set to another. Each call uses it as it is then.
      generation_defaults: the options that apply where a call gives none of its own.
    """

    def __init__(
        self,
        model: Model,
        tokenizer: Tokenizer,
        *,
        generation_defaults: Mapping[str, Any] | None = None,
        max_batch_size: int | None = None,
        cache_tokens: int | None = None,
    ) -> None:
        self.model, self.tokenizer, self.generation_defaults = model, tokenizer, dict(generation_defaults or {})
        self.engine = Engine(max_batch_size, cache_tokens)
        self._metadata: Mapping[str, Any] = {}
        try:
            if self.generation_defaults:
                self.call({}, 1)
        except ValueError as error:
            raise ValueError(
                f"in the generation defaults, {error}. To do without them, pass generation_defaults={{}}"
                " (--no-generation-defaults)"
            ) from None

    def __getstate__(self) -> dict[str, Any]:
        """A copy gets an engine of its own."""
        return vars(self) | {"engine": (self.engine.max_batch_size, self.engine.cache_tokens)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(
            state, engine=Engine(*state["engine"]), generation_defaults=dict(state["generation_defaults"])
        )

    @property
    def config(self) -> Config:
        return self.model.config

    @overload
    def generate(  # type: ignore[overload-overlap]
        self, prompts: Prompt, *, num_return_sequences: None = ..., **options: Unpack[CallOptions]
    ) -> Completion: ...
    @overload
    def generate(  # type: ignore[overload-overlap]
        self, prompts: Prompt, *, num_return_sequences: int, **options: Unpack[CallOptions]
    ) -> list[Completion]: ...
    @overload
    def generate(
        self, prompts: Iterable[Prompt], *, num_return_sequences: None = ..., **options: Unpack[CallOptions]
    ) -> list[Completion]: ...
    @overload
    def generate(
        self, prompts: Iterable[Prompt], *, num_return_sequences: int, **options: Unpack[CallOptions]
    ) -> list[list[Completion]]: ...
    def generate(self, prompts: Prompt | Iterable[Prompt], **options: Any) -> Any:
        """A prompt gives a Completion, or with `num_return_sequences` a list. Many give a list of those, in order.

        A prompt is a text, a list of ids, or a `Request` with options of its own.
        """
        completions = list(self.generate_iter(prompts, **options))
        return completions[0] if is_one_prompt(prompts) else completions

    def generate_iter(
        self,
        prompts: Prompt | Iterable[Prompt],
        *,
        num_return_sequences: int | None = None,
        **options: Unpack[CallOptions],
    ) -> Iterator[Result]:
        """`generate`, yielding each result once it and those before it are done. All prompts are checked first."""
        listed, mesh, progress = list(each_prompt(prompts)), options.pop("mesh", None), options.pop("progress", None)
        call = self.call({**options, "num_return_sequences": num_return_sequences}, len(listed))
        requests = [call.check(index, prompt) for index, prompt in enumerate(listed)]
        bar = ProgressBar("generating", len(listed), shown=progress if progress or len(listed) > 1 else False)
        return results.in_order(results.as_completed(self.engine, call.source, requests, mesh, bar))

    def generate_as_completed(
        self,
        prompts: Prompt | Iterable[Prompt],
        *,
        num_return_sequences: int | None = None,
        **options: Unpack[CallOptions],
    ) -> Iterator[tuple[int, Result | Exception]]:
        """Each prompt's index and result, as it finishes. Prompts are read lazily, and a bad one gives its error."""
        each, mesh, progress = each_prompt(prompts), options.pop("mesh", None), options.pop("progress", None)
        count = len(each) if isinstance(each, Sized) else None
        call = self.call({**options, "num_return_sequences": num_return_sequences}, count)
        bar = ProgressBar("generating", count, shown=progress)
        return results.as_completed(self.engine, call.source, call.check_lazily(each), mesh, bar)

    def stream(self, prompt: Prompt, **options: Unpack[Options]) -> Stream:
        """An iterator over pieces of text which, joined, are `generate`'s. Its `.completion` is the result so far."""
        call = self.call({"num_return_sequences": 1, **options}, 1)
        return results.stream(self.engine, call.source, call.check(0, prompt))

    @overload
    def chat(
        self, messages: Sequence[Message], *, stream: Literal[False] = ..., **options: Unpack[Options]
    ) -> Completion: ...
    @overload
    def chat(self, messages: Sequence[Message], *, stream: Literal[True], **options: Unpack[Options]) -> Stream: ...
    def chat(self, messages: Sequence[Message], *, stream: bool = False, **options: Any) -> Completion | Stream:
        """The assistant's reply to messages such as `{"role": "user", "content": "Hello"}`."""
        call = self.call(
            {"num_return_sequences": 1, **for_chat(self.config, self.tokenizer, options, self.generation_defaults)}, 1
        )
        reply = results.stream(
            self.engine, call.source, call.check(0, encode_chat(self.tokenizer, messages), "the chat")
        )
        return reply if stream else reply.result()

    def warm_up(self) -> None:
        """Compiles now what `generate`, `stream` and `chat` would wait for, and gives the cache its full size."""
        self.engine.warm_up(Source.of(self.model, self.tokenizer))

    def call(self, options: Mapping[str, Any], prompts: int | None) -> Call:
        """Checks a call's options against the model as it is now. This is for the layers above, and is not public."""
        source = Source.of(self.model, self.tokenizer)
        return Call(source, self.engine.sizes(source).cache_tokens, options, self.generation_defaults, prompts)

    @overload
    def score(  # type: ignore[overload-overlap]
        self,
        text: str | Sequence[int],
        *,
        context: str | Sequence[int] | None = ...,
        **options: Unpack[scoring.ScoreOptions],
    ) -> Score: ...
    @overload
    def score(
        self, text: scoring.Texts, *, context: scoring.Texts | None = ..., **options: Unpack[scoring.ScoreOptions]
    ) -> list[Score]: ...
    def score(
        self, text: scoring.Texts, *, context: scoring.Texts | None = None, **options: Unpack[scoring.ScoreOptions]
    ) -> Any:
        """The Score of a text or its ids, after `context` or else after BOS. Many give a list. See docs/scoring.md."""
        return scoring.score(self.model, self.tokenizer, text, context=context, **options)

    @overload
    def perplexity(self, text: str | Iterator[str], *, stride: int | None = ..., mesh: Mesh | None = ...) -> float: ...  # type: ignore[overload-overlap]
    @overload
    def perplexity(self, text: Iterable[str], *, stride: int | None = ..., mesh: Mesh | None = ...) -> list[float]: ...
    def perplexity(self, text: Iterable[str], *, stride: int | None = None, mesh: Mesh | None = None) -> Any:
        """The perplexity of a text of any length, in windows `stride` tokens apart. None is the context length.

        A list of texts gives a list. An iterator, such as an open file, gives one text's parts in order.
        """
        return scoring.perplexity(self.model, self.tokenizer, text, stride=stride, mesh=mesh)

    def with_hooks(self, hooks: Mapping[str, Hook]) -> Self:
        """A new model that shares these weights, and runs each hook at its site. docs/studying.md has examples."""
        return self._with_model(models.with_hooks(self.model, hooks))

    def astype(self, dtype: DTypeLike | None) -> Self:
        """A new model that multiplies in `dtype`. None is this device's default."""
        return self._with_model(models.astype(self.model, dtype))

    def quantize(
        self, kind: str, *, group_size: int | None = None, calibration: str | Iterator[str] | None = None
    ) -> Self:
        """A new model whose matrices are "int8" or "int4". This one stays as it is.

        Args:
          group_size: for int4, the weights that share a scale: 32, 64 or 128. None is 32.
          calibration: a text like those that the model will read, to fit the rounding to. int4 needs one to be good.
        """
        config, tokens = QuantizationConfig.parse(kind, group_size), None
        if calibration is not None:
            tokens = windows(self.model, self.tokenizer, calibration, MOST_TOKENS, "to calibrate on")
        return self._with_model(quantize(self.model, config, tokens))

    def merge(self) -> Self:
        """A new, stock model whose matrices have this one's adapter added in."""
        other = self._with_model(models.merged(self.model))
        other._metadata = derived(self._metadata)
        return other

    def save(self, folder: Location, *, overwrite: bool = False, dtype: DTypeLike | None = None) -> None:
        """Writes a folder that `load` opens, and transformers too unless the model is quantised.

        An adapter is merged in. `dtype` is that of the saved weights. A model that is there stays, unless `overwrite`.
        """
        save_checkpoint(self._checkpoint, folder, overwrite=overwrite, dtype=dtype)

    def save_adapter(self, folder: Location, *, overwrite: bool = False) -> None:
        """Writes the LoRA adapter alone, in PEFT's format."""
        save_adapter(self._checkpoint, folder, overwrite=overwrite)

    @property
    def _checkpoint(self) -> Checkpoint:
        return Checkpoint(self.model, self.tokenizer, self.generation_defaults, self._metadata)

    def _with_model(self, model: Model) -> Self:
        other = copy.copy(self)
        other.model = model
        return other
