"""The options of a fine-tuning run, checked before any work is done, and the default optimizer."""

import dataclasses
import math
import numbers
from collections.abc import Sequence
from typing import Any, Literal, Self, TypedDict

import jax
import optax
from jax.typing import DTypeLike

from gpt2_jax.checks import check_integer
from gpt2_jax.models import Config
from gpt2_jax.models.dtypes import check_dtype

_LEAST = {
    **dict.fromkeys(("steps", "batch_size", "sequence_length", "accumulate", "validation_batches", "lora_rank"), 1),
    **dict.fromkeys(("warmup_steps", "seed", "validate_every", "checkpoint_every"), 0),
}
_BELOW = {
    **dict.fromkeys(("learning_rate", "weight_decay", "max_grad_norm", "epochs", "lora_alpha"), math.inf),
    **dict.fromkeys(("dropout", "validation_fraction"), 1),
}
# These decide where a run starts and which tokens each step has, so a run that resumes cannot change them.
FIXED: tuple[str, ...] = (
    "batch_size",
    "sequence_length",
    "seed",
    "separate_documents",
    "validation_fraction",
    "from_scratch",
)
FIXED += ("lora_rank", "lora_alpha", "lora_targets", "keep")
OF_THE_DEFAULT_OPTIMIZER = ("learning_rate", "warmup_steps", "weight_decay", "max_grad_norm")
_ADAPTER_LEARNING_RATE = 5e-4
# Unless told otherwise, a run stops before it has been through a few examples hundreds of times.
MOST_EPOCHS_BY_DEFAULT = 20


class TrainingOptions(TypedDict, total=False):
    """`finetune`'s options, which docs/fine-tuning.md defines."""

    steps: int
    epochs: float
    batch_size: int
    sequence_length: int
    learning_rate: float
    warmup_steps: int | None
    weight_decay: float
    max_grad_norm: float
    accumulate: int
    dropout: float
    remat: bool
    dtype: DTypeLike | None
    from_scratch: bool
    separate_documents: bool
    seed: int
    validation_fraction: float
    validation_batches: int
    validate_every: int
    checkpoint_every: int
    keep: Literal["last", "best"]
    lora_rank: int | None
    lora_alpha: float | None
    lora_targets: str | Sequence[str] | None


@dataclasses.dataclass(frozen=True, kw_only=True)
class TrainingConfig:
    """The options with their defaults, as plain values that JSON can hold."""

    steps: int = 200
    epochs: float | None = None  # until the corpus is read, and they are turned into steps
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
    keep: str = "last"
    lora_rank: int | None = None
    lora_alpha: float | None = None
    lora_targets: list[str] | None = None

    @classmethod
    def parse(cls, model: Config, options: dict[str, Any], *, has_adapter: bool = False) -> Self:
        """An option that is None has its default."""
        known = [field.name for field in dataclasses.fields(cls)]
        if unknown := options.keys() - known:
            raise ValueError(f"unknown option {min(unknown)!r}: the options are {', '.join(sorted(known))}")
        given = {name: _checked(name, value) for name, value in options.items() if value is not None}
        context = model.max_position_embeddings
        given.setdefault("sequence_length", min(cls.sequence_length, context))
        if has_adapter or "lora_rank" in given:
            given.setdefault("learning_rate", _ADAPTER_LEARNING_RATE)
            if given.get("from_scratch"):
                raise ValueError(
                    "an adapter leaves the weights as they are, so they cannot be random: drop from_scratch"
                )
        if "lora_rank" not in given and (stray := given.keys() & {"lora_alpha", "lora_targets"}):
            raise ValueError(f"{min(stray)} is for a new adapter: pass lora_rank (--lora-rank) too")
        if "epochs" in given and "steps" in given:
            raise ValueError("steps and epochs both say how long to train: pass one of them")
        if given.get("epochs") == 0:
            raise ValueError("epochs must be above 0, got 0")
        config = cls(**given)
        if config.sequence_length > context:
            raise ValueError(f"sequence_length={config.sequence_length} is past the context of {context}: lower it")
        if (config.warmup_steps or 0) > config.steps and config.epochs is None:
            raise ValueError(f"warmup_steps={config.warmup_steps} is above steps={config.steps}: lower it")
        if config.seed >= 2**32:
            raise ValueError(f"seed must be below 2**32, got {config.seed}")
        return config

    def schedule(self) -> optax.Schedule:
        """Rises in a line to the peak, then falls along a cosine to a tenth of it. No step has rate 0."""
        peak, warmup = self.learning_rate, self.steps // 20 if self.warmup_steps is None else self.warmup_steps
        decay_steps = max(self.steps, warmup + 1)
        return optax.warmup_cosine_decay_schedule(peak / (warmup + 1), peak, warmup, decay_steps, peak / 10)

    def optimizer(self) -> optax.GradientTransformation:
        return adamw(self.schedule(), weight_decay=self.weight_decay, max_grad_norm=self.max_grad_norm)


def adamw(
    learning_rate: optax.ScalarOrSchedule, *, weight_decay: float = 0.01, max_grad_norm: float | None = 1.0
) -> optax.GradientTransformation:
    """Clipping by the global norm, then AdamW, which decays the matrices but not the biases and norms."""
    matrices = lambda parameters: jax.tree.map(lambda array: array.ndim > 1, parameters)  # noqa: E731
    clip = optax.clip_by_global_norm(max_grad_norm) if max_grad_norm else optax.identity()
    return optax.chain(clip, optax.adamw(learning_rate, weight_decay=weight_decay, mask=matrices))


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
    if name == "keep":
        if value not in ("last", "best"):
            raise ValueError(f"keep must be 'last' or 'best', got {value!r}")
        return value
    if name == "lora_targets":  # `add_lora` checks them.
        return (
            [value]
            if isinstance(value, str)
            else sorted(value, key=str)
            if isinstance(value, list | tuple | set)
            else value
        )
    if value not in (True, False):
        raise ValueError(f"{name} must be True or False, got {value!r}")
    return bool(value)
