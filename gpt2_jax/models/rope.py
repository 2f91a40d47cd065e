"""Rotary positions (RoPE): how fast each pair of a head's numbers turns, from one position to the next."""

import dataclasses
import math

import numpy as np

# What each kind needs, beyond the fields that have a default.
_KINDS = {
    "default": (),
    "linear": ("factor",),
    "llama3": ("factor", "original_max_position_embeddings", "low_freq_factor", "high_freq_factor"),
    "yarn": ("factor", "original_max_position_embeddings"),
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class RopeConfig:
    """transformers' `rope_parameters`. All kinds but the default stretch a model's first context by `factor`."""

    rope_type: str = "default"
    rope_theta: float = 10000.0
    partial_rotary_factor: float = 1.0  # the share of a head that is rotated
    factor: float | None = None
    original_max_position_embeddings: int | None = None
    # llama3
    low_freq_factor: float | None = None
    high_freq_factor: float | None = None
    # yarn
    beta_fast: float = 32.0
    beta_slow: float = 1.0
    truncate: bool = True
    attention_factor: float | None = None
    mscale: float | None = None
    mscale_all_dim: float | None = None

    def __post_init__(self) -> None:
        if self.rope_type not in tuple(_KINDS):
            raise ValueError(f"rope_type={self.rope_type!r} is not supported: it must be one of {', '.join(_KINDS)}")
        for field in dataclasses.fields(self):
            name, value = field.name, getattr(self, field.name)
            is_unused = field.default is None and not value and name not in _KINDS[self.rope_type]
            is_positive = isinstance(value, int | float) and 0 < value < math.inf
            if field.type not in (str, bool) and not (is_unused or is_positive):
                raise ValueError(f"RoPE of type {self.rope_type!r} needs {name} to be a positive number, got {value!r}")

    def rotated_dims(self, head_dim: int) -> int:
        dims = int(head_dim * self.partial_rotary_factor)
        if dims % 2 or not 0 < dims <= head_dim:
            raise ValueError(f"RoPE turns pairs of numbers, so it cannot rotate {dims} of a head_dim of {head_dim}")
        return dims

    def inverse_frequencies(self, head_dim: int) -> np.ndarray:
        """float32 [pairs]: each pair's angle for one position, in radians."""
        dims = self.rotated_dims(head_dim)
        frequencies = self.rope_theta ** (-np.arange(0, dims, 2) / dims)
        slowed = self._share_slowed(frequencies)
        return (frequencies * (1 - slowed + slowed / (self.factor or 1))).astype(np.float32)

    @property
    def scale(self) -> float:
        """What the rotated queries and keys are multiplied by. YaRN sharpens attention over its longer context."""
        if self.rope_type != "yarn":
            return 1.0
        growth = 0.1 * math.log(max(self.factor or 1, 1))
        if self.mscale and self.mscale_all_dim:
            return self.attention_factor or (1 + self.mscale * growth) / (1 + self.mscale_all_dim * growth)
        return self.attention_factor or 1 + growth

    def _share_slowed(self, frequencies: np.ndarray) -> np.ndarray | float:
        """For each pair, from 0, which leaves it as it is, to 1, which slows it by `factor`.

        A pair that turned many times within the first context has met every angle, and needs no slowing.
        """
        context, pairs = self.original_max_position_embeddings or 0, len(frequencies)
        if self.rope_type == "llama3":
            turns = context * frequencies / (2 * math.pi)
            return np.interp(turns, [self.low_freq_factor or 0, self.high_freq_factor or 0], [1, 0])
        if self.rope_type == "yarn":
            first, last = (
                pairs * math.log(context / (2 * math.pi * turns), self.rope_theta)  # the pair that turns so often
                for turns in (self.beta_fast, self.beta_slow)
            )
            if self.truncate:
                first, last = math.floor(first), math.ceil(last)
            first, last = max(first, 0), min(last, 2 * pairs - 1)
            return np.clip((np.arange(pairs) - first) / (last - first or 1e-3), 0, 1)
        return float(self.rope_type == "linear")
