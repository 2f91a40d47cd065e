"""A text-level call's prompts and options, checked and turned into ids before anything compiles."""

import dataclasses
import secrets
from collections.abc import Sequence
from typing import Any

import numpy as np

from gpt2_jax.config import GPT2Config
from gpt2_jax.decoding.arrays import check_room, with_options
from gpt2_jax.decoding.sampling import Packed, Sampling, check_id_sequences, check_integer, pack_newest_first
from gpt2_jax.inputs import check_ids
from gpt2_jax.tokenizer import Tokenizer, checked_prompt

_TEXT_OPTIONS = ("max_new_tokens", "seed", "bad_words", "stop_strings")
_DEFAULT_MAX_NEW_TOKENS = 32


class PromptError(ValueError):
    """The model cannot take the prompt at `index`."""

    def __init__(self, message: str, index: int = 0) -> None:
        super().__init__(message)
        self.index = index


@dataclasses.dataclass(frozen=True)
class Request:
    """The options of one call, for all its prompts."""

    sampling: Sampling
    max_new_tokens: int
    stop_strings: tuple[bytes, ...]
    seed: int | list[int]

    @classmethod
    def parse(cls, config: GPT2Config, tokenizer: Tokenizer, prompts: int, options: dict[str, Any]) -> "Request":
        options = dict(options)
        max_new_tokens, seed, bad_words, stop_strings = (options.pop(name, None) for name in _TEXT_OPTIONS)
        if max_new_tokens is None:
            max_new_tokens = _DEFAULT_MAX_NEW_TOKENS
        max_new_tokens = check_integer("max_new_tokens", max_new_tokens, 1)

        exact = options.get("bad_words_ids")
        banned = [
            *(ids.tolist() for ids in check_id_sequences("bad_words_ids", [] if exact is None else exact)),
            *(tokenizer.encode(form) for word in check_strings("bad_words", bad_words) for form in _forms(word)),
            *([row] for row in tokenizer.unused_ids(config.vocab_size)),
        ]
        # Packed here, since a small vocabulary in a large embedding leaves too many rows to check one by one.
        options["bad_words_ids"] = Packed(pack_newest_first(banned)) if banned else None
        sampling = with_options(Sampling(), options, _TEXT_OPTIONS)
        sampling.check(config, prompts, max_new_tokens)
        stops = tuple(string.encode() for string in check_strings("stop_strings", stop_strings))
        return cls(sampling, max_new_tokens, stops, _check_seed(seed, prompts))

    def seed_of(self, prompt: int) -> tuple[int, int]:
        """The prompt's seed, and the number to fold into it. With a seed of its own, it draws as it would alone."""
        return (self.seed[prompt], 0) if isinstance(self.seed, list) else (self.seed, prompt)


def encode_prompts(config: GPT2Config, tokenizer: Tokenizer, prompts: Sequence[str], new: int) -> list[np.ndarray]:
    """Each prompt's ids, which leave room for `new` tokens. An empty prompt is the BOS token."""
    encoded = []
    for index, prompt in enumerate(prompts):
        name = "a prompt" if len(prompts) == 1 else f"the prompt at index {index}"
        try:
            encoded.append(_encode_prompt(config, tokenizer, prompt, new, name))
        except ValueError as error:
            raise PromptError(str(error), index) from None
    return encoded


def _encode_prompt(config: GPT2Config, tokenizer: Tokenizer, prompt: str, new: int, name: str) -> np.ndarray:
    if not isinstance(prompt, str):
        raise ValueError(f"{name} must be a str, got {type(prompt).__name__}: for ids, call gpt2_jax.generate")
    if not prompt and config.bos_token_id is None:
        raise ValueError(f"{name} is empty, and this model has no BOS token to start from: give it some text")
    checked_prompt(prompt, name)
    ids = np.array(tokenizer.encode_prompt(prompt) if prompt else [config.bos_token_id], np.int32)
    check_room(config, len(ids), new, name)
    check_ids(config, ids)
    return ids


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


def _check_seed(seed: Any, prompts: int) -> int | list[int]:
    if seed is None:
        return secrets.randbits(64)
    is_list = isinstance(seed, list | tuple | range | np.ndarray)
    seeds = [check_integer("seed", one, 0) for one in (seed if is_list else [seed])]
    if (largest := max(seeds, default=0)) >= 2**64:
        raise ValueError(f"seed must be below 2**64, got {largest}")
    if is_list and len(seeds) != prompts:
        raise ValueError(f"seed must be one integer, or one for each of {prompts} prompts, got {len(seeds)}")
    return seeds if is_list else seeds[0]
