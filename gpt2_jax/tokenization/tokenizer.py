"""Text to ids and back."""

import contextlib
import functools
import hashlib
import itertools
import json
import re
import secrets
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from gpt2_jax.tokenization import chat_template, pieces
from gpt2_jax.tokenization.chat_template import Message
from gpt2_jax.tokenization.definition import (
    END_OF_TEXT,
    Definition,
    added_token,
    alias,
    byte_level_bpe,
    steps,
    to_bytes,
    to_spelling,
    vocabulary,
    with_aliases,
)
from gpt2_jax.tokenization.encoders import LibraryEncoder, TiktokenEncoder, is_gpt2
from gpt2_jax.tokenization.offsets import token_ends

# GPT-2's pattern takes a stack frame for each character of white space in a row, and tiktoken panics at a million.
MAX_WHITESPACE_RUN = 500_000
# Far more than any context holds. Without a limit, a huge prompt would be tokenised only to be refused.
MAX_PROMPT_CHARACTERS = 1_000_000
_LONG_WHITESPACE = re.compile(rf"(?<!\s)\s{{{MAX_WHITESPACE_RUN + 1}}}")
_SURROGATE = re.compile("[\ud800-\udfff]")
_FALLBACK_BYTE = re.compile("<0x([0-9A-F]{2})>")


class Tokenizer:
    """Text to ids and back. `load` makes one from a checkpoint's files, and threads may share it.

    Args:
      definition: the contents of tokenizer.json.
      config: the contents of tokenizer_config.json: the special tokens' roles, the chat template and other settings.

    Attributes:
      prompt_start: the ids that the tokenizer puts before a prompt, such as a BOS. GPT-2's puts none.
      split_special_tokens: whether <|endoftext|> and its like stay plain text, unless `encode` is told otherwise.
    """

    def __init__(self, definition: Definition, config: Mapping[str, Any] | None = None) -> None:
        added = [added_token(token["id"], token) for token in definition.get("added_tokens", ())]
        definition = definition | {"added_tokens": added}
        self.json = json.dumps(definition, ensure_ascii=False)  # far smaller than the objects
        self.config = dict(config or {})
        self.split_special_tokens = bool(self.config.get("split_special_tokens"))

        self._added = {token["content"]: token["id"] for token in added}
        vocab = vocabulary(definition)
        self._spellings = {id: spelling for spelling, id in (vocab | self._added).items()}
        self.vocab_size = max(self._spellings) + 1
        self._bytes: dict[int, bytes] = {}
        self._skipped = [id for id in range(self.vocab_size) if id not in self._spellings]

        self._roles = {
            name: token for name, token in self.config.items() if name.endswith("_token") and isinstance(token, str)
        }
        role_ids = {name: self._added[token] for name, token in self._roles.items() if token in self._added}
        special = {token["content"]: token["id"] for token in added if token["special"]}
        end_of_text = special.get(END_OF_TEXT)
        self.bos_token_id: int | None = role_ids.get("bos_token", role_ids.get("cls_token", end_of_text))
        self.eos_token_id: int | None = role_ids.get("eos_token", role_ids.get("sep_token", end_of_text))
        self.special_ids = frozenset(special.values())
        # A letter or a word that was given a role, such as "!" for padding, needs to stay an ordinary token too.
        words = {spelling for spelling in special if spelling in vocab and (len(spelling) == 1 or spelling.isalnum())}
        self._aliases = {spelling: alias(id) for spelling, id in special.items() if spelling not in words}

        kinds = {step.get("type") for part in ("pre_tokenizer", "decoder") for step in steps(definition.get(part))}
        self._is_byte_level, self._has_byte_fallback = "ByteLevel" in kinds, "ByteFallback" in kinds
        self._tiktoken = TiktokenEncoder(definition) if is_gpt2(definition) else None
        self.prompt_start = [] if self._tiktoken else self._library.added_before(self._spellings[self._letter])

    def encode(self, text: str, *, special: bool | None = None, continuation: bool = False) -> list[int]:
        """The ids of `text`, with no BOS or EOS.

        Args:
          special: whether <|endoftext|> and its like are special tokens. If False, they stay plain text.
          continuation: the text follows other text, so it gets no prefix space from a tokenizer that adds one.
        """
        _check_text(text)
        special = not self.split_special_tokens if special is None else special
        ids = self._encode(text, special)
        return self._without_prefix_space(text, ids, special) if continuation else ids

    def encode_prompt(self, text: str) -> list[int]:
        """The ids of a text that the model reads first: `encode`'s, after `prompt_start` unless they begin with it."""
        ids, start = self.encode(text), self.prompt_start
        return ids if ids[: len(start)] == start else start + ids

    def encode_pieces(self, parts: Iterable[str], *, special: bool | None = None) -> Iterator[np.ndarray]:
        """`encode("".join(parts))` as consecutive int32 arrays, in memory that does not grow with the text."""
        special = not self.split_special_tokens if special is None else special
        for ids in pieces.encode_pieces(functools.partial(self._encode, special=special), _checked_parts(parts)):
            if ids:
                yield np.array(ids, np.int32)

    def decode(self, ids: Iterable[int]) -> str:
        """The text of `ids`, special tokens included. Bytes that are not UTF-8, such as half an emoji, give U+FFFD."""
        if self._is_byte_level:
            return b"".join(map(self.token_bytes, ids)).decode(errors="replace")
        return self._library.decode([self._checked_id(id) for id in ids])

    def token_bytes(self, id: int) -> bytes:
        """What a token adds to the text before it: b" the" for "Ġthe" or "▁the", and b"s" for WordPiece's "##s".

        The bytes need not be whole characters. An id that the vocabulary skips has none.
        """
        try:
            return self._bytes[id]
        except (KeyError, TypeError):  # not yet worked out, or an array
            id = self._checked_id(id)
            return self._bytes.setdefault(id, self._spell(id))

    def _spell(self, id: int) -> bytes:
        if (spelling := self._spellings.get(id)) is None:
            return b""
        if self._is_byte_level:
            return spelling.encode() if spelling in self._added else to_bytes(spelling)
        if self._has_byte_fallback and (byte := _FALLBACK_BYTE.fullmatch(spelling)):
            return bytes.fromhex(byte[1])
        # Decoders strip a text's first or last space, so the token is decoded between two others.
        decode, letter = self._library.decode, self._letter
        before = decode([letter])
        after = decode([letter, letter]).removeprefix(before)
        return decode([letter, id, letter]).removeprefix(before).removesuffix(after).encode()

    def offsets(self, ids: Sequence[int], text: str) -> list[tuple[int, int]]:
        """Each token's (start, end) in the text that `ids` encode. Together they cover it, with no overlap."""
        tokens, is_special = list(map(self.token_bytes, ids)), [id in self.special_ids for id in ids]
        return list(itertools.pairwise([0, *token_ends(tokens, is_special, text, self._drops)])) if tokens else []

    @functools.cached_property
    def starts_with_space(self) -> np.ndarray:
        """Bool [vocab_size]: the tokens that begin with white space of any kind."""
        return np.array([self.token_bytes(id).decode(errors="replace")[:1].isspace() for id in range(self.vocab_size)])

    def unused_ids(self, rows: int) -> list[int]:
        """The rows of an embedding that spell nothing: padding, and ids that the vocabulary skips."""
        return [*(id for id in self._skipped if id < rows), *range(self.vocab_size, rows)]

    @property
    def fingerprint(self) -> str:
        """Differs between any two tokenizers that give different ids."""
        settings = self.split_special_tokens, self.prompt_start, self._roles, self.chat_template
        return hashlib.sha256((self.json + json.dumps(settings, sort_keys=True)).encode()).hexdigest()

    @property
    def chat_template(self) -> str | None:
        """The Jinja template that turns messages into a prompt, if the tokenizer has one."""
        template = self.config.get("chat_template")
        if isinstance(template, list):  # several, each with a name
            template = next((named["template"] for named in template if named["name"] == "default"), None)
        return template or None

    @chat_template.setter
    def chat_template(self, template: str | None) -> None:
        self.config = self.config | {"chat_template": template}

    def apply_chat_template(self, messages: Sequence[Message], *, add_generation_prompt: bool = True) -> str:
        """The messages as one text. With `add_generation_prompt`, it ends where the assistant's reply begins."""
        if self.chat_template is None:
            raise ValueError("this tokenizer has no chat template: put one in its folder, as chat_template.jinja")
        return chat_template.render(self.chat_template, messages, add_generation_prompt, self._roles)

    def encode_chat(self, messages: Sequence[Message], *, add_generation_prompt: bool = True) -> list[int]:
        """The ids of `apply_chat_template`'s text, to which no BOS is added. Only the template writes special tokens:
        inside a message, their spellings stay plain text."""
        render = functools.partial(self.apply_chat_template, add_generation_prompt=add_generation_prompt)
        text = checked_prompt(render(messages), "the chat")
        # The spellings inside messages are masked, so that those which are left after rendering are the template's.
        special, mark = _any_of(self._aliases), str(secrets.randbits(96))
        masks = {spelling: f"{mark}{self._added[spelling]:07}" for spelling in self._aliases}
        mask = functools.partial(special.sub, lambda found: masks[found[0]])
        if mark not in (masked := render(chat_template.map_strings(mask, messages))):
            ids = self._encode(text, special=True)
            # A normalizer can make more special tokens out of other text, such as their spellings in capitals.
            if sum(self._spellings[id] in masks for id in ids) <= len(special.findall(text)):
                return ids
        swaps = self._aliases | {mask: spelling for spelling, mask in masks.items()}
        return self._aliased.encode(_any_of(swaps).sub(lambda found: swaps[found[0]], masked))

    @property
    def end_of_turn_ids(self) -> tuple[int, ...]:
        """The ids that end a reply: the EOS, and the added token that the template puts straight after one."""
        ids, reply = [self.eos_token_id], str(secrets.randbits(96))
        question = {"role": "user", "content": "Why?"}  # Some templates end a reply only by opening the next turn.
        with contextlib.suppress(ValueError):  # There is no template, or it refuses this chat.
            text = self.apply_chat_template([question, {"role": "assistant", "content": reply}, question])
            if found := _any_of(self._added).match(text.partition(reply)[2].lstrip()):
                ids.append(self._added[found[0]])
        return tuple(id for id in dict.fromkeys(ids) if id is not None)

    def _encode(self, text: str, special: bool) -> list[int]:
        if self._tiktoken:
            return self._tiktoken.encode(text, special)
        return (self._library if special else self._aliased).encode(text)

    def _without_prefix_space(self, text: str, ids: list[int], special: bool) -> list[int]:
        """A normalizer or a pre-tokenizer may add the space, in many ways. All of them put it only at the start, so
        the text is encoded after a character that does not merge with it, whose ids are then dropped."""
        spaces = len(text) - len(text.lstrip(" "))
        if not b"".join(map(self.token_bytes, ids[: spaces + 2])).startswith(b" " * (spaces + 1)):
            return ids
        for lead in ("." if text[0].isalnum() else "0", ".", "0", self._spellings[self._letter]):
            if lead in self._spellings.values():
                alone, both = self._encode(lead, special), self._encode(lead + text, special)
                if both[: len(alone)] == alone:
                    return both[len(alone) :]
        return ids

    def _drops(self, character: str) -> bool:
        with contextlib.suppress(ValueError):  # It has no token, which is another matter.
            return not self.decode(self._encode(character, special=True)).strip()
        return False

    def _checked_id(self, id: int) -> int:
        if not 0 <= id < self.vocab_size:
            raise ValueError(f"token id {id} is outside the vocabulary: ids run from 0 to {self.vocab_size - 1}")
        return int(id)

    @functools.cached_property
    def _letter(self) -> int:
        """An ordinary token to put beside others: one letter or digit, if there is such a token."""
        ordinary = {spelling: id for id, spelling in self._spellings.items() if spelling not in self._added}
        letters = [spelling for spelling in ordinary if len(spelling) == 1 and spelling.isalnum()]
        return ordinary[min(letters or ordinary)]

    @functools.cached_property
    def _library(self) -> LibraryEncoder:
        return LibraryEncoder(json.loads(self.json))

    @functools.cached_property
    def _aliased(self) -> LibraryEncoder:
        """Takes special tokens' spellings as plain text, and their `_aliases` as those tokens."""
        return LibraryEncoder(with_aliases(json.loads(self.json), self._aliases))


def byte_tokenizer(
    vocab: Mapping[bytes, int] | None = None,
    merges: Sequence[tuple[bytes, bytes]] = (),
    special: Mapping[str, int] | None = None,
) -> Tokenizer:
    """A byte-level BPE that needs no files. By default each byte is a token, and its value is its id.

    The first of the `special` tokens is the BOS and the EOS.
    """
    vocab, special = vocab or {bytes([byte]): byte for byte in range(256)}, special or {}
    spelled = {to_spelling(token): id for token, id in vocab.items()}
    definition = byte_level_bpe(spelled | dict(special), [" ".join(map(to_spelling, pair)) for pair in merges])
    definition["added_tokens"] = [{"id": id, "content": content, "special": True} for content, id in special.items()]
    return Tokenizer(definition, dict.fromkeys(("bos_token", "eos_token"), next(iter(special), None)))


def checked_prompt(prompt: str, name: str = "the prompt") -> str:
    """Refuses what no model could take, without tokenising it."""
    if len(prompt) > MAX_PROMPT_CHARACTERS:
        raise ValueError(f"{name} has more than {MAX_PROMPT_CHARACTERS:,} characters: cut it to fit the context")
    _check_text(prompt, name)
    return prompt


def _check_text(text: str, name: str = "the text") -> None:
    _check_characters(text, name)
    if len(text) > MAX_WHITESPACE_RUN and (found := _LONG_WHITESPACE.search(text)):
        raise ValueError(
            f"{name} has more than {MAX_WHITESPACE_RUN:,} white-space characters in a row, from character"
            f" {found.start()}: shorten that run"
        )


def _checked_parts(parts: Iterable[str]) -> Iterator[str]:
    start = 0
    for part in parts:
        _check_characters(part, "the text", start)
        start += len(part)
        yield part


def _check_characters(text: str, name: str, start: int = 0) -> None:
    if not isinstance(text, str):
        raise ValueError(f"text must be a str, got {type(text).__name__}")
    if found := _SURROGATE.search(text):
        raise ValueError(
            f"{name} has a surrogate, U+{ord(found[0]):04X}, at character {start + found.start()}, which UTF-8 cannot"
            " encode: remove it, or check the encoding that the text was read with"
        )


def _any_of(strings: Iterable[str]) -> re.Pattern[str]:
    """Matches the longest of `strings` that starts at a place, and nothing if there are none."""
    return re.compile("|".join(map(re.escape, sorted(strings, key=len, reverse=True))) or "(?!)")
