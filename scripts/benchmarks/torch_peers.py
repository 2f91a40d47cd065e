"""The peers in PyTorch, which need the `peers` extra."""

from typing import Any

import torch
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from gpt2_jax.config import SIZES
from scripts.benchmarks.attention_cases import Attention
from scripts.benchmarks.cases import CPU_NEW, CPU_PROMPT, PROMPT, STEPS
from scripts.benchmarks.timing import Timed


def _normal(*shape: int, std: float = 0.02) -> torch.Tensor:
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16) * std


def decode(size: str, batch: int) -> Timed:
    """The whole step under torch.compile, tuned by coordinate descent, and replayed as one CUDA graph."""
    config, slots = SIZES[size], PROMPT + STEPS
    width = config.n_embd

    def dense(inputs: int, outputs: int) -> tuple[torch.Tensor, ...]:
        return _normal(outputs * width, inputs * width), _normal(outputs * width)

    def norm() -> tuple[Any, ...]:
        return (width,), _normal(width, std=1), _normal(width)

    layers = [(norm(), dense(1, 3), dense(1, 1), norm(), dense(1, 4), dense(4, 1)) for _ in range(config.n_layer)]
    caches = [[_normal(batch, config.n_head, slots, 64, std=1) for _ in "kv"] for _ in layers]
    tokens, positions, final_norm = _normal(config.padded_vocab_size, width), _normal(config.n_positions, width), norm()

    @torch.compile(fullgraph=True, dynamic=False, options={"coordinate_descent_tuning": True})
    def next_token(token: torch.Tensor, position: torch.Tensor) -> torch.Tensor:
        x = tokens[token] + positions[position]
        visible = (torch.arange(slots, device="cuda") <= position).view(1, 1, 1, slots)
        for (first_norm, qkv, out, second_norm, up, down), (keys, values) in zip(layers, caches, strict=True):
            heads = functional.linear(functional.layer_norm(x, *first_norm), *qkv).view(batch, -1, 1, 64)
            q, keys[:, :, position], values[:, :, position] = heads.chunk(3, dim=1)
            mixed = functional.scaled_dot_product_attention(q, keys, values, visible)
            x = x + functional.linear(mixed.reshape(x.shape), *out)
            hidden = functional.linear(functional.layer_norm(x, *second_norm), *up)
            x = x + functional.linear(functional.gelu(hidden, approximate="tanh"), *down)
        return functional.linear(functional.layer_norm(x, *final_norm), tokens).argmax(-1)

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


def real_text() -> Timed:
    from transformers import GPT2LMHeadModel

    model, prompt = GPT2LMHeadModel.from_pretrained("openai-community/gpt2"), torch.full((1, CPU_PROMPT), 262)  # " the"
    options = dict(attention_mask=torch.ones_like(prompt), max_new_tokens=CPU_NEW, min_new_tokens=CPU_NEW)
    return Timed(lambda: model.generate(prompt, do_sample=False, pad_token_id=0, **options), CPU_NEW)
