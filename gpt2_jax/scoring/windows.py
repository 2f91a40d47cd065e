"""From ids of any length to windows that fit the model's context, and from windows to batches."""

import collections
import itertools
import operator
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh

from gpt2_jax import devices
from gpt2_jax.models import Model, not_finite
from gpt2_jax.models.inputs import power_of_two
from gpt2_jax.scoring.arrays import Predictions, predict, predict_after, read_prefixes, score_tokens

_NARROWEST_BATCH = 16
_SHORTEST_SHARED_CONTEXT = 32  # Reading a shorter one again costs less than one more pass over the weights.
_SHARED_KEYS = 16  # The rows after shared contexts attend to at most this many batches' worth of keys.


class Window(NamedTuple):
    """One row of a batch. Only its last `scored` tokens count: the rest are their context."""

    ids: np.ndarray
    scored: int
    number: int = 0  # for the caller to know it by


def batch_tokens() -> int:
    """A CPU gains nothing from larger batches, and its attention holds every [T, T] matrix of one."""
    return 1024 if devices.platform() == "cpu" else 16 * 1024


def trailing_windows(context: np.ndarray, text: np.ndarray, size: int) -> Iterator[Window]:
    """One or more windows that score all of `text`, each filled with as much of what precedes it as fits."""
    ids, done = np.concatenate([context, text]), len(context)
    while True:
        end = min(max(done + (size + 1) // 2, size), len(ids))
        yield Window(ids[max(end - size, 0) : end], end - done)
        if (done := end) == len(ids):
            return


def strided_windows(pieces: Iterable[np.ndarray], size: int, stride: int) -> Iterator[Window]:
    """Windows that start every `stride` ids. Each scores the ids that none before it held, but never its own first."""
    ids, unscored = np.empty(0, np.int32), 1
    for piece in pieces:
        ids = np.concatenate([ids, piece])
        while len(ids) >= size:
            yield Window(ids[:size], size - unscored)
            ids, unscored = ids[stride:], max(size - stride, 1)
    if len(ids) > unscored:
        yield Window(ids, len(ids) - unscored)


def longest_first(windows: Iterable[Window]) -> list[Window]:
    return sorted(windows, key=lambda window: -len(window.ids))


def sum_logprobs(model: Model, windows: Iterable[Window], mesh: Mesh | None) -> Iterator[tuple[Window, float]]:
    """Each window with the sum over its scored tokens. The windows come longest first, and are read lazily."""
    placed = devices.put(model, mesh, devices.REPLICATED)
    for batch, tokens, lengths in _batches(model, windows, mesh):
        logprobs, _ = devices.to_host(score_tokens(placed, tokens, lengths, mesh=mesh))
        for window, row, length in zip(batch, logprobs, lengths, strict=False):
            if not np.isfinite(total := row[length - 1 - window.scored : length - 1].sum(dtype=np.float64)):
                raise not_finite(model)
            yield window, float(total)


def predict_windows(
    model: Model, windows: Sequence[Window], sets: np.ndarray, top: int, mesh: Mesh | None
) -> list[Predictions]:
    """For each window, the predictions before each of its scored tokens, and one more after the last."""
    by_prefix = collections.defaultdict(list)
    for number, (ids, scored, _) in enumerate(windows):
        # The context's last token stays with the text, since it gives the first prediction.
        prefix = ids[: -scored - 1]
        is_long = len(prefix) >= _SHORTEST_SHARED_CONTEXT and mesh is None
        by_prefix[prefix.tobytes() if is_long else None].append(Window(ids, scored, number))
    alone = by_prefix.pop(None, []) + [group[0] for group in by_prefix.values() if len(group) == 1]
    groups = [group for group in by_prefix.values() if len(group) > 1]

    found = {}
    runs = _run_alone(model, alone, sets, top, mesh), _run_after_prefixes(model, groups, sets, top)
    for batch, on_device in itertools.chain(*runs):
        predictions = devices.to_host(on_device)
        if not np.isfinite(predictions.logprobs + predictions.entropies).all():
            raise not_finite(model)
        for row, (ids, scored, number) in enumerate(batch):
            own = operator.itemgetter((row, slice(len(ids) - scored - 1, len(ids))))
            found[number] = Predictions(*(array.copy() for array in map(own, predictions)))
    return [found[number] for number in range(len(windows))]


def _run_alone(
    model: Model, windows: list[Window], sets: np.ndarray, top: int, mesh: Mesh | None
) -> Iterator[tuple[list[Window], Predictions]]:
    model, sets = devices.put((model, sets), mesh, devices.REPLICATED)
    for batch, tokens, lengths in _batches(model, longest_first(windows), mesh):
        starts = _padded([len(window.ids) - window.scored - 1 for window in batch], len(tokens))
        rows = devices.put((tokens, lengths, starts), mesh, devices.BATCH_SHARDED)
        yield batch, predict(model, sets, *rows, top, mesh)


def _run_after_prefixes(
    model: Model, groups: list[list[Window]], sets: np.ndarray, top: int
) -> Iterator[tuple[list[Window], Predictions]]:
    """The windows of a group have the same context, which is read once."""
    contexts = (Window(group[0].ids[: -group[0].scored - 1], 0, number) for number, group in enumerate(groups))
    for read, tokens, lengths in _batches(model, longest_first(contexts), None):
        prefixes, keys = read_prefixes(model, tokens, lengths), tokens.shape[1]
        rows = {window.number: (row, window) for row, context in enumerate(read) for window in groups[context.number]}
        endings = (window._replace(ids=window.ids[-window.scored - 1 :]) for _, window in rows.values())
        for batch, tokens, lengths in _batches(model, longest_first(endings), None, keys // _SHARED_KEYS):
            which = _padded([rows[window.number][0] for window in batch], len(tokens))
            yield batch, predict_after(model, jax.device_put(sets), prefixes, which, tokens, lengths, top)


def _batches(
    model: Model, windows: Iterable[Window], mesh: Mesh | None, least_cost: int = 0
) -> Iterator[tuple[list[Window], np.ndarray, np.ndarray]]:
    """Windows that come longest first, with their tokens [B, T] and lengths [B]. A row counts as T tokens of the
    batch, or as `least_cost` if that is more."""
    windows, count, seen = iter(windows), devices.count(mesh), 0
    for longest in windows:
        # Both sides of a device's batch are powers of two, so that few shapes ever compile.
        width = min(max(power_of_two(len(longest.ids)), _NARROWEST_BATCH), model.config.max_position_embeddings)
        most_rows = max(batch_tokens() // max(width, least_cost), 1)
        batch = [longest, *itertools.islice(windows, count * most_rows - 1)]
        seen += len(batch)
        tokens = np.zeros((count * min(most_rows, power_of_two(-(-seen // count))), width), np.int32)
        for row, window in enumerate(batch):
            tokens[row, : len(window.ids)] = window.ids
        yield batch, tokens, _padded([len(window.ids) for window in batch], len(tokens))


def _padded(values: list[int], size: int) -> np.ndarray:
    return np.array(values + [0] * (size - len(values)), np.int32)
