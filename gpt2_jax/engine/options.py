"""The options of a text-level call: their types, their defaults, and their checked form."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, TypedDict

import numpy as np

from gpt2_jax.checks import check_integer
from gpt2_jax.engine.grammar import GRAMMAR_OPTIONS, Grammar
from gpt2_jax.generation.arrays import with_options
from gpt2_jax.generation.sampling import WARPERS, LogitsProcessor, Sampling, checked_ids, checked_sequences
from gpt2_jax.models import Config
from gpt2_jax.tokenization import Tokenizer

type Each[T] = T | Sequence[T] | np.ndarray | None  # one value, or one for each prompt


class Options(TypedDict, total=False):
    """What `generate`, `stream`, `chat` and `Request` take. docs/generating.md defines each."""

    max_new_tokens: Each[int]
    max_length: Each[int]
    min_new_tokens: Each[int]
    truncate: Literal["left"] | None
    do_sample: bool | None
    temperature: Each[float]
    top_k: Each[int]
    top_p: Each[float]
    min_p: Each[float]
    seed: Each[int]
    logits_processor: LogitsProcessor | None
    logit_bias: Mapping[int, float] | None
    repetition_penalty: Each[float]
    presence_penalty: Each[float]
    frequency_penalty: Each[float]
    penalty_window: Each[int]
    penalize_prompt: Each[bool]
    no_repeat_ngram_size: Each[int]
    bad_words: str | Sequence[str] | None
    bad_words_ids: Sequence[Sequence[int]] | None
    suppress_tokens: Sequence[int] | None
    json_schema: Mapping[str, Any] | None
    regex: str | None
    choices: Sequence[str] | None
    eos_token_id: int | Sequence[int] | None
    pad_token_id: int | None
    stop_strings: str | Sequence[str] | None
    stop_ids: Sequence[Sequence[int]] | None
    top_logprobs: int | None
    num_beams: int | None
    length_penalty: Each[float]
    early_stopping: bool | Literal["never"] | None


KNOWN = (*Options.__annotations__, "num_return_sequences")


@dataclasses.dataclass(frozen=True, eq=False)
class Settings:
    """Checked options, each with one value."""

    sampling: Sampling
    eos: tuple[int, ...]
    stop_ids: list[list[int]]
    stop_strings: tuple[bytes, ...]
    longest_stop: int  # in ids or in bytes
    spell: Callable[[int], bytes]
    grammar: Grammar | None

    @classmethod
    def parse(cls, config: Config, tokenizer: Tokenizer, given: Mapping[str, Any]) -> "Settings":
        options = dict(given)
        if (
            pad := options.pop("pad_token_id", None)
        ) is not None:  # Nothing here is padded, but a wrong id is a mistake.
            check_integer("pad_token_id", pad, 0, config.vocab_size - 1)
        stop_strings = tuple(text.encode() for text in check_strings("stop_strings", options.pop("stop_strings", None)))
        words = [form for word in check_strings("bad_words", options.pop("bad_words", None)) for form in _forms(word)]
        options["bad_words_ids"] = [
            *checked_sequences("bad_words_ids", options.get("bad_words_ids", [])),
            *filter(None, (tokenizer.encode(word, continuation=True) for word in words)),
        ]
        shapes = {name: options.pop(name) for name in GRAMMAR_OPTIONS if name in options}
        sampling = with_options(Sampling(), options, KNOWN)
        sampling.check(config, 1)
        eos = config.eos_token_ids if sampling.eos_token_id is None else tuple(sampling.eos_token_id.tolist())
        stop_ids = [ids.tolist() for ids in checked_sequences("stop_ids", options.get("stop_ids", []))]
        if shapes and sampling.beams > 1:
            raise ValueError(f"{min(shapes)} cannot be combined with num_beams={sampling.beams}: drop one of them")
        grammar = Grammar(tokenizer, config.vocab_size, eos, **shapes) if shapes else None
        longest = max(map(len, [*stop_ids, *stop_strings]), default=0)
        return cls(sampling, eos, stop_ids, stop_strings, longest, tokenizer.token_bytes, grammar)


def with_defaults(given: Mapping[str, Any], defaults: Mapping[str, Any]) -> dict[str, Any]:
    """The given options win, and so does their choice between sampling and beams. None is not a choice."""
    own = {name: value for name, value in given.items() if value is not None or name not in KNOWN}
    dropped: set[str] = set()
    if own.get("do_sample") is True or ("do_sample" not in own and own.keys() & WARPERS):
        dropped = {"do_sample", "num_beams"}
    elif "num_beams" in own and not np.array_equal(own["num_beams"], 1):
        dropped = {"do_sample", *WARPERS}
    if "max_length" in own:
        dropped.add("max_new_tokens")
    return {name: value for name, value in defaults.items() if name not in dropped and value is not None} | own


def for_chat(
    config: Config, tokenizer: Tokenizer, given: Mapping[str, Any], defaults: Mapping[str, Any]
) -> dict[str, Any]:
    """A call's options, with whatever else ends the assistant's turn."""
    options = with_defaults(given, defaults)
    if tokenizer.chat_template is None and not options.keys() & GRAMMAR_OPTIONS:
        return {**given, "stop_strings": [*check_strings("stop_strings", options.get("stop_strings")), "\n"]}
    if given.get("eos_token_id") is not None:
        return dict(given)
    eos = checked_ids("eos_token_id", options.get("eos_token_id", config.eos_token_ids)).tolist()
    return {**given, "eos_token_id": list(dict.fromkeys([*eos, *tokenizer.end_of_turn_ids]))}


def check_strings(name: str, value: Any) -> list[str]:
    """None, a string or a list of strings -> a list."""
    strings = [] if value is None else list(value) if isinstance(value, list | tuple | set) else [value]
    if not all(isinstance(string, str) and string for string in strings):
        raise ValueError(f"{name} must be a non-empty string or a list of them, got {value!r}")
    if any("\ud800" <= letter <= "\udfff" for string in strings for letter in string):
        raise ValueError(f"{name} holds a surrogate, which UTF-8 cannot encode: remove it from {value!r}")
    return strings


def _forms(word: str) -> set[str]:
    """A word at the start of a line and after a space, which are different tokens."""
    bare = word.removeprefix(" ") or word
    return {bare, f" {bare}"}
