"""The training peer in PyTorch, which needs the `peers` extra."""

import torch
from torch import nn
from torch.nn import functional

from gpt2_jax import GPT2Config
from scripts.benchmarks.timing import Timed

_CONFIG, _STEPS = GPT2Config(), 4


def step(rows: int, length: int, lora_rank: int | None = None) -> Timed:
    """The model and loss under torch.compile, bfloat16 autocast, float32 master weights, clipping and fused AdamW.

    With `lora_rank`, PEFT adapts every matrix of the blocks, and the frozen matrices are kept in bfloat16.
    """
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
    model = nn.ModuleList([tokens, positions, *layers, final_norm])
    if lora_rank:
        _add_lora(model, lora_rank)
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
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
    own = sum(parameter.nbytes * (3 if parameter.requires_grad else 1) for parameter in model.parameters())
    others = torch.cuda.memory_allocated() - own
    torch.cuda.reset_peak_memory_stats()
    run()
    return Timed(run, _STEPS, facts={"GB at peak": (torch.cuda.max_memory_allocated() - others) / 1e9})


def _add_lora(model: nn.Module, rank: int) -> None:
    import peft

    linears = {name: module for name, module in model.named_modules() if isinstance(module, nn.Linear)}
    peft.inject_adapter_in_model(peft.LoraConfig(r=rank, lora_alpha=rank, target_modules=list(linears)), model)
    for module in linears.values():
        module.to(torch.bfloat16)  # Autocast would otherwise cast it again at each step.
    for module in model.modules():
        if isinstance(module, peft.tuners.lora.LoraLayer):
            module.cast_input_dtype_enabled = False  # Under autocast, its cast to float32 is wasted.
