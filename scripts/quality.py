"""How far the default dtype and kernels are from float32, and the perplexity of a text.

usage: python -m scripts.quality TEXT_FILE [--model NAME]
"""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import typer

import gpt2_jax

_ROWS = 4


def main(text_file: Path, model: str = "openai-community/gpt2") -> None:
    text, lm = text_file.read_text(encoding="utf-8"), gpt2_jax.load(model)
    length = lm.config.n_positions
    # Hugging Face's recipe joins the rows of its copy of WikiText, in which a blank line is empty.
    joined = "\n\n".join(line if line.strip() else "" for line in text.splitlines(keepends=True))
    for stride in (length, length // 2):
        print(f"perplexity at stride {stride}: {lm.perplexity(joined, stride=stride):.3f}")

    tokens = np.array(lm.tokenizer.encode(text)[: _ROWS * length]).reshape(_ROWS, length)
    forward = jax.jit(gpt2_jax.GPT2.__call__)
    truth = forward(gpt2_jax.load(model, dtype="float32", backend="reference").model, tokens)
    _report("prefill", forward(lm.model, tokens), truth)
    # Inside a caller's jit, a step goes op by op, as that of a large batch does.
    _report(f"decode_step inside jit, batch {_ROWS}", jax.jit(_scan_through)(lm.model, tokens), truth)
    _report(f"decode_step, batch {_ROWS}", _step_through(lm.model, tokens), truth)
    _report("decode_step, batch 1", _step_through(lm.model, tokens[:1]), truth[:1])


def _step_through(model: gpt2_jax.GPT2, tokens: np.ndarray) -> jax.Array:
    cache, steps = gpt2_jax.KVCache.create(model, len(tokens)), []
    for token in tokens.T:
        logits, cache = gpt2_jax.decode_step(model, token, cache, donate=True)
        steps.append(np.asarray(logits))
    return jnp.asarray(np.stack(steps, axis=1))


def _scan_through(model: gpt2_jax.GPT2, tokens: jax.Array) -> jax.Array:
    cache = gpt2_jax.KVCache.create(model, len(tokens))
    _, logits = jax.lax.scan(lambda cache, token: gpt2_jax.decode_step(model, token, cache)[::-1], cache, tokens.T)
    return logits.swapaxes(0, 1)


def _report(name: str, logits: jax.Array, truth: jax.Array) -> None:
    ours, exact = jax.nn.log_softmax(logits), jax.nn.log_softmax(truth)
    divergence, agreement = (jnp.exp(exact) * (exact - ours)).sum(-1), ours.argmax(-1) == exact.argmax(-1)
    print(f"{name}: mean KL {divergence.mean():.2e}, same top token {agreement.mean():.2%}")


if __name__ == "__main__":
    typer.run(main)
