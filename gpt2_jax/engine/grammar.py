"""Output that follows a JSON schema, a regular expression or a list of choices. llguidance finds what may come next."""

import contextlib
import functools
import itertools
import json
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from gpt2_jax.tokenization import Tokenizer

GRAMMAR_OPTIONS = ("json_schema", "regex", "choices")
MOST_CHARACTERS = 100_000
# With free white space, a small model can write it for ever. A schema's own "x-guidance" entry overrides this.
_JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


class Grammar:
    """Compiled once, from one of `GRAMMAR_OPTIONS`. Each sequence follows it with a `Matcher` of its own."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, eos: tuple[int, ...], **given: Any) -> None:
        if len(given) > 1:
            raise ValueError(f"pass only one of {', '.join(GRAMMAR_OPTIONS)}, got {' and '.join(given)}")
        ((name, value),) = given.items()
        if len(text := _as_text(name, value)) > MOST_CHARACTERS:
            raise ValueError(f"{name} has more than {MOST_CHARACTERS:,} characters: shorten it")
        self._start, self._eos, self._words = _compile(tokenizer, vocab_size, name, text), eos, -(-vocab_size // 32)

    def matcher(self) -> "Matcher":
        return Matcher(self._start.deep_copy(), self._eos, self._words)


class Matcher:
    """Where one sequence is in its grammar."""

    def __init__(self, state: Any, eos: tuple[int, ...], words: int) -> None:
        self._state, self._eos = state, eos
        self._ahead: list[int] = []  # forced tokens that the state has taken, and the sequence has yet to
        self.forced: list[int] = []
        self.allowed = np.zeros(words, np.uint32)  # a bit for each id that may follow those

    def prepare(self, most: int) -> int:
        """Sets `forced` and `allowed`. Returns the steps that can run without the host: those tokens, and one more."""
        state = self._state
        if not self._ahead:  # An EOS may be an ordinary token, which must not end the output halfway.
            self._ahead = list(itertools.takewhile(lambda id: id not in self._eos, state.compute_ff_tokens()))
            if self._ahead:
                state.consume_tokens(self._ahead)
        self.forced = self._ahead[:most]
        if len(self.forced) == most or (self.forced and state.is_stopped()):
            return len(self.forced)
        self.allowed[:] = np.frombuffer(state.compute_bitmask(), np.uint32, len(self.allowed))
        for id in self._eos:
            bit = np.uint32(1 << id % 32)
            self.allowed[id // 32] = self.allowed[id // 32] & ~bit | bit * state.is_accepting()
        return len(self.forced) + 1

    def advance(self, tokens: list[int]) -> str | ValueError | None:
        """Takes the tokens that were chosen. Returns "stop" if the output is whole, and nothing more may follow."""
        state, chosen, self._ahead = self._state, tokens[len(self._ahead) :], self._ahead[len(tokens) :]
        if chosen:
            state.consume_tokens(chosen)
        if state.is_error():
            return ValueError(f"the grammar is too complex, or the tokenizer cannot spell it: {state.get_error():.500}")
        if self._ahead or not state.is_stopped():
            return None
        return "stop" if state.is_accepting() else "banned"


@functools.lru_cache(maxsize=32)
def _compile(tokenizer: Tokenizer, vocab_size: int, name: str, text: str) -> Any:
    """llguidance's matcher at the start. Many requests bring the same grammar, and each takes a copy."""
    try:
        from llguidance import LLMatcher, LLParserLimits, regex_to_lark
    except ImportError:
        raise ValueError(f"{name} needs llguidance: install gpt2-jax[serve]") from None
    try:
        if name == "json_schema":
            text = LLMatcher.grammar_from_json_schema(text, defaults=_JSON_STYLE)  # type: ignore[arg-type]
        elif name == "regex":
            text = f"start: /{regex_to_lark(text, use_ascii='d')}/"  # or \d would be a digit of any script
        limits = LLParserLimits(verbose_errors=False)
        start = LLMatcher(_vocabulary(tokenizer, vocab_size), text, log_level=0, limits=limits)
    except ValueError as error:
        raise ValueError(f"{name} cannot be compiled: {error!s:.500}") from None
    if start.is_error():
        raise ValueError(f"{name} cannot be compiled: {' '.join(start.get_error().split()):.500}")
    return start


def _as_text(name: str, value: Any) -> str:
    """A schema as JSON, a regex as it is, and choices as a grammar in Lark's notation."""
    if name == "regex" and isinstance(value, str):
        return value
    if name == "json_schema" and isinstance(value, Mapping):
        try:
            return json.dumps(value, allow_nan=False)
        except (TypeError, ValueError, RecursionError) as error:
            raise ValueError(f"json_schema must hold only what JSON can: {error}") from None
    is_list = isinstance(value, Sequence) and not isinstance(value, str)
    if name == "choices" and is_list and value and all(isinstance(choice, str) and choice for choice in value):
        return "start: CHOICE\nCHOICE: " + " | ".join(json.dumps(choice, ensure_ascii=False) for choice in value)
    wanted = {"regex": "a string", "json_schema": "a dict", "choices": "a list of non-empty strings"}[name]
    raise ValueError(f"{name} must be {wanted}, got {value!r:.100}")


@functools.lru_cache(maxsize=4)
def _vocabulary(tokenizer: Tokenizer, vocab_size: int) -> Any:
    from llguidance import LLTokenizer, TokenizerWrapper

    class Vocabulary:
        """llguidance gets an EOS that the model lacks, since each request has EOS ids of its own."""

        eos_token_id, bos_token_id = vocab_size, None
        special_token_ids = (*(id for id in tokenizer.special_ids if id < vocab_size), vocab_size)
        tokens = (
            *(tokenizer.token_bytes(id) if id < tokenizer.vocab_size else b"" for id in range(vocab_size)),
            b"<end>",
        )

        def __call__(self, text: str) -> list[int]:
            """The ids to force. A tokenizer's own may spell something else, as when it lowers the case."""
            data = text.encode()
            with contextlib.suppress(ValueError):  # It has no token for some character.
                ids = tokenizer.encode(text, special=False, continuation=True)
                if max(ids, default=0) < vocab_size and b"".join(self.tokens[id] for id in ids) == data:
                    return ids
            return built[0].greedy_tokenize(text) if built else []

    built: list[LLTokenizer] = []
    built.append(LLTokenizer(TokenizerWrapper(Vocabulary())))
    return built[0]
