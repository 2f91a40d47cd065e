"""The decoding options that work on ids, checked and held as a pytree."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from gpt2_jax.config import GPT2Config
from gpt2_jax.inputs import concrete, power_of_two

PAD = -1  # In arrays of ids or bytes: nothing is here.

# As given, a scalar or a sequence with one value a row. Once checked, an array.
type Number = Any
# As given, an id or (nested) lists of ids. Once checked, an array.
type Ids = Any


class _Range(NamedTuple):
    dtype: type
    wording: str
    holds: Callable[[np.ndarray], np.ndarray] = np.isfinite


_COUNT = _Range(np.int32, "an integer from 0 to 2**31 - 1", lambda x: x >= 0)
_FRACTION = _Range(np.float32, "a number from 0 to 1", lambda x: (x >= 0) & (x <= 1))
_FINITE = _Range(np.float32, "a finite number")
_NUMBERS = {
    "temperature": _Range(np.float32, "a finite number from 0 up", lambda x: x >= 0),
    "top_k": _COUNT,
    "top_p": _FRACTION,
    "min_p": _FRACTION,
    "repetition_penalty": _Range(np.float32, "a finite number above 0", lambda x: x > 0),
    "presence_penalty": _FINITE,
    "frequency_penalty": _FINITE,
    "penalty_window": _Range(np.int32, "an integer from 1 to 2**31 - 1", lambda x: x >= 1),
    "no_repeat_ngram_size": _COUNT,
    "min_new_tokens": _COUNT,
    "length_penalty": _FINITE,
}
_WARPERS = ("temperature", "top_k", "top_p", "min_p")
_SEQUENCES = ("bad_words_ids", "stop_ids")
_TRACED = (*_NUMBERS, *_SEQUENCES, "eos_token_id")
_COUNTS = {"top_logprobs": 0, "num_beams": 1, "num_return_sequences": 1}  # with the least of each
_STATIC = (*_COUNTS, "do_sample", "early_stopping")


@jax.tree_util.register_pytree_node_class
@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Sampling:
    """How to choose tokens and when to stop. docs/generating.md defines each option.

    Numbers are traced, and each is a scalar or has one value a row. None is off and compiled out: turning a rule on
    compiles once, and changing its value never does. The last five options shape the program, and so are static.
    """

    temperature: Number = None
    top_k: Number = None
    top_p: Number = None
    min_p: Number = None
    repetition_penalty: Number = None
    presence_penalty: Number = None
    frequency_penalty: Number = None
    penalty_window: Number = None
    no_repeat_ngram_size: Number = None
    min_new_tokens: Number = None
    length_penalty: Number = None
    bad_words_ids: Ids = None
    stop_ids: Ids = None
    eos_token_id: Ids = None  # None is the model's, and () is no EOS at all

    do_sample: bool | None = None
    top_logprobs: int | None = None
    num_beams: int | None = None
    num_return_sequences: int | None = None
    early_stopping: bool | Literal["never"] | None = None

    def __post_init__(self) -> None:
        for name in _TRACED:
            if (value := getattr(self, name)) is not None:
                check = _number if name in _NUMBERS else _id_sequences if name in _SEQUENCES else _eos_ids
                object.__setattr__(self, name, check(name, value))
        for name, least in _COUNTS.items():
            if (value := getattr(self, name)) is not None:
                object.__setattr__(self, name, check_integer(name, value, least))
        if self.do_sample not in (None, False, True):
            raise ValueError(f"do_sample must be True or False, got {self.do_sample!r}")
        if self.early_stopping not in (None, False, True, "never"):
            raise ValueError(f"early_stopping must be True, False or 'never', got {self.early_stopping!r}")
        if self.beams > 1 and self.is_random:
            raise ValueError(
                f"num_beams={self.num_beams} cannot be combined with sampling: drop num_beams, or drop do_sample,"
                f" {', '.join(_WARPERS)}"
            )

    @property
    def samples(self) -> bool:
        """Whether the program holds the sampler."""
        if self.do_sample is None:
            return any(getattr(self, name) is not None for name in _WARPERS)
        return self.do_sample

    @property
    def is_random(self) -> bool:
        """Whether the key can matter, which at a temperature known to be 0 it cannot."""
        frozen = self.temperature is not None and concrete(self.temperature) and not np.any(self.temperature)
        return self.samples and not frozen

    @property
    def beams(self) -> int:
        return self.num_beams or 1

    @property
    def returned(self) -> int:
        return self.num_return_sequences or 1

    def check(self, config: GPT2Config, rows: int, max_new_tokens: int) -> None:
        """Raises ValueError unless the options suit this model, this many prompts and this many new tokens."""
        for name, value in self._per_row().items():
            if len(value) != rows:
                raise ValueError(f"{name} must be one number, or one for each of {rows} prompts, got {len(value)}")
        for name in (*_SEQUENCES, "eos_token_id"):
            if (largest := _largest(getattr(self, name))) >= config.vocab_size:
                raise ValueError(f"{name} holds the id {largest}, but ids run from 0 to {config.vocab_size - 1}")
        if (least := _largest(self.min_new_tokens)) > max_new_tokens:
            raise ValueError(f"min_new_tokens={least} is above max_new_tokens={max_new_tokens}: lower it")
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
        return {name: value for name in _NUMBERS if np.ndim(value := getattr(self, name))}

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


def check_integer(name: str, value: Any, least: int) -> int:
    if isinstance(value, bool) or not isinstance(value, int | np.integer) or value < least:
        raise ValueError(f"{name} must be an integer from {least} up, got {value!r}")
    return int(value)


def pack_newest_first(sequences: Sequence[Sequence[int]]) -> np.ndarray:
    """Sequences -> int32 [count, length], each reversed and padded with PAD.

    Both sizes are rounded up, by repeating sequences, so that other sequences seldom need another program.
    """
    packed = np.full((len(sequences), power_of_two(max(8, *map(len, sequences)))), PAD, np.int32)
    for row, sequence in zip(packed, sequences, strict=True):
        row[: len(sequence)] = list(sequence)[::-1]
    return np.resize(packed, (power_of_two(max(4, len(packed))), packed.shape[1]))


class Packed(NamedTuple):
    """Id sequences, checked and laid out by `pack_newest_first`."""

    ids: Any


def _largest(value: Any) -> int:
    """The largest element, or 0 if there is none to read."""
    return max((int(np.max(leaf, initial=0)) for leaf in jax.tree.leaves(value) if concrete(leaf)), default=0)


def _array(value: Any) -> Any:
    try:
        return np.asarray(value) if concrete(value) else jnp.asarray(value)
    except ValueError:  # ragged lists, which fail the caller's check of the dtype
        return np.asarray(None)


def _number(name: str, value: Any) -> Any:
    dtype, wording, holds = _NUMBERS[name]
    array = _array(value)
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


def _eos_ids(name: str, value: Any) -> Any:
    array = _array(value)
    array = array[None] if array.ndim == 0 else array
    if array.size and not _are_ids(array):
        raise ValueError(f"{name} must be an id or a list of ids, each from 0 up, got {value!r}")
    return array.reshape(array.size).astype(np.int32)


def check_id_sequences(name: str, value: Any) -> list[np.ndarray]:
    is_list = isinstance(value, list | tuple) or np.ndim(value) > 0
    sequences = [_array(sequence) for sequence in value] if is_list else [_array(None)]
    if not concrete(sequences):
        raise ValueError(f"{name} cannot be built from traced ids: make the Sampling outside jit and pass it in")
    if not all(sequence.size and _are_ids(sequence) for sequence in sequences):
        raise ValueError(f"{name} must be a list of non-empty lists of ids, such as [[13], [198, 198]], got {value!r}")
    return sequences


def _id_sequences(name: str, value: Any) -> Packed | None:
    if isinstance(value, Packed):  # from dataclasses.replace
        return value
    sequences = check_id_sequences(name, value)
    return Packed(pack_newest_first([ids.tolist() for ids in sequences])) if sequences else None
