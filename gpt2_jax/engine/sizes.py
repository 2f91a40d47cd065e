"""The few shapes that the engine's programs come in, and how much work goes into a launch."""

import dataclasses
from collections.abc import Iterator
from typing import NamedTuple

from gpt2_jax import description, devices
from gpt2_jax.cache import bytes_per_token
from gpt2_jax.engine.batch import SAMPLE, need_of
from gpt2_jax.engine.scheduler import Pages, Scheduler
from gpt2_jax.engine.sequence import Sequence
from gpt2_jax.models import Model, parameters
from gpt2_jax.quantize.quality import size
from pallas_kernels.common.backend import on_hopper


class Chunk(NamedTuple):
    """The shape of a prefill."""

    rows: int  # a page each
    width: int  # the most tokens in a row
    chooses: bool = False  # whether it can also choose a first token


class _Tuning(NamedTuple):
    page_size: int
    rows: tuple[int, ...]  # of a decode launch
    prefill_rows: tuple[int, ...]  # the pages in a prefill chunk
    choosing_rows: int  # the most in a chunk that can choose a first token
    tails: Chunk | None  # for many pages with few tokens each, such as questions after a shared prefix
    steps: tuple[int, int, int]  # in a launch of one row, of up to 32, and of more
    together: tuple[int, ...]  # the rows of decode programs that are compiled side by side, once one is needed
    first_pool_bytes: int
    pool_growth: int


# A CPU pays for each padded row, and has slow steps. A GPU's launch must outlast the host's work for the next one.
# Its chunk of one page compiles soonest, since XLA does the matmuls.
# A CPU's first pool holds GPT-2's whole context, since each size of pool has programs of its own.
_TUNING = {
    "cpu": _Tuning(16, (1, 4, 16, 32), (2, 8, 32), 0, None, (4, 4, 4), (), 72 * 2**20, 4),
    "accelerator": _Tuning(
        page_size=64,
        rows=(1, 8, 32, 64, 128, 256, 384, 512, 768, 1024),
        prefill_rows=(1, 16, 64, 128),
        choosing_rows=16,
        tails=Chunk(64, 16),
        steps=(256, 32, 16),
        together=(8, 32),
        first_pool_bytes=1280 * 2**20,
        pool_growth=8,
    ),
}
_CPU_POOL_BYTES = 320 * 2**20
# A lone row's long launch is kept to this if its text is awaited, or if its model is larger and so its steps are slow.
_SHORT_LAUNCH, _SMALL_MODEL_BYTES = 64, 400 * 2**20
_FEW_PAGES = 4  # another size of chunk for a larger model, whose padding costs more than a program does
_NARROWEST_TABLE, _TABLE_GROWTH = 1024, 16  # in tokens
_CHUNKS_A_LAUNCH = 2


@dataclasses.dataclass(frozen=True)
class Sizes:
    """Each tuple lists the sizes that something is padded to, the smallest first."""

    page_size: int
    rows: tuple[int, ...]
    prefill_rows: tuple[int, ...]
    choosing_rows: int
    tails: Chunk | None
    tables: tuple[int, ...]  # the pages that a row may have
    pools: tuple[int, ...]  # the pages that the pool grows through
    steps: tuple[int, int, int]
    cache_tokens: int

    @classmethod
    def choose(cls, model: Model, max_batch_size: int | None, cache_tokens: int | None) -> "Sizes":
        platform, context, each = devices.platform(), model.config.max_position_embeddings, bytes_per_token(model)
        page, rows, prefill_rows, choosing_rows, tails, steps, _, first_pool_bytes, pool_growth = _TUNING[platform]
        most_rows, weights = max_batch_size or rows[-1], size(parameters(model))
        if weights > _SMALL_MODEL_BYTES:
            steps = min(steps[0], _SHORT_LAUNCH), *steps[1:]
        if weights > _SMALL_MODEL_BYTES and platform != "cpu":
            prefill_rows = tuple(sorted({*prefill_rows, _FEW_PAGES}))
        if cache_tokens is None:  # What is left over holds activations, and the pool's last size while it grows.
            spare = max(devices.memory_bytes() - weights, _CPU_POOL_BYTES) // each
            wanted = max(_CPU_POOL_BYTES // each, min(context, spare // 4)) if platform == "cpu" else spare * 2 // 5
            cache_tokens = min(wanted, most_rows * context)
        most_pages = -(-cache_tokens // page)
        tables = _growing(_NARROWEST_TABLE // page, _TABLE_GROWTH, min(-(-context // page), most_pages))
        pools = _growing(max(first_pool_bytes // each // page, 16), pool_growth, most_pages)
        # Past the persistent kernel's limit, op by op is slower until the next size is nearly full.
        limit = description.most_rows(model.config) if on_hopper() else 0
        rows = *sorted({n for n in (*rows, limit) if 0 < n < most_rows}), most_rows
        return cls(page, rows, prefill_rows, choosing_rows, tails, tables, pools, steps, cache_tokens)

    def most_steps(self, rows: int) -> int:
        return self.steps[(rows > 1) + (rows > 32)]

    @property
    def chunks(self) -> list[Chunk]:
        return [*map(self._chunk, self.prefill_rows), *([self.tails] if self.tails else [])]

    def _chunk(self, rows: int) -> Chunk:
        return Chunk(rows, self.page_size, rows <= self.choosing_rows)

    def in_chunks(self, pages: Pages) -> Iterator[tuple[Pages, Chunk]]:
        """Cuts up a launch's prefill, in the order that it is to run."""
        tails: list[tuple[Pages, Chunk]] = []
        if chunk := self.tails:
            short = [(one, start) for one, start in pages if len(one.ids) - 1 - start <= chunk.width]
            tails = [(short[at : at + chunk.rows], chunk) for at in range(0, len(short) - chunk.rows // 2, chunk.rows)]
            taken = {page for part, _ in tails for page in part}
            pages = [page for page in pages if page not in taken] if taken else pages
        while pages:
            # Two chunks cost less than one far too large, unless they are of a page each.
            rows = padded(self.prefill_rows, -(-len(pages) // 2) if len(pages) > 2 else len(pages))
            yield pages[:rows], self._chunk(rows)
            pages = pages[rows:]
        yield from tails  # No other page attends to one that is not full, so these may go last.

    def starts_in_prefill(self, one: Sequence) -> bool:
        """Whether its first token comes from prefill's logits, if it is alone. That waits for no model's step."""
        fits = len(one.ids) <= 2 * self.choosing_rows * self.page_size
        return fits and not one.generated + one.queued and need_of(one.settings) <= SAMPLE

    def compiled_with(self, rows: int) -> list[int]:
        """The rows of the other decode programs that are worth compiling at the same time."""
        group = _TUNING[devices.platform()].together
        return [other for other in self.rows if other != rows and {rows, other} <= {*group}]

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
        if count == 1 and self.starts_in_prefill(*scheduler.running, *scheduler.waiting):
            steps = 1
        if devices.platform() == "cpu" and scheduler.running and not any(one.unscheduled for one in scheduler.running):
            return steps, 0  # Its pool is small. Once these are read and free their pages, a whole batch can join.
        return steps, self.prefill_rows[-1] * _CHUNKS_A_LAUNCH


def padded(sizes: tuple[int, ...], needed: int) -> int:
    """The smallest that holds `needed`, or else the largest."""
    return next((size for size in sizes if size >= needed), sizes[-1])


def _growing(first: int, factor: int, last: int) -> tuple[int, ...]:
    """A size close to the last would save little, and would have programs of its own."""
    return (first, *_growing(first * factor, factor, last)) if 2 * first <= last else (last,)
