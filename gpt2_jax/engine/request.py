"""A call's prompts and options, checked and turned into ids before anything runs."""

import dataclasses
import secrets
import weakref
from array import array
from collections import abc
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple, Unpack

import jax
import numpy as np

from gpt2_jax.checks import check_integer, check_ordered
from gpt2_jax.engine.executor import Source
from gpt2_jax.engine.options import Options, Settings, with_defaults
from gpt2_jax.engine.sequence import id_array
from gpt2_jax.generation.arrays import check_room
from gpt2_jax.generation.sampling import NUMBERS
from gpt2_jax.models import Config
from gpt2_jax.runner import Snapshot
from gpt2_jax.tokenization import Message, Tokenizer, check_messages, checked_prompt

type Ids = abc.Sequence[int] | np.ndarray | jax.Array
type Prompt = str | Ids | Request

_DEFAULT_MAX_NEW_TOKENS = 32
# Prompts that differ only in these share their `Settings`, which take longer to check than a prompt to encode.
_OF_THE_PROMPT = ("max_new_tokens", "max_length", "truncate", "seed")
_ONE_A_PROMPT = (*NUMBERS, "max_new_tokens", "max_length", "seed")
# A model with no chat template will still continue a transcript. A reply is the rest of its line.
_SPEAKERS = {"system": "", "user": "User: ", "assistant": "Assistant:"}
# Each model's latest `Settings`. Checking them again would add much to a GPU's wait for a first token.
_MOST_PARSED = 16
_parsed = weakref.WeakKeyDictionary[Snapshot, dict[Any, Settings]]()


@dataclasses.dataclass(frozen=True, init=False)
class Request:
    """A prompt, as text or ids, with options of its own. They win over the call's."""

    prompt: str | Ids
    options: Mapping[str, Any]

    def __init__(
        self, prompt: str | Ids, *, num_return_sequences: int | None = None, **options: Unpack[Options]
    ) -> None:
        given = {**options, "num_return_sequences": num_return_sequences}
        vars(self).update(prompt=prompt, options={name: value for name, value in given.items() if value is not None})


class PromptError(ValueError):
    """The model cannot take the prompt at `index`."""

    def __init__(self, message: str, index: int = 0) -> None:
        super().__init__(message)
        self.index = index


class CheckedRequest(NamedTuple):
    ids: array[int]
    limit: int  # the most new tokens
    settings: Settings
    seed: tuple[int, int]  # and the number to fold into it. With a seed of its own, a prompt draws as it would alone.


class Call:
    """One call's options, which each of its prompts is checked against. `count` is None if they come lazily."""

    def __init__(
        self,
        source: Source,
        cache_tokens: int,
        options: Mapping[str, Any],
        defaults: Mapping[str, Any],
        count: int | None,
    ) -> None:
        self.source, self._config, self._tokenizer = source, source.snapshot.runner.config, source.tokenizer
        self._cache_tokens, self._defaults, self._count = cache_tokens, defaults, count
        self._random_seed = secrets.randbits(64)
        self._lists = {name: options[name] for name in _ONE_A_PROMPT if _is_list(options.get(name))}
        self._shared = {name: value for name, value in options.items() if name not in self._lists}
        for name, values in self._lists.items():
            if count is None:
                raise ValueError(f"{name} must be one number here: give a prompt its own with gpt2_jax.Request")
            if len(values) != count:
                kind = "integer" if name == "seed" else "number"
                raise ValueError(f"{name} must be one {kind}, or one for each of {count} prompts, got {len(values)}")
            self._lists[name] = values.tolist() if hasattr(values, "tolist") else values
        self._shared_settings: Settings | None = None
        self._parsed = _parsed.setdefault(source.snapshot, {})
        # So that a bad option is not blamed on a prompt.
        self._common = self._options_of({name: values[0] for name, values in self._lists.items() if count})
        self.settings = self._common[0]

    def check(self, index: int, prompt: Prompt, name: str | None = None) -> CheckedRequest:
        name = name or ("a prompt" if self._count == 1 else f"the prompt at index {index}")
        own = {option: values[index] for option, values in self._lists.items()}
        if isinstance(prompt, Request):
            own = with_defaults(prompt.options, own)
            prompt = prompt.prompt
        try:
            settings, lengths, seed = self._options_of(own) if own else self._common
            ids, limit = lengths.fit(self._encode(prompt, name), len(self._tokenizer.prompt_start), name)
        except ValueError as error:
            raise PromptError(str(error), index) from None
        return CheckedRequest(ids, limit, settings, (seed, 0 if "seed" in own else index))

    def check_lazily(self, prompts: Iterable[Prompt]) -> Iterator[CheckedRequest | Exception]:
        for index, prompt in enumerate(prompts):
            try:
                yield self.check(index, prompt)
            except PromptError as error:
                yield error

    def _options_of(self, own: Mapping[str, Any]) -> tuple[Settings, "_Lengths", int]:
        given = with_defaults(own, self._shared)
        options = with_defaults(given, self._defaults)
        new, max_length, truncate, seed = (options.pop(name, None) for name in _OF_THE_PROMPT)
        settings = self._settings(options, shared=own.keys() <= {*_OF_THE_PROMPT})
        lengths = _Lengths.parse(self._config, self._cache_tokens, new, max_length, truncate, "max_new_tokens" in given)
        if (least := given.get("min_new_tokens", 0)) > lengths.new:
            raise ValueError(f"min_new_tokens={least} is above max_new_tokens={lengths.new}: lower it")
        return settings, lengths, self._random_seed if seed is None else check_integer("seed", seed, 0, 2**64 - 1)

    def _settings(self, options: Mapping[str, Any], shared: bool) -> Settings:
        """Those of an earlier prompt or call, where they are known to be the same. `shared` ones are the call's own."""
        if shared and self._shared_settings:
            return self._shared_settings
        key = (self._tokenizer, repr(options)) if all(map(_is_plain, options.values())) else None
        if not (settings := self._parsed.get(key)):
            if listed := [name for name in _ONE_A_PROMPT if _is_list(options.get(name))]:
                raise ValueError(f"{listed[0]} must be one number here, got {options[listed[0]]!r}")
            settings = Settings.parse(self._config, self._tokenizer, options)
            if len(self._parsed) >= _MOST_PARSED:
                self._parsed.clear()
            if key:
                self._parsed[key] = settings
        if shared:
            self._shared_settings = settings
        return settings

    def _encode(self, prompt: str | Ids, name: str) -> array[int]:
        """An empty prompt is the BOS token. Ids are taken as they are."""
        config = self._config
        if isinstance(prompt, str):
            ids: Any = self._tokenizer.encode_prompt(checked_prompt(prompt, name)) if prompt else []
        else:
            ids = prompt.tolist() if hasattr(prompt, "tolist") and _is_list(prompt) else prompt
        if _is_list(ids) and not ids:
            if config.bos_token_id is None:
                raise ValueError(f"{name} is empty, and this model has no BOS token to start from: give it some text")
            return id_array([config.bos_token_id])
        if _is_list(ids) and (packed := _packed(ids, config.vocab_size)):
            return packed
        if not is_ids(ids):
            raise ValueError(f"{name} must be a str or a list of ids, got {type(prompt).__name__}")
        bad = min(ids) if min(ids) < 0 else max(ids)
        raise ValueError(f"{name} holds the token id {bad}, but ids run from 0 to {config.vocab_size - 1}")


class _Lengths(NamedTuple):
    """The options that decide how much of the context a prompt and its completion take."""

    config: Config
    cache_tokens: int
    new: int
    total: int | None  # of the two together, which may cut the completion short
    truncates: bool

    @classmethod
    def parse(
        cls, config: Config, cache_tokens: int, new: Any, max_length: Any, truncate: Any, is_given: bool
    ) -> "_Lengths":
        if truncate not in (None, "left"):
            raise ValueError(f"truncate must be 'left' or None, got {truncate!r}")
        most = min(config.max_position_embeddings, cache_tokens)
        total = None if max_length is None else min(check_integer("max_length", max_length, 1), most)
        if new is None:
            new = total or _DEFAULT_MAX_NEW_TOKENS
        else:  # A checkpoint's default is a wish for long replies, and no reason to refuse a long prompt.
            new, total = check_integer("max_new_tokens", new, 1), None if is_given else most
        return cls(config, cache_tokens, new, total, truncate is not None)

    def fit(self, ids: array[int], kept: int, name: str) -> tuple[array[int], int]:
        """The ids, and the most new tokens after them. Truncating leaves the first `kept`, which are the BOS."""
        room = self.total - 1 if self.total else min(self.config.max_position_embeddings, self.cache_tokens) - self.new
        if self.truncates and len(ids) > room > kept:
            ids = ids[:kept] + ids[kept - room :]
        limit = min(self.new, self.total - len(ids)) if self.total else self.new
        check_room(self.config, len(ids), max(limit, 1), name)
        if len(ids) + max(limit, 1) > self.cache_tokens:
            raise ValueError(
                f"{name} of {len(ids)} tokens plus max_new_tokens={max(limit, 1)} can never fit a cache of"
                f" {self.cache_tokens:,} tokens: shorten it, or load the model with a larger cache_tokens"
            )
        if limit < 1:
            raise ValueError(
                f"{name} of {len(ids)} tokens leaves no room under max_length={self.total}: pass max_new_tokens"
            )
        return ids, limit


def _packed(ids: abc.Sequence[Any], vocab_size: int) -> array[int] | None:
    """None unless all are ids. Asking each for its type would take three times as long, while the GPU waits."""
    try:
        values = np.asarray(packed := id_array(ids))
    except (TypeError, OverflowError):
        return None
    has_bool = any(isinstance(ids[index], bool) for index in (values < 2).nonzero()[0].tolist())
    return None if has_bool or values[values.argmax()] >= vocab_size else packed


def _is_plain(value: object) -> bool:
    """Whether its `repr` is short and says all about it."""
    items: Any = value if type(value) in (list, tuple) else [value]
    return len(items) <= 16 and all(type(item) in (bool, int, float, str) for item in items)


def _is_list(value: object) -> bool:
    if value is None or isinstance(value, list | tuple | range):  # first, since asking about a JAX array is slow
        return value is not None
    return isinstance(value, np.ndarray | jax.Array) and value.ndim > 0


def is_ids(value: Any) -> bool:
    """Whether this is one prompt's ids, as opposed to several prompts."""
    if isinstance(value, np.ndarray | jax.Array):
        return value.ndim == 1 and value.dtype.kind in "iu"
    kinds = set(map(type, value)) if _is_list(value) else set()
    return bool(kinds) and all(issubclass(kind, int | np.integer) and kind is not bool for kind in kinds)


def is_one_prompt(value: object) -> bool:
    return isinstance(value, str | Request) or is_ids(value)


def each_prompt(prompts: Prompt | Iterable[Prompt]) -> Iterable[Any]:
    return [prompts] if is_one_prompt(prompts) else check_ordered("prompts", prompts)


def encode_chat(tokenizer: Tokenizer, messages: abc.Sequence[Message]) -> list[int]:
    """The ids that ask for the assistant's next turn. A special token's spelling in a message stays text."""
    if tokenizer.chat_template is not None:
        return tokenizer.encode_chat(messages)
    turns = "".join(f"{_SPEAKERS[turn['role']]}{turn['content']}\n" for turn in check_messages(messages))
    text = checked_prompt(turns + _SPEAKERS["assistant"], "the chat")
    return tokenizer.prompt_start + tokenizer.encode(text, special=False)
