"""The training peer in PyTorch, which needs the `peers` extra."""

import torch
from torch import nn
from torch.nn import functional

from gpt2_jax.config import SIZES
from scripts.benchmarks.timing import Timed

_CONFIG, _STEPS = SIZES["124M"], 4


def step(rows: int, length: int) -> Timed:
    """The model and loss under torch.compile, bfloat16 autocast, float32 master weights, clipping and fused AdamW."""
    width = _CONFIG.n_embd

    def layer() -> nn.ModuleList:
        attention = nn.LayerNorm(width), nn.Linear(width, 3 * width), nn.Linear(width, width)
        return nn.ModuleList(
            [*attention, nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.Linear(4 * width, width)]
        )

    with torch.device("cuda"):
        tokens, positions = nn.Embedding(_CONFIG.padded_vocab_size, width), nn.Embedding(length, width)
        layers, final_norm = [layer() for _ in range(_CONFIG.n_layer)], nn.LayerNorm(width)
        ids = torch.randint(_CONFIG.vocab_size, (rows, length + 1))
    nn.init.normal_(tokens.weight, std=_CONFIG.initializer_range)
    parameters = list(nn.ModuleList([tokens, positions, *layers, final_norm]).parameters())
    optimizer = torch.optim.AdamW(parameters, 1e-4, fused=True)
    batch = ids[:, :-1].contiguous(), ids[:, 1:].contiguous()

    @torch.compile(fullgraph=True, dynamic=False)
    def mean_loss(inputs: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        x = tokens(inputs) + positions.weight
        for first_norm, qkv, out, second_norm, up, down in layers:
            q, k, v = qkv(first_norm(x)).view(rows, length, -1, _CONFIG.head_dim).transpose(1, 2).chunk(3, dim=1)
            mixed = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
            x = x + out(mixed.transpose(1, 2).reshape(x.shape))
            x = x + down(functional.gelu(up(second_norm(x)), approximate="tanh"))
        logits = functional.linear(final_norm(x), tokens.weight)
        return functional.cross_entropy(logits.flatten(0, 1), targets.flatten())

    def run() -> None:
        for _ in range(_STEPS):
            with torch.autocast("cuda", torch.bfloat16):
                loss = mean_loss(*batch)
            loss.backward()
            nn.utils.clip_grad_norm_(parameters, 1.0)
            optimizer.step()
            optimizer.zero_grad()
        torch.cuda.synchronize()

    run()  # Compiling is not counted, and nor is what other cases in this process hold.
    own = 3 * sum(parameter.nbytes for parameter in parameters)
    others = torch.cuda.memory_allocated() - own
    torch.cuda.reset_peak_memory_stats()
    run()
    return Timed(run, _STEPS, facts={"GB at peak": (torch.cuda.max_memory_allocated() - others) / 1e9})
