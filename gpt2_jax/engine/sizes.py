"""The few shapes that the engine's programs come in, and how much work goes into a launch."""

import dataclasses
from collections.abc import Iterator
from typing import NamedTuple

from gpt2_jax import devices
from gpt2_jax.cache import bytes_per_token
from gpt2_jax.engine.scheduler import Pages, Scheduler
from gpt2_jax.models import Model, parameters
from gpt2_jax.quantize.quality import size


class Chunk(NamedTuple):
    """The shape of a prefill."""

    rows: int  # a page each
    width: int  # the most tokens in a row


class _Tuning(NamedTuple):
    page_size: int
    rows: tuple[int, ...]  # of a decode launch
    prefill_rows: tuple[int, ...]  # the pages in a prefill chunk
    tails: Chunk | None  # for many pages with few tokens each, such as questions after a shared prefix
    steps: tuple[int, int, int]  # in a launch of one row, of up to 32, and of more
    together: dict[str, tuple[int, ...]]  # the rows of programs that are compiled side by side, once one is needed
    first_pool_bytes: int
    pool_growth: int


# A CPU pays for each padded row, and has slow steps. A GPU's launch must outlast the host's work for the next one.
# A CPU's first pool holds GPT-2's whole context, since each size of pool has programs of its own.
_TUNING = {
    "cpu": _Tuning(16, (1, 4, 16, 32), (2, 8, 32), None, (4, 4, 4), {}, 72 * 2**20, 4),
    "accelerator": _Tuning(
        page_size=64,
        rows=(1, 8, 32, 64, 128, 256, 384, 512, 768, 1024),
        prefill_rows=(2, 16, 64, 128),
        tails=Chunk(64, 16),
        steps=(256, 32, 16),
        together={"prefill": (2, 16), "decode": (8, 32)},
        first_pool_bytes=1280 * 2**20,
        pool_growth=8,
    ),
}
_CPU_POOL_BYTES = 320 * 2**20
# A lone row's long launch is kept to this if its text is awaited, or if its model is larger and so its steps are slow.
_SHORT_LAUNCH, _SMALL_MODEL_BYTES = 64, 400 * 2**20
_NARROWEST_TABLE, _TABLE_GROWTH = 1024, 16  # in tokens
_CHUNKS_A_LAUNCH = 2


@dataclasses.dataclass(frozen=True)
class Sizes:
    """Each tuple lists the sizes that something is padded to, the smallest first."""

    page_size: int
    rows: tuple[int, ...]
    prefill_rows: tuple[int, ...]
    tails: Chunk | None
    tables: tuple[int, ...]  # the pages that a row may have
    pools: tuple[int, ...]  # the pages that the pool grows through
    steps: tuple[int, int, int]
    cache_tokens: int

    @classmethod
    def choose(cls, model: Model, max_batch_size: int | None, cache_tokens: int | None) -> "Sizes":
        platform, context, each = devices.platform(), model.config.max_position_embeddings, bytes_per_token(model)
        page, rows, prefill_rows, tails, steps, _, first_pool_bytes, pool_growth = _TUNING[platform]
        most_rows, weights = max_batch_size or rows[-1], size(parameters(model))
        if weights > _SMALL_MODEL_BYTES:
            steps = min(steps[0], _SHORT_LAUNCH), *steps[1:]
        if cache_tokens is None:  # What is left over holds activations, and the pool's last size while it grows.
            spare = max(devices.memory_bytes() - weights, _CPU_POOL_BYTES) // each
            wanted = max(_CPU_POOL_BYTES // each, min(context, spare // 4)) if platform == "cpu" else spare * 2 // 5
            cache_tokens = min(wanted, most_rows * context)
        most_pages = -(-cache_tokens // page)
        tables = _growing(_NARROWEST_TABLE // page, _TABLE_GROWTH, min(-(-context // page), most_pages))
        pools = _growing(max(first_pool_bytes // each // page, 16), pool_growth, most_pages)
        rows = *(n for n in rows if n < most_rows), most_rows
        return cls(page, rows, prefill_rows, tails, tables, pools, steps, cache_tokens)

    def most_steps(self, rows: int) -> int:
        return self.steps[(rows > 1) + (rows > 32)]

    @property
    def chunks(self) -> list[Chunk]:
        return [Chunk(rows, self.page_size) for rows in self.prefill_rows] + ([self.tails] if self.tails else [])

    def in_chunks(self, pages: Pages) -> Iterator[tuple[Pages, Chunk]]:
        """Cuts up a launch's prefill, in the order that it is to run."""
        tails: list[tuple[Pages, Chunk]] = []
        if chunk := self.tails:
            short = [(one, start) for one, start in pages if len(one.ids) - 1 - start <= chunk.width]
            tails = [(short[at : at + chunk.rows], chunk) for at in range(0, len(short) - chunk.rows // 2, chunk.rows)]
            taken = {page for part, _ in tails for page in part}
            pages = [page for page in pages if page not in taken] if taken else pages
        while pages:
            rows = padded(self.prefill_rows, -(-len(pages) // 2))  # Two chunks cost less than one far too large.
            yield pages[:rows], Chunk(rows, self.page_size)
            pages = pages[rows:]
        yield from tails  # No other page attends to one that is not full, so these may go last.

    def compiled_with(self, kind: str, rows: int) -> list[int]:
        """The rows of the other programs of this kind that are worth compiling at the same time."""
        group = _TUNING[devices.platform()].together.get(kind, ())
        sizes = self.prefill_rows if kind == "prefill" else self.rows
        return [other for other in sizes if other != rows and {rows, other} <= {*group}]

    def launch(self, scheduler: Scheduler) -> tuple[int, int]:
        """The decode steps, and the pages of prefill, that the next launch may have."""
        count = len(scheduler.running) + len(scheduler.waiting)
        steps = self.most_steps(count)
        if count <= 8:  # With few neighbours to slow, a stream gets its first token at once, and on a CPU every token.
            for one in (*scheduler.running, *scheduler.waiting):
                if one.streams and (devices.platform() == "cpu" or not one.generated + one.queued):
                    steps = 1
                elif one.streams or one.settings.longest_stop:
                    steps = min(steps, _SHORT_LAUNCH)
        if devices.platform() == "cpu" and scheduler.running and not any(one.unscheduled for one in scheduler.running):
            return steps, 0  # Its pool is small. Once these are read and free their pages, a whole batch can join.
        return steps, self.prefill_rows[-1] * _CHUNKS_A_LAUNCH


def padded(sizes: tuple[int, ...], needed: int) -> int:
    """The smallest that holds `needed`, or else the largest."""
    return next((size for size in sizes if size >= needed), sizes[-1])


def _growing(first: int, factor: int, last: int) -> tuple[int, ...]:
    """A size close to the last would save little, and would have programs of its own."""
    return (first, *_growing(first * factor, factor, last)) if 2 * first <= last else (last,)
