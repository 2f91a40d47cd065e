"""The workloads of attention, and who runs each."""

import math
from typing import NamedTuple

from scripts.benchmarks.timing import Case

_FLOPS_A_RUN = 1.5e13  # some 40 milliseconds


class Attention(NamedTuple):
    shape: tuple[int, int, int, int]  # batch, length, heads, dim
    causal: bool = True
    backward: bool = False

    @property
    def workload(self) -> str:
        mask = "causal" if self.causal else "full"
        return "attention {} x {} x {} x {}, ".format(*self.shape) + mask + ", and backward" * self.backward

    @property
    def calls(self) -> int:
        flops = math.prod(self.shape) * self.shape[1] * (2 if self.causal else 4) * (3.5 if self.backward else 1)
        return math.ceil(_FLOPS_A_RUN / flops)


def every(ours: str) -> list[Case]:
    gpt2, narrow, wide = (Attention(shape) for shape in ((16, 1024, 12, 64), (4, 4096, 32, 64), (4, 4096, 16, 128)))
    full, cases = wide._replace(causal=False), []

    def add(case: Attention, who: str, module: str, *arguments: object) -> None:
        cases.append(Case(case.workload, who, f"{module}.attention", (case, *arguments)))

    for forward in (gpt2, narrow, wide, full):
        for case in (forward, forward._replace(backward=True)):
            add(case, ours, "ours", "pallas")
            add(case, "cuDNN in JAX", "jax_peers")
            add(case, "cuDNN in torch", "torch_peers", "CUDNN_ATTENTION")
        add(forward, f"{ours} on triton", "ours", "triton")
        add(forward, "FlashAttention-2 in torch", "torch_peers", "FLASH_ATTENTION")
    for case in (wide, full):
        for dtype in ("float16", "float8_e4m3fn"):
            add(case, f"{ours} in {dtype}", "ours", "pallas", dtype)
    add(narrow, f"{ours}, window 128", "ours", "pallas", "bfloat16", 128)
    add(Attention((1, 65536, 12, 64), backward=True), ours, "ours", "pallas")
    return cases
