"""How likely the model finds a given text: token by token, or as perplexity."""

import dataclasses
import functools
import math
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jax.typing import ArrayLike

import pallas_kernels as ops
from gpt2_jax import devices
from gpt2_jax.inputs import check_ids, power_of_two, token_batch
from gpt2_jax.model import GPT2
from pallas_kernels.backend import Preferred, default_device

if TYPE_CHECKING:
    from gpt2_jax.tokenizer import Tokenizer

_NARROWEST_BATCH = 16
# A CPU gains nothing from larger batches, and its attention holds every [T, T] matrix of one.
_CPU_BATCH_TOKENS = 1024
_ACCELERATOR_BATCH_TOKENS = 16 * 1024


@dataclasses.dataclass(frozen=True)
class Score:
    """A text's ids, the natural log of each one's probability, and whether each was the model's likeliest."""

    tokens: list[int]
    logprobs: list[float]
    is_greedy: bool


class _Window(NamedTuple):
    """One row of a batch. Only its last `scored` tokens count: the rest are their context."""

    ids: np.ndarray
    scored: int


def score_tokens(
    model: GPT2, tokens: ArrayLike, lengths: ArrayLike | None = None, *, mesh: Mesh | None = None
) -> tuple[jax.Array, jax.Array]:
    """Scores tokens [B, T], right-padded to `lengths`, in one compiled program.

    Returns (float32 logprobs, is_greedy), both [B, T - 1]: column t is for token t + 1, given those before it.
    Padding gives 0 and True, so a row's `sum` and `all` need no mask. The devices of a `mesh` share the rows.
    """
    batch = token_batch(model.config, tokens, lengths)
    devices.check_divides(mesh, len(batch[0]))
    return _score_tokens(devices.put(model, mesh, devices.WHOLE), *devices.put(batch, mesh, devices.BY_ROWS), mesh)


@functools.partial(jax.jit, static_argnames="mesh")
def _score_tokens(model: GPT2, tokens: jax.Array, lengths: jax.Array, mesh: Mesh | None) -> tuple[jax.Array, jax.Array]:
    rows = devices.BY_ROWS
    return devices.on_each(_score_rows, mesh, (devices.WHOLE, rows, rows), rows)(model, tokens, lengths)


def _score_rows(model: GPT2, tokens: jax.Array, lengths: jax.Array) -> tuple[jax.Array, jax.Array]:
    # The last position has no target, but scoring it anyway is cheaper than copying the hidden states without it.
    logprobs, is_greedy = ops.token_logprobs(
        *(model.hidden_states(tokens, lengths), model.head, jnp.roll(tokens, -1, axis=1)),
        vocab_size=model.config.vocab_size,
        backend=Preferred(model.backend),
    )
    padding = jnp.arange(1, tokens.shape[1]) >= lengths[:, None]
    return jnp.where(padding, 0, logprobs[:, :-1]), padding | is_greedy[:, :-1]


def score(
    model: GPT2,
    tokenizer: "Tokenizer",
    text: str | Sequence[str],
    *,
    context: str | Sequence[str] = "",
    mesh: Mesh | None = None,
) -> Score | list[Score]:
    """Scores `text` as the continuation of `context`. The two are encoded separately, and no context means BOS.

    Lists give a list, and a string beside a list goes with each of its items. Where the two overflow the model's
    context, every token still sees at least half a context of what precedes it.
    """
    pairs = _paired(context, text)
    encoded = [(_context_ids(model, tokenizer, before), _encode(model, tokenizer, after)) for before, after in pairs]
    plans = [list(_trailing_windows(before, ids, model.config.n_positions)) for before, ids in encoded]
    results = iter(_run(model, [window for plan in plans for window in plan], mesh))
    scores = []
    for (_, ids), plan in zip(encoded, plans, strict=True):
        parts = [next(results) for _ in plan]
        logprobs = [logprob for part, _ in parts for logprob in part.tolist()]
        scores.append(Score(ids.tolist(), logprobs, all(is_greedy for _, is_greedy in parts)))
    return scores[0] if isinstance(text, str) and isinstance(context, str) else scores


def perplexity(
    model: GPT2, tokenizer: "Tokenizer", text: str, *, stride: int | None = None, mesh: Mesh | None = None
) -> float:
    """exp of the mean negative log-probability of the text's tokens, with no BOS added.

    Windows as long as the model's context start every `stride` tokens; None is that length. A window scores the tokens
    that none before it held, but never its own first.
    """
    size = model.config.n_positions
    stride = size if stride is None else stride
    if isinstance(stride, bool) or not isinstance(stride, int | np.integer) or not 1 <= stride <= size:
        raise ValueError(f"stride must be an integer from 1 to the context length, {size}, got {stride!r}")
    ids = _encode(model, tokenizer, text)
    if len(ids) < 2:
        raise ValueError(f"perplexity needs a text of at least 2 tokens, got {len(ids)}: pass a longer one")
    parts = [logprobs for logprobs, _ in _run(model, list(_strided_windows(ids, size, stride)), mesh)]
    return math.exp(-np.concatenate(parts).mean(dtype=np.float64))


def _paired(context: str | Sequence[str], text: str | Sequence[str]) -> list[tuple[str, str]]:
    for name, value in (("text", text), ("context", context)):
        if not isinstance(value, Sequence):
            raise ValueError(f"{name} must be a string or a list of strings, got {type(value).__name__}")
    if isinstance(text, str):
        text = [text] * (1 if isinstance(context, str) else len(context))
    if isinstance(context, str):
        context = [context] * len(text)
    if len(context) != len(text):
        raise ValueError(f"got {len(text)} texts and {len(context)} contexts: pass one context, or one for each text")
    return list(zip(context, text, strict=True))


def _encode(model: GPT2, tokenizer: "Tokenizer", text: str) -> np.ndarray:
    if not isinstance(text, str):
        raise ValueError(f"only strings can be scored, got {type(text).__name__}")
    ids = np.array(tokenizer.encode(text), np.int32)
    check_ids(model.config, ids)
    return ids


def _context_ids(model: GPT2, tokenizer: "Tokenizer", context: str) -> np.ndarray:
    if len(ids := _encode(model, tokenizer, context)):
        return ids
    bos = model.config.bos_token_id
    if bos is None or not 0 <= bos < model.config.vocab_size:
        raise ValueError(f"this model has no BOS token to start from (bos_token_id is {bos}): pass a context")
    return np.array([bos], np.int32)


def _trailing_windows(context: np.ndarray, text: np.ndarray, size: int) -> Iterator[_Window]:
    """Windows that score all of `text`, each filled with as much of what precedes it as fits."""
    ids, done = np.concatenate([context, text]), len(context)
    while done < len(ids):
        end = min(max(done + (size + 1) // 2, size), len(ids))
        yield _Window(ids[max(end - size, 0) : end], end - done)
        done = end


def _strided_windows(ids: np.ndarray, size: int, stride: int) -> Iterator[_Window]:
    done = 0
    for start in range(0, len(ids), stride):
        end = min(start + size, len(ids))
        if (scored := end - max(done, start + 1)) > 0:
            yield _Window(ids[start:end], scored)
        done = end


def _run(model: GPT2, windows: Sequence[_Window], mesh: Mesh | None) -> list[tuple[np.ndarray, bool]]:
    """For each window, in order: its scored tokens' logprobs, and whether all of them were the likeliest."""
    budget = _CPU_BATCH_TOKENS if default_device().platform == "cpu" else _ACCELERATOR_BATCH_TOKENS
    longest_first = sorted(range(len(windows)), key=lambda index: -len(windows[index].ids))
    model, count = devices.put(model, mesh, devices.WHOLE), devices.count(mesh)
    results, done = {}, 0
    while done < len(windows):
        # Both sides of a device's batch are powers of two, so that few shapes ever compile.
        longest = len(windows[longest_first[done]].ids)
        width = min(max(power_of_two(longest), _NARROWEST_BATCH), model.config.n_positions)
        rows = count * min(max(budget // width, 1), power_of_two(-(-len(windows) // count)))
        batch = longest_first[done : done + rows]
        tokens, lengths = np.zeros((rows, width), np.int32), np.zeros(rows, np.int32)
        for row, index in enumerate(batch):
            lengths[row] = len(windows[index].ids)
            tokens[row, : lengths[row]] = windows[index].ids
        logprobs, is_greedy = devices.to_host(score_tokens(model, tokens, lengths, mesh=mesh))
        for row, index in enumerate(batch):
            scored = slice(lengths[row] - 1 - windows[index].scored, lengths[row] - 1)
            results[index] = logprobs[row, scored].copy(), bool(is_greedy[row, scored].all())
        done += rows
    return [results[index] for index in range(len(windows))]
