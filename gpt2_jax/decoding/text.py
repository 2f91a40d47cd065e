"""From a row's ids to its text, all at once or as they arrive."""

import codecs
import dataclasses
from collections.abc import Sequence

from gpt2_jax.decoding.loop import Output
from gpt2_jax.decoding.stops import RUNNING, FinishReason
from gpt2_jax.persistent import TIMED_OUT
from gpt2_jax.tokenizer import Tokenizer


@dataclasses.dataclass(frozen=True)
class Completion:
    """What the model added to a prompt."""

    text: str  # without the EOS, and cut before a stop string
    tokens: list[int]  # uncut, EOS included
    logprobs: list[float]  # of `tokens`, under the model's own distribution
    finish_reason: str | None  # "eos", "stop", "length" or "banned"; None while a stream is unfinished
    top_logprobs: list[dict[int, float]] | None = None  # for each token, the likeliest ids, likeliest first


class Transcriber:
    """Follows one row. It holds back half a character, and anything that may turn out to begin a stop string."""

    def __init__(self, tokenizer: Tokenizer, stop_strings: Sequence[bytes], top_logprobs: bool) -> None:
        self._tokenizer, self._stops = tokenizer, stop_strings
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._held = b""
        self.completion = Completion("", [], [], None, [] if top_logprobs else None)

    def read(self, output: Output, row: int) -> str:
        """Takes in the row's tokens that are new since the last call. Returns the text that is now certain."""
        before, reason = self.completion, int(output.finish_reason[row])
        if reason == FinishReason.TIMED_OUT:
            raise TimeoutError(TIMED_OUT)
        new = row, slice(len(before.tokens), output.lengths[row])
        tokens = output.tokens[new].tolist()
        spoken = tokens[:-1] if reason == FinishReason.EOS else tokens
        data = self._held + b"".join(map(self._tokenizer.token_bytes, spoken))
        end = self._certain(data) if reason == RUNNING else self._before_stop(data)
        text, self._held = self._decoder.decode(data[:end], final=reason != RUNNING), data[end:]

        top = before.top_logprobs
        if top is not None:
            pairs = zip(output.top_tokens[new].tolist(), output.top_logprobs[new].tolist(), strict=True)
            top = top + [dict(zip(ids, logprobs, strict=True)) for ids, logprobs in pairs]
        self.completion = Completion(
            text=before.text + text,
            tokens=before.tokens + tokens,
            logprobs=before.logprobs + output.logprobs[new].tolist(),
            finish_reason=None if reason == RUNNING else FinishReason(reason).name.lower(),
            top_logprobs=top,
        )
        return text

    def _before_stop(self, data: bytes) -> int:
        return min((data.index(stop) for stop in self._stops if stop in data), default=len(data))

    def _certain(self, data: bytes) -> int:
        """How many bytes come before the longest ending that a stop string starts with."""
        first = max(len(data) - max(map(len, self._stops), default=0), 0)
        doubtful = (at for at in range(first, len(data)) if any(stop.startswith(data[at:]) for stop in self._stops))
        return next(doubtful, len(data))
