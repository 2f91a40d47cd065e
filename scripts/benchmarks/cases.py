"""The workloads, and who runs each."""

from gpt2_jax.config import SIZES, GPT2Config
from scripts.benchmarks.timing import Case

PROMPT, STEPS = 128, 256
SCORED = (32, 1024)
CPU_PROMPT, CPU_NEW = 32, 64
OURS, FLOOR, COPY = "gpt2-jax", "floor", "copy"

DECODING = [("1558M", 1), ("124M", 256), ("124M", 32), ("124M", 8), ("124M", 1)]  # the largest first
ATTENTION = (16, 1024, 12, 64)
NORMS = [(131072, 768), (65536, 1600)]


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
    for row in (("124M", 32), ("124M", 1)):
        cases.append(Case(decoding(*row), f"{OURS} on triton", "ours.decode", (*row, None, "triton")))
    sampling = {"top_p": 0.9, "repetition_penalty": 1.2}
    cases.append(Case("decode 124M, batch 1, top-p and a penalty", OURS, "ours.decode", ("124M", 1, sampling)))
    for who, streams in (("generate", False), ("stream", True)):
        cases.append(Case("text 124M, a token", who, "ours.text", (streams,)))

    def against(peer: str, workload: str, function: str, *arguments: object) -> None:
        cases.append(Case(workload, OURS, f"ours.{function}", arguments))
        cases.append(Case(workload, peer, f"jax_peers.{function}", arguments))

    against("XLA + cuDNN", "score {} x {}".format(*SCORED), "score")
    attention = "attention {} x {} x {} x {}, causal".format(*ATTENTION)
    against("cuDNN in JAX", attention, "attention", ATTENTION)
    cases.append(Case(attention, "cuDNN in torch", "torch_peers.attention", (ATTENTION,)))
    for shape in NORMS:
        against("XLA", "layer norm {} x {}".format(*shape), "layer_norm", shape)
    for batch in (1, 32):
        against("XLA with a sort", f"top-p draw, batch {batch}", "top_p", batch)
    return [*cases, Case(COPY, "XLA", "jax_peers.copy")]


def rounds(chosen: list[Case]) -> list[list[Case]]:
    """The cases that are built together. The two largest workloads would not fit on the card beside the rest."""
    large = [decoding(*row) for row in DECODING[:2]]
    groups = [[case for case in chosen if case.workload == workload] for workload in large]
    return list(filter(None, [*groups, [case for case in chosen if case.workload not in large]]))


def on_a_cpu() -> list[Case]:
    workload = "text 124M on a CPU, a token"
    return [Case(workload, OURS, "ours.real_text"), Case(workload, "transformers", "torch_peers.real_text")]


def bytes_that_must_move() -> dict[str, float]:
    """For the workloads that memory bounds. At the copy rate, these give the floor."""
    norms = {f"layer norm {rows} x {width}": 4.0 * rows * width for rows, width in NORMS}
    return norms | {decoding(size, batch): _step_bytes(SIZES[size], batch) for size, batch in DECODING}


def _step_bytes(config: GPT2Config, batch: int) -> float:
    """The matrices, the head and the live cache of an average step, in 16 bits."""
    rows_a_layer = 12 * config.n_embd + 2 * batch * (PROMPT + STEPS / 2)
    return 2 * config.n_embd * (config.n_layer * rows_a_layer + config.vocab_size)
