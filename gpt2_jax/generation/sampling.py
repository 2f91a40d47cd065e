"""The decoding options that work on ids, checked and held as a pytree."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from gpt2_jax.checks import check_integer
from gpt2_jax.models import Config
from gpt2_jax.models.inputs import concrete, power_of_two

PAD = -1  # In arrays of ids or bytes: nothing is here.

# As given, a scalar or a sequence with one value a row. Once checked, an array.
type Number = Any
# As given, an id or (nested) lists of ids. Once checked, an array.
type Ids = Any
# (tokens [B, T], right-padded with 0; lengths [B]; logits [B, V]) -> new logits
type LogitsProcessor = Callable[[jax.Array, jax.Array, jax.Array], jax.Array]


class _Range(NamedTuple):
    dtype: type
    wording: str
    holds: Callable[[np.ndarray], np.ndarray] = np.isfinite


_COUNT = _Range(np.int32, "an integer from 0 to 2**31 - 1", lambda x: x >= 0)
_FRACTION = _Range(np.float32, "a number from 0 to 1", lambda x: (x >= 0) & (x <= 1))
_FINITE = _Range(np.float32, "a finite number")
NUMBERS = {
    "temperature": _Range(np.float32, "a finite number from 0 up", lambda x: x >= 0),
    "top_k": _COUNT,
    "top_p": _FRACTION,
    "min_p": _FRACTION,
    "repetition_penalty": _Range(np.float32, "a finite number above 0", lambda x: x > 0),
    "presence_penalty": _FINITE,
    "frequency_penalty": _FINITE,
    "penalty_window": _Range(np.int32, "an integer from 1 to 2**31 - 1", lambda x: x >= 1),
    "penalize_prompt": _Range(np.int32, "True or False", lambda x: (x == 0) | (x == 1)),
    "no_repeat_ngram_size": _COUNT,
    "min_new_tokens": _COUNT,
    "length_penalty": _FINITE,
}
WARPERS = ("temperature", "top_k", "top_p", "min_p")
_SEQUENCES = ("bad_words_ids", "stop_ids")
_IDS = ("suppress_tokens", "eos_token_id")
_TRACED = (*NUMBERS, *_SEQUENCES, *_IDS, "logit_bias")
_COUNTS = {"top_logprobs": (0, None), "num_beams": (1, 1024), "num_return_sequences": (1, 65536)}  # with their limits
_STATIC = (*_COUNTS, "do_sample", "early_stopping", "logits_processor")


@jax.tree_util.register_pytree_node_class
@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Sampling:
    """How to choose tokens and when to stop. docs/generating.md defines each option.

    Numbers are traced, and each is a scalar or has one value a row. None is off and compiled out: turning one on
    compiles once, and changing its value never does. The last six options shape the program, and so are static.
    """

    temperature: Number = None
    top_k: Number = None
    top_p: Number = None
    min_p: Number = None
    repetition_penalty: Number = None
    presence_penalty: Number = None
    frequency_penalty: Number = None
    penalty_window: Number = None
    penalize_prompt: Number = None
    no_repeat_ngram_size: Number = None
    min_new_tokens: Number = None
    length_penalty: Number = None
    logit_bias: Any = None  # as given, a dict from ids to numbers
    bad_words_ids: Ids = None
    suppress_tokens: Ids = None
    stop_ids: Ids = None
    eos_token_id: Ids = None  # None is the model's, and () is no EOS at all

    do_sample: bool | None = None
    top_logprobs: int | None = None
    num_beams: int | None = None
    num_return_sequences: int | None = None
    early_stopping: bool | Literal["never"] | None = None
    logits_processor: LogitsProcessor | None = None

    def __post_init__(self) -> None:
        for name in _TRACED:
            if (value := getattr(self, name)) is not None:
                check = _number if name in NUMBERS else _id_sequences if name in _SEQUENCES else checked_ids
                object.__setattr__(self, name, _logit_bias(value) if name == "logit_bias" else check(name, value))
        for name, limits in _COUNTS.items():
            if (value := getattr(self, name)) is not None:
                object.__setattr__(self, name, check_integer(name, value, *limits))
        if not (self.logits_processor is None or callable(self.logits_processor)):
            raise ValueError(
                f"logits_processor must be a function of (tokens, lengths, logits), got {self.logits_processor!r}"
            )
        if self.do_sample not in (None, False, True):
            raise ValueError(f"do_sample must be True or False, got {self.do_sample!r}")
        if self.early_stopping not in (None, False, True, "never"):
            raise ValueError(f"early_stopping must be True, False or 'never', got {self.early_stopping!r}")
        if self.beams > 1 and self.is_random:
            raise ValueError(
                f"num_beams={self.num_beams} cannot be combined with sampling: drop num_beams, or drop do_sample,"
                f" {', '.join(WARPERS)}"
            )

    @property
    def samples(self) -> bool:
        """Whether the program holds the sampler."""
        if self.do_sample is None:
            return any(getattr(self, name) is not None for name in WARPERS)
        return self.do_sample

    @property
    def is_random(self) -> bool:
        """Whether the key can matter, which at a temperature known to be 0 it cannot."""
        frozen = self.temperature is not None and concrete(self.temperature) and not np.any(self.temperature)
        return self.samples and not frozen

    @property
    def is_plain(self) -> bool:
        """Whether it asks no more than to choose a token, at some temperature, and to stop at EOS."""
        others = {*_TRACED, "logits_processor"} - {"temperature", "eos_token_id", "length_penalty"}
        return not self.top_logprobs and all(getattr(self, name) is None for name in others)

    @property
    def beams(self) -> int:
        return self.num_beams or 1

    @property
    def returned(self) -> int:
        return self.num_return_sequences or 1

    def check(self, config: Config, rows: int) -> None:
        """Raises ValueError unless the options suit this model and this many prompts."""
        for name, value in self._per_row().items():
            if len(value) != rows:
                raise ValueError(f"{name} must be one number, or one for each of {rows} prompts, got {len(value)}")
        lists = {name: getattr(self, name) for name in (*_SEQUENCES, *_IDS)}
        for name, ids in (lists | {"logit_bias": self.logit_bias and self.logit_bias.ids}).items():
            if (largest := largest_of(ids)) >= config.vocab_size:
                raise ValueError(f"{name} holds the id {largest}, but ids run from 0 to {config.vocab_size - 1}")
        for name in ("top_logprobs", "num_beams"):
            if (count := getattr(self, name) or 0) > config.vocab_size:
                raise ValueError(f"{name} must be at most the vocabulary's {config.vocab_size} tokens, got {count}")
        if self.returned > self.beams and (self.beams > 1 or not self.samples):
            raise ValueError(
                f"num_return_sequences={self.returned} needs sampling, or num_beams of at least {self.returned}"
            )

    def take(self, rows: np.ndarray | jax.Array) -> Self:
        """The options of a batch whose row i is this one's row `rows[i]`."""
        return self._unchecked(vars(self) | {name: value[rows] for name, value in self._per_row().items()})

    def _per_row(self) -> dict[str, Any]:
        return {name: value for name in NUMBERS if np.ndim(value := getattr(self, name))}

    @classmethod
    def _unchecked(cls, fields: dict[str, Any]) -> Self:
        sampling = object.__new__(cls)
        vars(sampling).update(fields)
        return sampling

    def tree_flatten(self) -> tuple[list[Any], tuple[Any, ...]]:
        return [getattr(self, name) for name in _TRACED], tuple(getattr(self, name) for name in _STATIC)

    @classmethod
    def tree_unflatten(cls, static: tuple[Any, ...], traced: Sequence[Any]) -> Self:
        # JAX rebuilds pytrees around placeholders, which no check would pass.
        return cls._unchecked(dict(zip((*_TRACED, *_STATIC), (*traced, *static), strict=True)))


def pack_newest_first(sequences: Sequence[Sequence[int]]) -> np.ndarray:
    """Sequences -> int32 [count, length], each reversed and padded with PAD.

    Both sizes are rounded up, by repeating sequences, so that other sequences seldom need another program.
    """
    packed = np.full((len(sequences), power_of_two(max(8, *map(len, sequences)))), PAD, np.int32)
    for row, sequence in zip(packed, sequences, strict=True):
        row[: len(sequence)] = list(sequence)[::-1]
    return np.resize(packed, (power_of_two(max(4, len(packed))), packed.shape[1]))


class IdSequences(NamedTuple):
    """Id sequences, checked and laid out by `pack_newest_first`."""

    ids: Any


class LogitBias(NamedTuple):
    ids: Any  # [n], or [B, n] with PAD where a row has fewer
    values: Any


def _logit_bias(given: Any) -> LogitBias | None:
    if isinstance(given, LogitBias):
        return given
    if isinstance(given, Mapping):
        if not given:
            return None
        ids, values = _array(list(given)), _array(list(given.values()))
        are_numbers = values.shape == ids.shape and values.dtype.kind in "iuf"
        if _are_ids(ids) and are_numbers and (not concrete(values) or np.all(values < np.finfo(np.float32).max)):
            return LogitBias(ids.astype(np.int32), values.astype(np.float32))
    raise ValueError(f"logit_bias must be a dict from ids to numbers, such as {{198: -5.0}}, got {given!r:.200}")


def largest_of(value: Any) -> int:
    """The largest element, or 0 if there is none to read."""
    return max((int(np.max(leaf, initial=0)) for leaf in jax.tree.leaves(value) if concrete(leaf)), default=0)


def _array(value: Any) -> Any:
    try:
        return np.asarray(value) if concrete(value) else jnp.asarray(value)
    except ValueError:  # ragged lists, which fail the caller's check of the dtype
        return np.asarray(None)


def _number(name: str, value: Any) -> Any:
    dtype, wording, holds = NUMBERS[name]
    array = _array(value)
    array = array.astype(np.int32) if name == "penalize_prompt" and array.dtype == bool else array
    kinds = (jnp.integer,) if dtype is np.int32 else (jnp.integer, jnp.floating)
    if array.ndim > 1 or not any(jnp.issubdtype(array.dtype, kind) for kind in kinds):
        raise ValueError(f"{name} must be {wording}, or a list with one for each prompt, got {value!r}")
    if concrete(array):
        largest = np.iinfo(np.int32).max if dtype is np.int32 else np.finfo(np.float32).max
        if (bad := array[~(holds(array) & (np.abs(array) <= largest))]).size:
            raise ValueError(f"{name} must be {wording}, got {bad[0]}")
    return array.astype(dtype)


def _are_ids(array: Any) -> bool:
    if array.ndim != 1 or not jnp.issubdtype(array.dtype, jnp.integer):
        return False
    return not concrete(array) or bool(np.all((array >= 0) & (array <= np.iinfo(np.int32).max)))


def checked_ids(name: str, value: Any) -> Any:
    array = _array(value)
    array = array[None] if array.ndim == 0 else array
    if array.size and not _are_ids(array):
        raise ValueError(f"{name} must be an id or a list of ids, each from 0 up, got {value!r}")
    return array.reshape(array.size).astype(np.int32)


def checked_sequences(name: str, value: Any) -> list[np.ndarray]:
    is_list = isinstance(value, list | tuple) or np.ndim(value) > 0
    sequences = [_array(sequence) for sequence in value] if is_list else [_array(None)]
    if not concrete(sequences):
        raise ValueError(f"{name} cannot be built from traced ids: make the Sampling outside jit and pass it in")
    if not all(sequence.size and _are_ids(sequence) for sequence in sequences):
        raise ValueError(f"{name} must be a list of non-empty lists of ids, such as [[13], [198, 198]], got {value!r}")
    return sequences


def _id_sequences(name: str, value: Any) -> IdSequences | None:
    if isinstance(value, IdSequences):  # from dataclasses.replace
        return value
    sequences = checked_sequences(name, value)
    return IdSequences(pack_newest_first([ids.tolist() for ids in sequences])) if sequences else None
