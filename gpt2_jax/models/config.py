"""The sizes and switches of each family, under the names that config.json gives them."""

import dataclasses
import math
from typing import Any

from gpt2_jax.checks import check_integer
from gpt2_jax.models.layers import ACTIVATIONS
from gpt2_jax.models.rope import RopeConfig

_VOCAB_MULTIPLE = 128
_MOST_LAYERS = 1024  # The deepest published models have about 130, and each layer takes time to trace.
_LARGEST_SIZE = 2**24


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Tokens:
    """What every family's config says of its vocabulary."""

    vocab_size: int = 50257
    bos_token_id: int | None = 50256
    eos_token_id: int | None = 50256
    other_eos_token_ids: tuple[int, ...] = ()  # the rest, where config.json gives a list

    @property
    def eos_token_ids(self) -> tuple[int, ...]:
        return () if self.eos_token_id is None else (self.eos_token_id, *self.other_eos_token_ids)

    @property
    def padded_vocab_size(self) -> int:
        """The rows of the embedding. Tiles and TMA strides need a round number, and 50,257 is not one."""
        return -(-self.vocab_size // _VOCAB_MULTIPLE) * _VOCAB_MULTIPLE


@dataclasses.dataclass(frozen=True, kw_only=True)
class GPT2Config(_Tokens):
    """The defaults are the 124M model's."""

    n_positions: int = 1024
    n_embd: int = 768
    n_layer: int = 12
    n_head: int = 12
    n_inner: int | None = None
    activation_function: str = "gelu_new"
    layer_norm_epsilon: float = 1e-5
    initializer_range: float = 0.02
    scale_attn_weights: bool = True
    scale_attn_by_inverse_layer_idx: bool = False
    tie_word_embeddings: bool = True

    def __post_init__(self) -> None:
        _check_fields(self, "n_layer", "activation_function")
        if self.n_embd % self.n_head:
            raise ValueError(f"n_embd={self.n_embd} must be a multiple of n_head={self.n_head}")

    # The names that later models gave the same sizes. Code that serves every family reads these.
    max_position_embeddings = property(lambda self: self.n_positions)
    hidden_size = property(lambda self: self.n_embd)
    intermediate_size = property(lambda self: self.n_inner or 4 * self.n_embd)
    num_hidden_layers = property(lambda self: self.n_layer)
    num_attention_heads = num_key_value_heads = property(lambda self: self.n_head)
    head_dim = property(lambda self: self.n_embd // self.n_head)

    def attention_scale(self, layer: int) -> float:
        scale = self.head_dim**-0.5 if self.scale_attn_weights else 1.0
        return scale / (layer + 1) if self.scale_attn_by_inverse_layer_idx else scale


LLAMA_TYPES = ("llama", "mistral", "qwen2", "qwen3", "glm")


@dataclasses.dataclass(frozen=True, kw_only=True)
class LlamaConfig(_Tokens):
    """The defaults are Llama 2 7B's. `model_type` decides what config.json has no field for."""

    model_type: str = "llama"
    vocab_size: int = 32000
    bos_token_id: int | None = 1
    eos_token_id: int | None = 2
    max_position_embeddings: int = 4096
    hidden_size: int = 4096
    intermediate_size: int = 11008
    num_hidden_layers: int = 32
    num_attention_heads: int = 32
    num_key_value_heads: int = None  # type: ignore[assignment]  # None is num_attention_heads
    head_dim: int = None  # type: ignore[assignment]  # None is hidden_size // num_attention_heads
    hidden_act: str = "silu"
    rms_norm_eps: float = 1e-5
    initializer_range: float = 0.02
    attention_bias: bool = False
    mlp_bias: bool = False
    sliding_window: int | None = None  # the keys that a token sees, its own included
    rope_parameters: RopeConfig = dataclasses.field(default_factory=RopeConfig)  # or a dict of its fields
    tie_word_embeddings: bool = False

    def __post_init__(self) -> None:
        if self.model_type not in LLAMA_TYPES:
            raise ValueError(f"model_type must be one of {', '.join(LLAMA_TYPES)}, got {self.model_type!r}")
        _check_fields(self, "num_hidden_layers", "hidden_act")
        heads, rope = self.num_attention_heads, self.rope_parameters
        vars(self).update(
            num_key_value_heads=self.num_key_value_heads or heads,
            head_dim=self.head_dim or self.hidden_size // heads,
            rope_parameters=rope if isinstance(rope, RopeConfig) else RopeConfig(**rope),
        )
        if heads % self.num_key_value_heads:
            raise ValueError(
                f"num_attention_heads={heads} must be a multiple of num_key_value_heads={self.num_key_value_heads}"
            )
        self.rope_parameters.rotated_dims(self.head_dim)

    @property
    def has_qkv_bias(self) -> bool:
        return self.attention_bias or self.model_type == "qwen2"

    @property
    def has_output_bias(self) -> bool:
        return self.attention_bias and self.model_type not in ("qwen2", "glm")

    @property
    def interleaves_rope(self) -> bool:
        """Whether RoPE turns each number of a head with its neighbour, and not with its match in the other half."""
        return self.model_type == "glm"


type Config = GPT2Config | LlamaConfig


def _check_fields(config: Any, layers: str, activation: str) -> None:
    """Holds each size, number and switch to its declared type, since config.json may hold anything."""
    for field in dataclasses.fields(config):
        name, value = field.name, getattr(config, field.name)
        if name.endswith("token_id") or (value is None and field.default is None):
            continue
        if field.type in (int, int | None):
            vars(config)[name] = check_integer(name, value, 1, _MOST_LAYERS if name == layers else _LARGEST_SIZE)
        elif field.type is float and not (isinstance(value, int | float) and 0 <= value < math.inf):
            raise ValueError(f"{name} must be a number from 0 up, got {value!r}")
        elif field.type is bool and not isinstance(value, bool):
            raise ValueError(f"{name} must be true or false, got {value!r}")
        elif name == activation and value not in tuple(ACTIVATIONS):
            raise ValueError(f"{name}={value!r} is not supported: it must be one of {', '.join(ACTIVATIONS)}")


# Published models' shapes, for timing with random weights.
SIZES: dict[str, Config] = {
    "82M": GPT2Config(n_layer=6),
    "124M": GPT2Config(),
    "355M": GPT2Config(n_layer=24, n_head=16, n_embd=1024),
    "774M": GPT2Config(n_layer=36, n_head=20, n_embd=1280),
    "1558M": GPT2Config(n_layer=48, n_head=25, n_embd=1600),
    "SmolLM2-135M": LlamaConfig(
        vocab_size=49152,
        max_position_embeddings=8192,
        hidden_size=576,
        intermediate_size=1536,
        num_hidden_layers=30,
        num_attention_heads=9,
        num_key_value_heads=3,
        tie_word_embeddings=True,
    ),
    "Llama-1B": LlamaConfig(
        vocab_size=128256,
        max_position_embeddings=131072,
        hidden_size=2048,
        intermediate_size=8192,
        num_hidden_layers=16,
        num_key_value_heads=8,
        tie_word_embeddings=True,
    ),
    "Llama-8B": LlamaConfig(
        vocab_size=128256, max_position_embeddings=8192, intermediate_size=14336, num_key_value_heads=8
    ),
}
