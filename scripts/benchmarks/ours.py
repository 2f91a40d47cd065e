"""Our side of each workload, through the public functions."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

import gpt2_jax
import pallas_kernels
from gpt2_jax.cli import models
from gpt2_jax.scoring import score_tokens
from scripts.benchmarks import arrays
from scripts.benchmarks.attention_cases import Attention
from scripts.benchmarks.cases import CPU_NEW, CPU_PROMPT, PROMPT, SCORED, STEPS
from scripts.benchmarks.timing import Timed


def _model(size: str, backend: str = "auto") -> gpt2_jax.GPT2:
    return models.with_random_weights(models.shapes_only(size, {"backend": backend})).model


def decode(size: str, batch: int, options: dict[str, Any] | None = None, backend: str = "auto") -> Timed:
    return _decode(_model(size, backend), batch, options)


def quantized_decode(size: str, batch: int, weights: str | None, cache_dtype: str | None) -> Timed:
    lm = models.with_random_weights(models.shapes_only(size, {"cache_dtype": cache_dtype}))
    return _decode((lm.quantize(weights) if weights else lm).model, batch)


def _decode(model: gpt2_jax.GPT2, batch: int, options: dict[str, Any] | None = None) -> Timed:
    prompts, key = arrays.ids((batch, PROMPT)), jax.random.key(0)
    sampling = gpt2_jax.Sampling(eos_token_id=(), **options or {})

    def run(steps: int) -> None:
        # The prefill gives the first token, and each step one more.
        out = gpt2_jax.generate(model, prompts, max_new_tokens=1 + steps, sampling=sampling, key=key)
        if out.lengths.min() != 1 + steps:
            raise RuntimeError(f"a row ended after {out.lengths.min()} tokens")

    return Timed(functools.partial(run, STEPS), STEPS, baseline=functools.partial(run, 0))


def text(streams: bool) -> Timed:
    words = [*(bytes([byte]) for byte in range(256)), *(b" %d" % number for number in range(10, 50011))]
    lm = gpt2_jax.LanguageModel(_model("124M"), gpt2_jax.Tokenizer({word: id for id, word in enumerate(words)}))
    call = functools.partial(lm.stream if streams else lm.generate, "a" * PROMPT, max_new_tokens=STEPS, eos_token_id=())
    return Timed((lambda: list(call())) if streams else call, STEPS)


def real_text(weights: str | None = None) -> Timed:
    lm = gpt2_jax.load("openai-community/gpt2")
    lm = lm.quantize(weights) if weights else lm
    return Timed(lambda: lm.generate(" the" * CPU_PROMPT, max_new_tokens=CPU_NEW, eos_token_id=()), CPU_NEW)


def score() -> Timed:
    model, tokens = _model("124M"), arrays.ids(SCORED)
    program = jax.jit(score_tokens).lower(model, tokens).compile()
    memory: Any = program.memory_analysis()
    facts = {"GB beside the weights": (memory.temp_size_in_bytes + memory.output_size_in_bytes) / 1e9}
    return Timed(lambda: jax.block_until_ready([program(model, tokens) for _ in range(4)]), 4, facts=facts)


def attention(case: Attention, backend: str, dtype: str = "bfloat16", window: int | None = None) -> Timed:
    op = functools.partial(pallas_kernels.attention, causal=case.causal, window=(window, None), backend=backend)
    scales = dict.fromkeys(("q_scale", "k_scale", "v_scale"), 0.9) if dtype.startswith("float8") else {}
    return arrays.attending(functools.partial(op, **scales), case, dtype)


def layer_norm(shape: tuple[int, int]) -> Timed:
    op = functools.partial(pallas_kernels.layer_norm, backend="pallas")
    return arrays.chained(op, *(arrays.normal(part, jnp.bfloat16) for part in (shape, shape[1:], shape[1:])))


def top_p(batch: int) -> Timed:
    return arrays.drawing(functools.partial(pallas_kernels.sample, top_p=0.9, backend="pallas"), batch)
