"""The peers in PyTorch, which need the `peers` extra."""

from typing import Any

import torch
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from gpt2_jax.models import SIZES, LlamaConfig
from scripts.benchmarks.attention_cases import Attention
from scripts.benchmarks.cases import CPU_NEW, CPU_PROMPT, PEER_SLOTS, PROMPT, STEPS
from scripts.benchmarks.timing import Timed


def _normal(*shape: int, std: float = 0.02) -> torch.Tensor:
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16) * std


def decode(size: str, batch: int) -> Timed:
    """The whole step under torch.compile, tuned by coordinate descent, and replayed as one CUDA graph."""
    config, dim = SIZES[size], SIZES[size].head_dim
    is_llama, width, hidden = isinstance(config, LlamaConfig), config.hidden_size, config.intermediate_size
    kv_heads, normalise = config.num_key_value_heads, functional.rms_norm if is_llama else functional.layer_norm

    def dense(inputs: int, outputs: int) -> tuple[torch.Tensor | None, ...]:
        return _normal(outputs, inputs), None if is_llama else _normal(outputs)

    def norm() -> tuple[Any, ...]:
        return (width,), _normal(width, std=1), 1e-5 if is_llama else _normal(width)  # an epsilon, or a bias

    def layer() -> tuple[Any, ...]:
        attention = dense(width, width + 2 * kv_heads * dim), dense(width, width)
        return norm(), *attention, norm(), is_llama and dense(width, hidden), dense(width, hidden), dense(hidden, width)

    layers = [layer() for _ in range(config.num_hidden_layers)]
    caches = [[_normal(batch, kv_heads, PEER_SLOTS, dim, std=1) for _ in "kv"] for _ in layers]
    tokens, positions, final_norm = _normal(config.padded_vocab_size, width), _normal(PROMPT + STEPS, width), norm()

    def rotated(x: torch.Tensor, position: torch.Tensor) -> torch.Tensor:
        angles = position * 1e4 ** (torch.arange(0, dim, 2, device="cuda") / -dim)
        (real, imaginary), cos, sin = x.chunk(2, dim=-1), angles.cos(), angles.sin()
        return torch.cat([real * cos - imaginary * sin, real * sin + imaginary * cos], dim=-1).to(x.dtype)

    @torch.compile(fullgraph=True, dynamic=False, options={"coordinate_descent_tuning": True})
    def next_token(token: torch.Tensor, position: torch.Tensor) -> torch.Tensor:
        x = tokens[token] if is_llama else tokens[token] + positions[position]
        visible, slot = (torch.arange(PEER_SLOTS, device="cuda") <= position).view(1, 1, 1, -1), position % PEER_SLOTS
        for (first_norm, qkv, out, second_norm, gate, up, down), (keys, values) in zip(layers, caches, strict=True):
            heads = functional.linear(normalise(x, *first_norm), *qkv).view(batch, -1, 1, dim)
            qk = rotated(heads[:, :-kv_heads], position) if is_llama else heads[:, :-kv_heads]
            keys[:, :, slot], values[:, :, slot] = qk[:, -kv_heads:], heads[:, -kv_heads:]
            q = qk[:, :-kv_heads].reshape(batch, kv_heads, -1, dim)
            x = x + functional.linear(
                functional.scaled_dot_product_attention(q, keys, values, visible).reshape(x.shape), *out
            )
            normed = normalise(x, *second_norm)
            wide = functional.linear(normed, *up)
            wide = (
                functional.silu(functional.linear(normed, *gate)) * wide
                if gate
                else functional.gelu(wide, approximate="tanh")
            )
            x = x + functional.linear(wide, *down)
        return functional.linear(normalise(x, *final_norm), tokens).argmax(-1)

    token, position = torch.arange(batch, device="cuda").view(batch, 1), torch.full((1,), PROMPT, device="cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.no_grad():
        for _ in range(2):  # a graph cannot capture the compilation or the tuning
            next_token(token, position)
        with torch.cuda.graph(graph):
            token.copy_(next_token(token, position))
            position += 1

    def run(kept_alive: object = (next_token, token)) -> None:
        position.fill_(PROMPT)
        for _ in range(STEPS):
            graph.replay()
        torch.cuda.synchronize()

    return Timed(run, STEPS)


def attention(case: Attention, backend: str) -> Timed:
    *operands, d_out = (_normal(*case.shape, std=1).transpose(1, 2).requires_grad_(case.backward) for _ in range(4))

    def run() -> None:
        with sdpa_kernel(getattr(SDPBackend, backend)):
            for _ in range(case.calls):
                out = functional.scaled_dot_product_attention(*operands, is_causal=case.causal)
                if case.backward:
                    torch.autograd.grad(out, operands, d_out)
        torch.cuda.synchronize()

    return Timed(run, case.calls)


def real_text(name: str) -> Timed:
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    prompt = AutoTokenizer.from_pretrained(name)(" the" * CPU_PROMPT, return_tensors="pt").input_ids
    options = dict(attention_mask=torch.ones_like(prompt), max_new_tokens=CPU_NEW, min_new_tokens=CPU_NEW)
    return Timed(lambda: model.generate(prompt, do_sample=False, pad_token_id=0, **options), CPU_NEW)
