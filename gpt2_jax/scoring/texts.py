"""Scoring texts, or their ids."""

import itertools
import numbers
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypedDict

import jax
import numpy as np
from jax.sharding import Mesh

from gpt2_jax.checks import check_integer, check_ordered
from gpt2_jax.models import Model
from gpt2_jax.models.inputs import check_ids
from gpt2_jax.scoring import windows
from gpt2_jax.scoring.arrays import Predictions
from gpt2_jax.scoring.results import Score
from gpt2_jax.tokenization import Tokenizer

type Text = str | Sequence[int] | np.ndarray | jax.Array  # a text, or its ids
type Texts = Text | Iterable[Text]

_BATCHES_AT_ONCE = 8  # of a stream of examples: enough to sort by length, and few enough for steady output


class ScoreOptions(TypedDict, total=False):
    """`score`'s, for `LanguageModel.score` to pass on."""

    bos: bool | None
    top_logprobs: int
    mesh: Mesh | None


class Example(NamedTuple):
    """A text, checked and encoded."""

    context: np.ndarray  # all the ids before it, the BOS included
    ids: np.ndarray
    text: str
    is_first: bool  # whether nothing but a BOS comes before it


def score(
    model: Model,
    tokenizer: Tokenizer,
    text: Texts,
    *,
    context: Texts | None = None,
    bos: bool | None = None,
    top_logprobs: int = 0,
    mesh: Mesh | None = None,
) -> Score | ValueError | list[Score | ValueError]:
    """Scores `text` as the continuation of `context`. The two are encoded separately.

    Many texts or contexts give a list, and a single one goes with each of the others. A bad text raises before any
    work, but one that comes from an iterator gives its ValueError in its place in the list.

    Args:
      bos: whether a BOS comes first. None puts one before a text with no context, and before a context only if the
        tokenizer puts one before every text.
      top_logprobs: how many of the likeliest ids to list for each token.
    """
    top_logprobs = check_integer("top_logprobs", top_logprobs, 0, model.config.vocab_size)
    if bos not in (None, True, False):
        raise ValueError(f"bos must be True, False or None, got {bos!r}")
    if context is None or (isinstance(context, list) and not context and _is_ids(text)):
        context = ""
    if _is_one(text) and _is_one(context):
        example = encode_example(model, tokenizer, text, context, bos)
        return _score_together(model, tokenizer, [example], top_logprobs, mesh)[0]
    examples: list[Example | ValueError] = []
    for index, pair in enumerate(_paired(text, context)):
        try:
            examples.append(encode_example(model, tokenizer, *pair, bos))
        except ValueError as error:
            examples.append(named := ValueError(f"at index {index}: {error}"))
            if not isinstance(text, Iterator):
                raise named from None
    return _score_together(model, tokenizer, examples, top_logprobs, mesh)


def encode_example(
    model: Model, tokenizer: Tokenizer, text: Any, context: Any = "", bos: bool | None = None
) -> Example:
    """The context is encoded as a prompt is, and the text as what follows it. Ids are taken as they are."""
    if isinstance(context, str):
        before = tokenizer.encode(context) if bos is False else tokenizer.encode_prompt(context)
    else:
        before = _checked_ids(model, context, "a context").tolist()
    if bos or (bos is None and not before):
        first = _bos(model, tokenizer)
        before = before if before[:1] == [first] else [first, *before]
    if isinstance(text, str):
        ids = np.array(tokenizer.encode(text, continuation=len(context) > 0), np.int32)
    else:
        text = tokenizer.decode(ids := _checked_ids(model, text, "a text"))
    check_ids(model.config, np.array([*before, *ids.tolist()]))
    return Example(np.array(before, np.int32), ids, text, not len(context) or tokenizer.special_ids.issuperset(before))


def score_examples(
    model: Model, tokenizer: Tokenizer, examples: Iterable[Example | ValueError]
) -> Iterator[Score | ValueError]:
    """Scores any number of examples in order, holding only a few batches of them. An error is passed on."""
    held: list[Example | ValueError] = []
    size, context = 0, np.empty(0, np.int32)
    for example in examples:
        held.append(example)
        size += 1
        if isinstance(example, Example):
            size += len(example.ids) + (0 if np.array_equal(example.context, context) else len(example.context))
            context = example.context
        if size >= _BATCHES_AT_ONCE * windows.batch_tokens():
            yield from _score_together(model, tokenizer, held, 0, None)
            held, size = [], 0
    yield from _score_together(model, tokenizer, held, 0, None)


def perplexity(
    model: Model,
    tokenizer: Tokenizer,
    text: Iterable[str],
    *,
    stride: int | None = None,
    mesh: Mesh | None = None,
    on_progress: Callable[[np.ndarray], None] | None = None,
) -> float | list[float]:
    """exp of the mean negative log-probability of a text's tokens, or infinity if no float is that large.

    A list of texts gives a list. An iterator, such as an open file, is one text in consecutive parts. A text gets a
    BOS only if the tokenizer adds one.

    Args:
      stride: windows as long as the model's context start this many tokens apart. None is that length.
      on_progress: called with the ids that each window has scored.
    """
    size = model.config.max_position_embeddings
    stride = size if stride is None else check_integer("stride", stride, 1, size)
    is_one = isinstance(text, str | Iterator)
    texts: list[Any] = [text] if is_one else list(check_ordered("text", text))

    def windows_of(number: int) -> Iterator[windows.Window]:
        parts = texts[number] if isinstance(texts[number], Iterator) else [texts[number]]
        pieces, start = tokenizer.encode_pieces(parts), tokenizer.prompt_start
        first = next(pieces, np.empty(0, np.int32))
        if first[: len(start)].tolist() != start:
            first = np.concatenate([np.array(start, np.int32), first])
        cut = windows.strided_windows(itertools.chain([first], pieces), size, stride)
        if (window := next(cut, None)) is None:
            place = "" if is_one else f" at index {number}"
            raise ValueError(
                f"perplexity needs a text of at least 2 tokens, got {len(first)}{place}: pass a longer one"
            )
        return (window._replace(number=number) for window in itertools.chain([window], cut))

    every = itertools.chain.from_iterable(map(windows_of, range(len(texts))))
    totals, counts = np.zeros((2, len(texts)))
    for window, total in windows.sum_logprobs(model, every if is_one else windows.longest_first(every), mesh):
        totals[window.number] += total
        counts[window.number] += window.scored
        if on_progress:
            on_progress(window.ids[-window.scored :])
    with np.errstate(over="ignore"):
        perplexities = np.exp(-totals / counts).tolist()
    return perplexities[0] if is_one else perplexities


def _is_ids(value: Any) -> bool:
    if isinstance(value, list | tuple | range):
        return len(value) > 0 and isinstance(value[0], numbers.Number | np.generic) and not isinstance(value[0], str)
    return getattr(value, "ndim", None) == 1 and np.asarray(value).dtype.kind in "iu"


def _is_one(value: Any) -> bool:
    return isinstance(value, str) or _is_ids(value)


def _paired(text: Texts, context: Texts) -> list[tuple[Any, Any]]:
    texts = [text] if _is_one(text) else list(check_ordered("text", text))
    contexts = [context] * len(texts) if _is_one(context) else list(check_ordered("context", context))
    texts *= len(contexts) if _is_one(text) else 1
    if len(contexts) != len(texts):
        raise ValueError(f"got {len(texts)} texts and {len(contexts)} contexts: pass one context, or one for each text")
    return [(one, "" if before is None else before) for one, before in zip(texts, contexts, strict=True)]


def _checked_ids(model: Model, value: Any, name: str) -> np.ndarray:
    ids = np.asarray(value)
    if ids.ndim != 1 or (ids.size and ids.dtype.kind not in "iu"):
        raise ValueError(f"{name} must be a string or a list of token ids, got {value!r:.60}")
    check_ids(model.config, ids)
    return ids.astype(np.int32)


def _bos(model: Model, tokenizer: Tokenizer) -> int:
    for id in (*tokenizer.prompt_start[:1], tokenizer.bos_token_id, model.config.bos_token_id):
        if id is not None and 0 <= id < model.config.vocab_size:
            return id
    raise ValueError("this model has no BOS token to start from: pass a context, or bos=False")


def _score_together(
    model: Model, tokenizer: Tokenizer, examples: Sequence[Example | ValueError], top: int, mesh: Mesh | None
) -> list[Score | ValueError]:
    size = model.config.max_position_embeddings
    by_example: list[list[windows.Window]] = []
    for example in examples:
        if isinstance(example, ValueError) or not len(example.ids):
            by_example.append([])
        else:  # With nothing before the text, its first token is the context of the others.
            pair = (example.context, example.ids) if len(example.context) else np.split(example.ids, [1])
            by_example.append(list(windows.trailing_windows(pair[0], pair[1], size)))
    sets = _boundary_sets(model, tokenizer)
    found = iter(windows.predict_windows(model, list(itertools.chain(*by_example)), sets, top, mesh))
    return [
        example if isinstance(example, ValueError) else _as_score(tokenizer, example, [next(found) for _ in own], top)
        for example, own in zip(examples, by_example, strict=True)
    ]


def _boundary_sets(model: Model, tokenizer: Tokenizer) -> np.ndarray:
    """Bool [2, vocab_size]: the tokens that show that a word has ended, and those that may start a text's first word
    if that has no space before it. The end of the text is in both."""
    size, spaced = model.config.vocab_size, tokenizer.starts_with_space
    sets = np.zeros((2, size), bool)
    sets[:, : len(spaced)] = spaced[:size], ~spaced[:size]
    sets[:, [id for id in (tokenizer.eos_token_id, *model.config.eos_token_ids) if id is not None and id < size]] = True
    return sets


def _as_score(tokenizer: Tokenizer, example: Example, parts: list[Predictions], top: int) -> Score:
    ids, text = example.ids.tolist(), example.text
    if not parts:
        return Score([], [], True, text, [], [], [], [] if top else None, [0.0])
    # Each window has a prediction after its last token, which the next window makes again.
    given = int(not len(example.context))
    found = Predictions(
        *(
            np.concatenate([np.zeros_like(arrays[0][:given]), *(array[:-1] for array in arrays[:-1]), arrays[-1]])
            for arrays in zip(*parts, strict=True)
        )
    )
    ends_a_word, starts_the_text = found.set_logprobs.T
    is_open = not tokenizer.token_bytes(ids[-1])[-1:].isspace()
    at_boundary = np.append(tokenizer.starts_with_space[example.ids], is_open)
    boundaries = np.where(at_boundary & np.isfinite(ends_a_word), ends_a_word, 0)  # The set may be empty.
    if example.is_first and not at_boundary[0]:
        boundaries[0] = starts_the_text[0]
    likeliest = map(dict, map(zip, found.top_ids[given:-1].tolist(), found.top_logprobs[given:-1].tolist()))
    return Score(
        tokens=ids,
        logprobs=found.logprobs[:-1].tolist(),
        is_greedy=bool((found.ranks[:-1] <= 1).all()),
        text=text,
        offsets=tokenizer.offsets(ids, text),
        entropies=found.entropies[:-1].tolist(),
        ranks=found.ranks[:-1].tolist(),
        top_logprobs=[{}] * given + list(likeliest) if top else None,
        boundary_logprobs=boundaries.tolist(),
    )
