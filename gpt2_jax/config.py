"""The sizes and switches of a GPT-2, under the names that config.json gives them."""

import dataclasses

# transformers' names for one function: the tanh approximation of GELU, which is GPT-2's and the kernels'.
_TANH_GELUS = ("gelu_new", "gelu_pytorch_tanh", "gelu_fast", "gelu_accurate", "gelu_python_tanh")
_ACTIVATIONS = (*_TANH_GELUS, "gelu", "relu", "silu", "swish")
_VOCAB_MULTIPLE = 128


@dataclasses.dataclass(frozen=True, kw_only=True)
class GPT2Config:
    """The defaults are the 124M model's."""

    vocab_size: int = 50257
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
    bos_token_id: int | None = 50256
    eos_token_id: int | None = 50256
    other_eos_token_ids: tuple[int, ...] = ()  # the rest, where config.json gives a list

    def __post_init__(self) -> None:
        for name in ("vocab_size", "n_positions", "n_embd", "n_layer", "n_head", "n_inner"):
            value = getattr(self, name)
            if (type(value) is not int or value < 1) and (name, value) != ("n_inner", None):
                raise ValueError(f"{name} must be a positive integer, got {value!r}")
        if self.n_embd % self.n_head:
            raise ValueError(f"n_embd={self.n_embd} must be a multiple of n_head={self.n_head}")
        if self.activation_function not in _ACTIVATIONS:
            raise ValueError(
                f"activation_function={self.activation_function!r} is not supported: it must be one of"
                f" {', '.join(_ACTIVATIONS)}"
            )

    @property
    def head_dim(self) -> int:
        return self.n_embd // self.n_head

    @property
    def mlp_width(self) -> int:
        return self.n_inner or 4 * self.n_embd

    @property
    def eos_token_ids(self) -> tuple[int, ...]:
        return () if self.eos_token_id is None else (self.eos_token_id, *self.other_eos_token_ids)

    @property
    def has_tanh_gelu(self) -> bool:
        return self.activation_function in _TANH_GELUS

    @property
    def padded_vocab_size(self) -> int:
        """The rows of the embedding. Tiles and TMA strides need a round number, and 50,257 is not one."""
        return -(-self.vocab_size // _VOCAB_MULTIPLE) * _VOCAB_MULTIPLE

    def attention_scale(self, layer: int) -> float:
        scale = self.head_dim**-0.5 if self.scale_attn_weights else 1.0
        return scale / (layer + 1) if self.scale_attn_by_inverse_layer_idx else scale


SIZES = {
    "82M": GPT2Config(n_layer=6),
    "124M": GPT2Config(),
    "355M": GPT2Config(n_layer=24, n_head=16, n_embd=1024),
    "774M": GPT2Config(n_layer=36, n_head=20, n_embd=1280),
    "1558M": GPT2Config(n_layer=48, n_head=25, n_embd=1600),
}
