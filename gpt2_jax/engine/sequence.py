"""One completion in the making. Plain Python."""

import dataclasses
from array import array
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from gpt2_jax.engine.grammar import Matcher
    from gpt2_jax.engine.options import Settings


def id_array(ids: Iterable[int]) -> array[int]:
    """Unlike a list, it can be copied, hashed and freed without a look at each id, while the GPU would wait."""
    return array("I", ids)


class Progress(NamedTuple):
    """What another thread may read of a sequence."""

    generated: int = 0
    outcome: str | BaseException | None = None  # the finish reason, or why it failed


@dataclasses.dataclass(eq=False, slots=True)
class Sequence:
    """Only the engine's thread changes it. Its lists of results only grow, so others may read up to `progress`."""

    ids: array[int]  # the prompt, and then the new tokens
    limit: int  # the most new tokens
    settings: "Settings"
    seed: tuple[int, int, int] = (0, 0, 0)  # the call's seed, the prompt's number and the sample's
    notify: Callable[["Sequence"], object] = lambda _: None  # called when it ends, and if it streams, as it grows
    streams: bool = False
    matcher: "Matcher | None" = None

    logprobs: list[float] = dataclasses.field(default_factory=list)
    top_logprobs: list[dict[int, float]] = dataclasses.field(default_factory=list)
    progress: Progress = dataclasses.field(default_factory=Progress)
    tail: bytes = b""  # the end of the new text, in which a stop string may have begun

    pages: list[int] = dataclasses.field(default_factory=list)
    hashes: list[bytes] = dataclasses.field(default_factory=list)  # of its full pages
    prefilled: int = 0  # the tokens that were found in the cache, or whose prefill has been launched
    is_decoding: bool = False  # whether that is all of them but the last
    queued: int = 0  # the steps that have been launched, and not yet read

    @property
    def generated(self) -> int:
        return len(self.logprobs)

    @property
    def unscheduled(self) -> int:
        """The steps that it may still need to have launched."""
        return self.limit - len(self.logprobs) - self.queued

    @property
    def is_done(self) -> bool:
        return self.progress.outcome is not None

    def extend(self, tokens: list[int], logprobs: list[float], top: list[dict[int, float]]) -> str | Exception | None:
        """Appends the tokens, up to the first that ends it. Returns the outcome, if one does."""
        kept, reason = self._until_stop(tokens)
        self.ids.fromlist(tokens[:kept])
        self.logprobs += logprobs[:kept]
        self.top_logprobs += top[:kept]
        outcome = reason or (self.matcher.advance(tokens) if self.matcher else None)
        return outcome or ("length" if self.generated == self.limit else None)

    def publish(self, outcome: str | BaseException | None = None) -> None:
        self.progress = Progress(self.generated, outcome)
        if outcome is not None or self.streams:
            self.notify(self)

    def _until_stop(self, tokens: list[int]) -> tuple[int, str | None]:
        """The device ends a row at EOS, so that can only be last. Other stops are found here, a few steps late."""
        settings, ends = self.settings, bool(tokens) and tokens[-1] in self.settings.eos
        if settings.stop_strings or settings.stop_ids:
            new = self.ids[len(self.ids) - min(self.generated, settings.longest_stop) :].tolist()
            for count, token in enumerate(tokens[: len(tokens) - ends], 1):
                new.append(token)
                self.tail = self.tail[-settings.longest_stop :] + settings.spell(token)
                by_ids = any(new[-len(stop) :] == stop for stop in settings.stop_ids)
                if by_ids or any(stop in self.tail for stop in settings.stop_strings):
                    return count, "stop"
        return len(tokens), "eos" if ends else None


def as_dicts(ids: Any, logprobs: Any) -> list[dict[int, float]]:
    """Two arrays [tokens, n] -> `top_logprobs`."""
    return [dict(zip(*pair, strict=True)) for pair in zip(ids.tolist(), logprobs.tolist(), strict=True)]
