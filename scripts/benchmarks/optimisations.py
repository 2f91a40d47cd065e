"""What each optimisation is worth: one row of a model, from plain jax.numpy with no cache to quantised weights.

Each stage keeps those before it, and is reached by the product's own switches.
"""

import jax

import gpt2_jax
from gpt2_jax.cli import models
from gpt2_jax.models import SIZES, abstract_model
from scripts.benchmarks import arrays, ours
from scripts.benchmarks.cases import PEER_SLOTS, PREFILLED, STAGES
from scripts.benchmarks.timing import Timed

_CALLS = 20


def _model(size: str, stage: str) -> gpt2_jax.Model:
    reached = STAGES[: STAGES.index(stage) + 1]
    shapes = abstract_model(SIZES[size], backend="auto" if "each op's kernel" in reached else "reference")
    lm = models.with_random_weights(shapes)
    if stage.startswith("int"):
        return lm.quantize(stage.removesuffix(" weights")).model
    # A hook that does nothing turns off the persistent kernel, and any fusion across its site.
    sites = [] if "the persistent kernel" in reached else ["embed"]
    if "fusion" not in reached:
        sites += [f"h.{n}.{site}" for n in range(len(shapes.h)) for site in ("attn.out", "mlp.hidden", "mlp.out")]
    return gpt2_jax.with_hooks(lm.model, dict.fromkeys(sites, lambda x, _: x))


def decode(size: str, stage: str) -> Timed:
    """With no cache, a step reads its whole row again, which is of the mean length."""
    model = _model(size, stage)
    return _reading(model, PEER_SLOTS) if stage == STAGES[0] else ours.decoding(model, 1)


def prefill(size: str, stage: str) -> Timed:
    return _reading(_model(size, stage), PREFILLED, cached=stage != STAGES[0])


def _reading(model: gpt2_jax.Model, length: int, cached: bool = False) -> Timed:
    """Times reading a row, as far as its next token."""

    def read(state: tuple[jax.Array, object], model: gpt2_jax.Model) -> tuple[jax.Array, object]:
        tokens, cache = state
        if cached:
            out = gpt2_jax.generate(model, tokens, max_new_tokens=1)
            token, cache = out.tokens[:, 0], out.cache
        else:
            token = model.logits(model.hidden_states(tokens)[:, -1]).argmax(-1)
        return tokens.at[:, 0].set(token), cache

    tokens = arrays.ids((1, length)) % model.config.vocab_size
    return arrays.chained(read, jax.jit(read)((tokens, None), model), model, calls=_CALLS)
