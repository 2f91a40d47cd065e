"""A job's pieces, in the shapes of OpenAI's replies and of their streamed chunks."""

import codecs
import collections
import itertools
import time
import uuid
from collections.abc import Iterable, Sequence
from typing import Any

from gpt2_jax.engine.stream import Completion
from gpt2_jax.language_model import LanguageModel
from gpt2_jax.server.jobs import Piece
from gpt2_jax.server.protocol import Body, CompletionBody

type Json = dict[str, Any]

_FINISH_REASONS = {None: None, "eos": "stop", "stop": "stop", "length": "length", "banned": "content_filter"}
_IMPOSSIBLE = -9999.0  # JSON has no infinity.


class Reply:
    """What the two endpoints have in common. `prompts` are the ids that the model read."""

    kinds: tuple[str, str]  # the `object` of a whole reply, and of a chunk

    def __init__(self, lm: LanguageModel, body: Body, prompts: list[list[int]]) -> None:
        self._lm, self._body, self._prompts, self._generated = lm, body, prompts, 0
        self._begun: set[int] = set()
        self._reports_usage = bool(body.stream_options and body.stream_options.include_usage)
        self._head = {
            "id": f"{body.id_prefix}-{uuid.uuid4().hex}",
            "object": self.kinds[body.stream],
            "created": int(time.time()),
            "model": body.model,
        }

    def whole(self, pieces: list[Piece]) -> Json:
        choices = [self._choice(*piece) for piece in sorted(pieces, key=lambda piece: piece[0])]
        return self._head | {"choices": choices, "usage": self._usage()}

    def chunks(self, pieces: list[Piece]) -> list[Json]:
        usage = {"usage": None} if self._reports_usage else {}
        return [self._head | {"choices": [self._choice(*piece)]} | usage for piece in pieces]

    def last_chunks(self) -> list[Json]:
        return [self._head | {"choices": [], "usage": self._usage()}] if self._reports_usage else []

    def _usage(self) -> Json:
        read = sum(map(len, self._prompts))
        return {"prompt_tokens": read, "completion_tokens": self._generated, "total_tokens": read + self._generated}

    def _choice(self, index: int, piece: Completion) -> Json:
        content = self._content(index, piece, index not in self._begun)
        self._begun.add(index)
        self._generated += len(piece.tokens)
        return {"index": index, **content, "finish_reason": _FINISH_REASONS[piece.finish_reason]}

    def _content(self, index: int, piece: Completion, is_first: bool) -> Json:
        raise NotImplementedError

    def _bytes(self, id: int) -> bytes:
        """An embedding may have rows that the tokenizer lacks."""
        return self._lm.tokenizer.token_bytes(id) if id < self._lm.tokenizer.vocab_size else b""

    def _spelling(self, id: int) -> str:
        try:
            return self._bytes(id).decode() or f"id:{id}"
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in self._bytes(id))


class ChatReply(Reply):
    kinds = "chat.completion", "chat.completion.chunk"

    def _content(self, index: int, piece: Completion, is_first: bool) -> Json:
        message = {"role": "assistant", "content": piece.text, "refusal": None} if is_first else {"content": piece.text}
        logprobs = None
        if self._body.ranked is not None:
            content = [
                self._token(id, logprob) | {"top_logprobs": list(itertools.starmap(self._token, top.items()))}
                for id, logprob, top in _each_token(piece)
            ]
            logprobs = {"content": content[:-1] if piece.finish_reason == "eos" else content, "refusal": None}
        return {"delta" if self._body.stream else "message": message, "logprobs": logprobs}

    def _token(self, id: int, logprob: float) -> Json:
        return {"token": self._spelling(id), "logprob": max(logprob, _IMPOSSIBLE), "bytes": list(self._bytes(id))}


class _Place:
    """Counts characters as tokens arrive, which may each hold a part of one."""

    def __init__(self) -> None:
        self._decoder, self._count = codecs.getincrementaldecoder("utf-8")("replace"), 0

    def advance(self, data: bytes) -> int:
        """Returns where these bytes start."""
        start, self._count = self._count, self._count + len(self._decoder.decode(data))
        return start


class CompletionReply(Reply):
    """With `echo` and `logprobs`, making one scores the prompts."""

    kinds = "text_completion", "text_completion"

    def __init__(self, lm: LanguageModel, body: CompletionBody, prompts: list[list[int]]) -> None:
        super().__init__(lm, body, prompts)
        self._echoes, self._places = body.echo, collections.defaultdict[int, _Place](_Place)
        self._texts = list(map(self._text, body.prompt, prompts)) if body.echo or body.ranked is not None else []
        self._scored: list[Json] = []
        if body.echo and body.ranked is not None:
            scores = lm.score(prompts, bos=False, top_logprobs=body.ranked)
            for score, text in zip(scores, self._texts, strict=True):
                scored = self._logprobs(score, (start for start, _ in lm.tokenizer.offsets(score.tokens, text)))
                scored["token_logprobs"][0] = scored["top_logprobs"][0] = None  # Nothing comes before the first.
                self._scored.append(scored)

    def _text(self, prompt: str | list[int], ids: list[int]) -> str:
        tokenizer = self._lm.tokenizer
        if isinstance(prompt, str) and not (self._body.truncate and tokenizer.encode_prompt(prompt) != ids):
            return prompt
        return tokenizer.decode(id for id in ids if id < tokenizer.vocab_size)

    def _content(self, index: int, piece: Completion, is_first: bool) -> Json:
        prompt, echoes, logprobs = index // self._body.n, self._echoes and is_first, None
        if self._body.ranked is not None:
            start, place = len(self._texts[prompt]), self._places[index]
            logprobs = self._logprobs(piece, (start + place.advance(self._bytes(id)) for id in piece.tokens))
            if echoes:
                logprobs = {name: self._scored[prompt][name] + values for name, values in logprobs.items()}
        return {"text": self._texts[prompt] + piece.text if echoes else piece.text, "logprobs": logprobs}

    def _logprobs(self, result: Any, offsets: Iterable[int]) -> Json:
        """Of a Completion or a Score. The chosen token is always among those listed."""
        return {
            "tokens": list(map(self._spelling, result.tokens)),
            "token_logprobs": [max(logprob, _IMPOSSIBLE) for logprob in result.logprobs],
            "top_logprobs": [self._by_spelling(top | {id: logprob}) for id, logprob, top in _each_token(result)],
            "text_offset": list(offsets),
        }

    def _by_spelling(self, logprobs: dict[int, float]) -> dict[str, float]:
        """Where two ids spell the same, as a letter and its byte may, the likelier stands for both."""
        spelled: dict[str, float] = {}
        for id, logprob in logprobs.items():
            spelled.setdefault(self._spelling(id), max(logprob, _IMPOSSIBLE))
        return spelled


def _each_token(result: Any) -> Iterable[tuple[int, float, dict[int, float]]]:
    tops: Sequence[dict[int, float]] = result.top_logprobs or [{}] * len(result.tokens)
    return zip(result.tokens, result.logprobs, tops, strict=True)
