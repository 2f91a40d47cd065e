"""Our side of each workload, through the public functions."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

import gpt2_jax
import pallas_kernels
from gpt2_jax.cli import models
from gpt2_jax.models import SIZES, abstract_model
from gpt2_jax.scoring import score_tokens
from gpt2_jax.tokenization import byte_tokenizer
from scripts.benchmarks import arrays
from scripts.benchmarks.attention_cases import Attention
from scripts.benchmarks.cases import CPU_NEW, CPU_PROMPT, PROMPT, SCORED, STEPS
from scripts.benchmarks.timing import Timed


def _model(size: str, backend: str = "auto") -> gpt2_jax.Model:
    return models.with_random_weights(abstract_model(SIZES[size], backend=backend)).model


def decode(size: str, batch: int, options: dict[str, Any] | None = None, backend: str = "auto") -> Timed:
    return decoding(_model(size, backend), batch, options)


def hooked_decode() -> Timed:
    steer = jax.tree_util.Partial(
        lambda vector, x, _: x + vector, arrays.normal((SIZES["124M"].hidden_size,), jnp.float32)
    )
    return decoding(gpt2_jax.with_hooks(_model("124M"), {"h.6": steer}), 1)


def bfloat16_decode(batch: int) -> Timed:
    return decoding(models.with_random_weights(abstract_model(SIZES["124M"], dtype="bfloat16")).model, batch)


def exact_gelu_decode() -> Timed:
    shapes = abstract_model(gpt2_jax.GPT2Config(activation_function="gelu"))
    return decoding(models.with_random_weights(shapes).model, 1)


def scanned_decode() -> Timed:
    """A caller's own greedy loop, with the model as an argument."""

    @functools.partial(jax.jit, static_argnames="steps")
    def loop(model: gpt2_jax.Model, prompts: jax.Array, steps: int) -> jax.Array:
        def step(carry: tuple[jax.Array, gpt2_jax.KVCache], _: None) -> tuple[Any, jax.Array]:
            token = carry[0].argmax(-1)
            return gpt2_jax.decode_step(model, token, carry[1]), token

        start = gpt2_jax.prefill(model, prompts, gpt2_jax.KVCache.create(model, 1, PROMPT + STEPS))
        return jax.lax.scan(step, start, length=steps)[0][0]

    model, prompts = _model("124M"), arrays.ids((1, PROMPT))
    run, baseline = (lambda n=steps: loop(model, prompts, n).block_until_ready() for steps in (STEPS, 0))
    return Timed(run, STEPS, baseline=baseline)


def op_by_op_decode(size: str, batch: int) -> Timed:
    """A hook that does nothing keeps a model off the persistent kernel."""
    return decoding(gpt2_jax.with_hooks(_model(size), {"embed": lambda x, _: x}), batch)


def quantized_decode(size: str, batch: int, weights: str | None, cache_dtype: str | None) -> Timed:
    lm = models.with_random_weights(abstract_model(SIZES[size], cache_dtype=cache_dtype))
    return decoding((lm.quantize(weights) if weights else lm).model, batch)


def decoding(model: gpt2_jax.Model, batch: int, options: dict[str, Any] | None = None) -> Timed:
    prompts, key = arrays.ids((batch, PROMPT)) % model.config.vocab_size, jax.random.key(0)
    sampling = gpt2_jax.Sampling(eos_token_id=(), **options or {})

    def run(steps: int) -> None:
        # The prefill gives the first token, and each step one more.
        out = gpt2_jax.generate(model, prompts, max_new_tokens=1 + steps, sampling=sampling, key=key)
        if out.lengths.min() != 1 + steps:
            raise RuntimeError(f"a row ended after {out.lengths.min()} tokens")

    return Timed(functools.partial(run, STEPS), STEPS, baseline=functools.partial(run, 0))


def language_model(size: str) -> gpt2_jax.LanguageModel:
    """With a tokenizer that has a word for each of GPT-2's ids."""
    words = [*(bytes([byte]) for byte in range(256)), *(b" %d" % number for number in range(10, 50011))]
    return gpt2_jax.LanguageModel(_model(size), byte_tokenizer({word: id for id, word in enumerate(words)}))


def real_text(name: str, weights: str | None = None) -> Timed:
    lm = gpt2_jax.load(name)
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
