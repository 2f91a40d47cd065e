"""The workloads, and who runs each."""

from typing import NamedTuple

from gpt2_jax.models import SIZES, Config, GPT2Config
from scripts.benchmarks import attention_cases
from scripts.benchmarks.timing import Case

PROMPT, STEPS = 128, 256
# A peer reads its whole cache at each step, where we read the live part. So it gets one of the mean live length.
PEER_SLOTS = PROMPT + STEPS // 2
SCORED = TRAINED = (32, 1024)
CPU_PROMPT, CPU_NEW = 32, 64
OURS, FLOOR, COPY = "gpt2-jax", "floor", "copy"
TRAINING = "train 124M, a step of {} x {}".format(*TRAINED)
LORA = f"{TRAINING}, LoRA of rank 8"

DECODING = [
    *(("124M", batch) for batch in (1, 8, 32, 64, 256)),
    ("1558M", 1),
    *((size, batch) for size in ("SmolLM2-135M", "Llama-1B") for batch in (1, 32)),
    ("Llama-8B", 1),
]
ROWS = (2, 9, 16, 17, 33, 48, 49, 65, 96, 97, 128, 129, 192)  # of 124M, on both sides of each change of tiles or path
STAGES = [
    *("plain jax.numpy", "the KV cache", "each op's kernel", "fusion", "the persistent kernel"),
    *("int8 weights", "int4 weights"),
]
PREFILLED = 1000
ON_A_CPU = {"124M": "openai-community/gpt2", "SmolLM2-135M": "HuggingFaceTB/SmolLM2-135M-Instruct"}
QUANTIZED = [  # (size, batch, weights, cache)
    *((size, 1, kind, None) for size in ("1558M", "Llama-8B") for kind in ("int8", "int4")),
    *(("124M", 256, None, kind) for kind in ("int8", "int4")),
]
NORMS = [(131072, 768), (65536, 1600)]
RMS_NORM = (32768, 4096)


class Cached(NamedTuple):
    """A call of decode attention."""

    batch: int = 64
    length: int = 1024
    heads: int = 12
    kv_heads: int = 12
    dim: int = 64
    page_size: int | None = None
    bits: int = 16

    @property
    def workload(self) -> str:
        shape = f"decode attention {self.batch} x {self.length} x {self.heads}/{self.kv_heads} x {self.dim}"
        return shape + f", pages of {self.page_size}" * bool(self.page_size) + f", int{self.bits}" * (self.bits < 16)

    @property
    def live_bytes(self) -> float:
        return 2 * self.batch * self.length * self.kv_heads * (self.dim * self.bits / 8 + 4 * (self.bits < 16))


CACHED = [
    *(Cached(), Cached(page_size=16), Cached(bits=8), Cached(bits=4)),
    *(Cached(batch, length, 32, 8, 128) for batch, length in ((64, 1024), (1, 32768))),
]


def decoding(size: str, batch: int) -> str:
    return f"decode {size}, batch {batch}"


def on_a_gpu() -> list[Case]:
    runners = [
        ("torch.compile + CUDA graph", "torch_peers.decode", ()),
        ("XLA loop, weights [out, in]", "jax_peers.decode", (True,)),
        ("XLA loop, weights [in, out]", "jax_peers.decode", (False,)),
        (OURS, "ours.decode", ()),
    ]
    cases = [Case(decoding(*row), who, builder, row + more) for who, builder, more in runners for row in DECODING]
    cases.append(Case(decoding("124M", 1), f"{OURS} with a hook", "ours.hooked_decode"))
    for batch in (1, 32):
        cases.append(Case(decoding("124M", batch), f"{OURS} in bfloat16", "ours.bfloat16_decode", (batch,)))
    cases.append(Case(decoding("124M", 1), f"{OURS} with the exact GELU", "ours.exact_gelu_decode"))
    cases.append(Case(decoding("124M", 1), f"{OURS} in a caller's scan", "ours.scanned_decode"))
    for row in (("SmolLM2-135M", 1), ("SmolLM2-135M", 32)):
        cases.append(Case(decoding(*row), f"{OURS} op by op", "ours.op_by_op_decode", row))
    for row in (("124M", 32), ("124M", 1)):
        cases.append(Case(decoding(*row), f"{OURS} on triton", "ours.decode", (*row, None, "triton")))
    for size, batch, weights, cache in QUANTIZED:
        who = f"{OURS}, {weights} weights" if weights else f"{OURS}, {cache} cache"
        cases.append(Case(decoding(size, batch), who, "ours.quantized_decode", (size, batch, weights, cache)))
    for work in ("prefill", "decode"):
        cases += [Case(f"stages of {work}, 124M", stage, f"optimisations.{work}", ("124M", stage)) for stage in STAGES]
    cases += [Case(f"rows of 124M, {rows:3}", OURS, "ours.decode", ("124M", rows)) for rows in ROWS]
    for batch in (1, 32):
        warm = "124M", batch, {"temperature": 0.8}
        cases.append(Case(decoding("124M", batch), f"{OURS} at a temperature", "ours.decode", warm))
    sampling = {"top_p": 0.9, "repetition_penalty": 1.2}
    cases.append(Case("decode 124M, batch 1, top-p and a penalty", OURS, "ours.decode", ("124M", 1, sampling)))

    def against(peer: str, workload: str, function: str, *arguments: object) -> None:
        cases.append(Case(workload, OURS, f"ours.{function}", arguments))
        cases.append(Case(workload, peer, f"jax_peers.{function}", arguments))

    against("XLA + cuDNN", "score {} x {}".format(*SCORED), "score")
    for who, builder in ((OURS, "training.step"), ("torch.compile", "torch_training.step")):
        cases += [Case(TRAINING, who, builder, TRAINED), Case(LORA, who, builder, (*TRAINED, 8))]
    cases += attention_cases.every(OURS)
    for shape in NORMS:
        against("XLA", "layer norm {} x {}".format(*shape), "layer_norm", shape)
    cases += [Case(case.workload, OURS, "memory_bound.decode_attention", (case, "pallas")) for case in CACHED]
    for who, backend in ((OURS, "pallas"), ("XLA", "reference")):
        cases.append(Case("RMS norm {} x {}".format(*RMS_NORM), who, "memory_bound.rms_norm", (RMS_NORM, backend)))
        for shape in NORMS:
            workload = "layer norm {} x {}, backward".format(*shape)
            cases.append(Case(workload, who, "memory_bound.layer_norm_backward", (shape, backend)))
    for batch in (1, 32):
        against("XLA with a sort", f"top-p draw, batch {batch}", "top_p", batch)
    return [*cases, Case(COPY, "XLA", "jax_peers.copy")]


def rounds(chosen: list[Case]) -> list[list[Case]]:
    """The cases that are built together. The largest workloads would not fit on the card beside the rest."""
    large = [
        [decoding("1558M", 1), decoding("Llama-1B", 1)],
        [decoding("124M", 256), decoding("Llama-1B", 32)],
        [TRAINING, LORA],
        [case.workload for case in chosen if case.workload.startswith("rows of")],
    ]
    groups = [[case for case in chosen if case.workload in workloads] for workloads in large]
    groups += [[case] for case in chosen if case.workload == decoding("Llama-8B", 1)]
    return list(filter(None, [*groups, [case for case in chosen if not any(case in group for group in groups)]]))


def on_a_cpu() -> list[Case]:
    runners = [(OURS, "ours.real_text", ()), ("transformers", "torch_peers.real_text", ())]
    runners += [(f"{OURS}, {kind} weights", "ours.real_text", (kind,)) for kind in ("int8", "int4")]  # type: ignore[misc]
    return [
        Case(f"text {size} on a CPU, a token", who, builder, (name, *more))
        for size, name in ON_A_CPU.items()
        for who, builder, more in runners
    ]


def bytes_that_must_move() -> dict[str, float]:
    """For the workloads that memory bounds. At the copy rate, these give the floor."""
    norms = {f"layer norm {rows} x {width}": 4.0 * rows * width for rows, width in NORMS}
    norms |= {f"layer norm {rows} x {width}, backward": 6.0 * rows * width for rows, width in NORMS}
    norms["RMS norm {} x {}".format(*RMS_NORM)] = 4.0 * RMS_NORM[0] * RMS_NORM[1]
    caches = {case.workload: case.live_bytes for case in CACHED}
    return norms | caches | {decoding(size, batch): _step_bytes(SIZES[size], batch) for size, batch in DECODING}


def _step_bytes(config: Config, batch: int) -> float:
    """The matrices, the head and the live cache of an average step, in 16 bits."""
    width, kv_width = config.hidden_size, config.num_key_value_heads * config.head_dim
    mlp = (2 if isinstance(config, GPT2Config) else 3) * config.intermediate_size
    layer = width * (2 * width + 2 * kv_width + mlp) + 2 * batch * PEER_SLOTS * kv_width
    return 2 * (config.num_hidden_layers * layer + config.vocab_size * width)
