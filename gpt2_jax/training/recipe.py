"""The options of a fine-tuning run, checked before any work is done."""

import dataclasses
import math
import numbers
from typing import Any

import optax

from gpt2_jax.config import GPT2Config
from gpt2_jax.decoding.sampling import check_integer
from gpt2_jax.dtypes import check_dtype
from gpt2_jax.training.optimizer import adamw, warmup_cosine

_LEAST = {
    **dict.fromkeys(("steps", "batch_size", "sequence_length", "accumulate", "validation_batches"), 1),
    **dict.fromkeys(("warmup_steps", "seed", "validate_every", "checkpoint_every"), 0),
}
_BELOW = {
    **dict.fromkeys(("learning_rate", "weight_decay", "max_grad_norm"), math.inf),
    **dict.fromkeys(("dropout", "validation_fraction"), 1),
}
# These decide where a run starts and which tokens each step has, so a run that resumes cannot change them.
FIXED = ("batch_size", "sequence_length", "seed", "separate_documents", "validation_fraction", "from_scratch")
OF_THE_DEFAULT_OPTIMIZER = ("learning_rate", "warmup_steps", "weight_decay", "max_grad_norm")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Recipe:
    """docs/fine-tuning.md defines each option. They are all plain values, which JSON can hold."""

    steps: int = 200
    batch_size: int = 8
    sequence_length: int = 256
    learning_rate: float = 3e-5
    warmup_steps: int | None = None
    weight_decay: float = 0.01
    max_grad_norm: float = 1.0
    accumulate: int = 1
    dropout: float = 0.0
    remat: bool = False
    dtype: str | None = None
    from_scratch: bool = False
    separate_documents: bool = False
    seed: int = 0
    validation_fraction: float = 0.05
    validation_batches: int = 20
    validate_every: int = 100
    checkpoint_every: int = 100

    @classmethod
    def parse(cls, config: GPT2Config, options: dict[str, Any]) -> "Recipe":
        """An option that is None has its default."""
        known = [field.name for field in dataclasses.fields(cls)]
        if unknown := options.keys() - known:
            raise ValueError(f"unknown option {min(unknown)!r}: the options are {', '.join(sorted(known))}")
        given = {name: _checked(name, value) for name, value in options.items() if value is not None}
        given.setdefault("sequence_length", min(cls.sequence_length, config.n_positions))
        recipe = cls(**given)
        if recipe.sequence_length > config.n_positions:
            raise ValueError(
                f"sequence_length={recipe.sequence_length} is past the context of {config.n_positions}: lower it"
            )
        if (recipe.warmup_steps or 0) > recipe.steps:
            raise ValueError(f"warmup_steps={recipe.warmup_steps} is above steps={recipe.steps}: lower it")
        if recipe.seed >= 2**32:
            raise ValueError(f"seed must be below 2**32, got {recipe.seed}")
        if recipe.separate_documents and config.eos_token_id is None:
            raise ValueError("separate_documents needs an EOS token to find them by, and this model has none: drop it")
        return recipe

    def schedule(self) -> optax.Schedule:
        warmup_steps = self.steps // 20 if self.warmup_steps is None else self.warmup_steps
        return warmup_cosine(self.learning_rate, self.steps, warmup_steps)

    def optimizer(self) -> optax.GradientTransformation:
        return adamw(self.schedule(), weight_decay=self.weight_decay, max_grad_norm=self.max_grad_norm)


def _checked(name: str, value: Any) -> Any:
    if name in _LEAST:
        return check_integer(name, value, _LEAST[name])
    if name in _BELOW:
        if isinstance(value, bool) or not isinstance(value, numbers.Real) or not 0 <= float(value) < _BELOW[name]:
            wording = "at least 0 and below 1" if _BELOW[name] == 1 else "a finite number from 0 up"
            raise ValueError(f"{name} must be {wording}, got {value!r}")
        return float(value)
    if name == "dtype":
        return check_dtype(value).name
    if value not in (True, False):
        raise ValueError(f"{name} must be True or False, got {value!r}")
    return bool(value)
