"""How a step's work is cut into tasks, and a task's weights into the slots of a ring. It is tuned on an H100."""

import dataclasses
import functools
from typing import NamedTuple

from jax.experimental import pallas as pl

from pallas_kernels.ops.decode_step.weights import Block

STEP = 128  # the columns that a warpgroup multiplies at a time
SLOT_BYTES = 8 * (2048 + 64)  # 8 rows of 1,024 floats and their padding, or 64 keys and values of dim 64
_DEEPEST = 1024  # columns in a slot
_KEPT_BYTES = 20 * 2**20
# By a model's width. Each group of rows reads the weights again from L2, so op by op catches up at about these.
_MOST_ROWS = {768: 128, 1024: 80, 1280: 48, 1600: 32, 2048: 16, 4096: 8}
_MOST_GROUPED_ROWS = 64  # Op by op, heads that share their keys also read them once.
WIDEST = max(_MOST_ROWS)


class Outputs(NamedTuple):
    """Of one task, for each matrix. A gate has as many again."""

    qkv: int
    out: int
    up: int
    down: int
    head: int


class InFlight(NamedTuple):
    """The slots that a worker may be waiting for. More fill the memory bus, but lengthen the exchanges' queues."""

    layers: int
    head: int
    cache: int


@dataclasses.dataclass(frozen=True)
class Tuning:
    workers_per_block: int  # With two, one works while the other waits.
    group: int  # the rows of the batch in one matrix task: 1, 8 or 16
    outputs: Outputs
    cuts: int  # of the down projection's sum, each a task of its own
    splits: int  # of one head's keys. Only a lone row can have several.
    key_slots: int  # that attention takes in at a time
    in_flight: InFlight
    kept_bytes: int  # of the head, which L2 is asked to keep from one step to the next
    spin_limit: int = 1 << 21  # polls before a wait times out: a second or more
    profile_dir: str = ""  # where Mosaic's in-kernel profiler writes a trace of each call


def most_rows(block: Block) -> int:
    most = max((n for width, n in _MOST_ROWS.items() if width >= max(block.width, block.heads * block.dim)), default=0)
    return min(most, _MOST_GROUPED_ROWS) if block.kv_heads < block.heads else most


def tuning_for(block: Block, batch: int) -> Tuning:
    """A narrow model's step is a chain of latencies, and a wide one's is bound by memory."""
    is_narrow = block.width <= 1024
    cuts = min(
        pl.cdiv(block.hidden, _DEEPEST if batch == 1 else 768), 8192 // block.width, 4
    )  # A norm holds a row of each cut in registers.
    outputs = Outputs(32, 16 if block.width <= 1600 else 32, 32, 32, 32)
    kept = _KEPT_BYTES // 2 if is_narrow else 0  # A batch's mailboxes need the rest.
    batched = Tuning(2, 16, outputs, cuts, splits=1, key_slots=2, in_flight=InFlight(2, 4, 2), kept_bytes=kept)
    tuned = functools.partial(dataclasses.replace, batched)
    if batch == 1:
        lone = functools.partial(tuned, workers_per_block=1, group=1, kept_bytes=_KEPT_BYTES)
        if is_narrow:
            return lone(splits=2, in_flight=InFlight(2, 5, 2))
        return (
            lone(key_slots=4, in_flight=InFlight(3, 4, 4)) if block.width <= 2048 else lone(in_flight=InFlight(4, 4, 4))
        )
    if batch <= 8:
        return tuned(group=8, key_slots=4, in_flight=InFlight(1 if is_narrow else 2, 2, 2), kept_bytes=_KEPT_BYTES)
    if batch <= 32 and is_narrow:
        return tuned(in_flight=InFlight(1, 2, 2) if batch <= 16 else InFlight(2, 4, 3))
    wide = Outputs(64, 32, 32 if block.gated else 64, 64, 64)
    return tuned(outputs=wide, in_flight=InFlight(3, 6, 2)) if is_narrow else tuned(outputs=wide)


@dataclasses.dataclass(frozen=True)
class Tiling:
    """One matrix [parts * rows, columns], where the parts are a gate and what it gates.

    A task takes `outputs` rows of each part, over one cut of the columns, for `group` rows of the batch. It goes
    through the cut a chunk at a time, and through a chunk a band of rows at a time. A band fills one slot.
    """

    rows: int
    columns: int
    parts: int
    bits: int  # of a weight
    group_size: int  # of int4's scales
    group: int
    outputs: int
    chunk: int  # The last may be short.
    chunks_per_cut: int
    band: int

    @classmethod
    def of(cls, name: str, shape: tuple[int, ...], parts: int, bits: int, group_size: int, tuning: Tuning) -> "Tiling":
        (rows, columns), outputs = shape, getattr(tuning.outputs, name)
        cuts = tuning.cuts if name == "down" else 1
        chunks_per_cut = pl.cdiv(columns, cuts * _DEEPEST)
        chunk = STEP * pl.cdiv(columns, cuts * chunks_per_cut * STEP)
        sizes = tuning.group, outputs, chunk, chunks_per_cut, min(outputs, 32)  # A producer's thread copies a row.
        tiling = cls(rows // parts, columns, parts, bits, group_size, *sizes)
        while tiling.band > 8 and (tiling.band * tiling.pitch > SLOT_BYTES or not tiling.held_bands):
            tiling = dataclasses.replace(tiling, band=tiling.band // 2)
        return tiling

    @property
    def tiles(self) -> int:
        return pl.cdiv(self.rows, self.outputs)

    @property
    def chunks(self) -> int:
        return pl.cdiv(self.columns, self.chunk)

    @property
    def shortest_chunk(self) -> int:
        return self.columns - (self.chunks - 1) * self.chunk

    @property
    def cuts(self) -> int:
        return pl.cdiv(self.chunks, self.chunks_per_cut)

    @property
    def bands(self) -> int:
        """In one chunk of a task."""
        return self.parts * self.outputs // self.band

    @property
    def held_bands(self) -> int:
        """Those that fit, as 16-bit floats, in the registers that the input and the sums leave."""
        registers = 96 if self.group > 1 else 128 if self.chunks > 2 else 112
        return registers * 256 // (self.band * self.chunk)

    @property
    def pitch(self) -> int:
        """The bytes from one row of a slot to the next. The padding puts the rows that a warp reads in other banks."""
        return (self.chunk + 32) * self.bits // 8

    @property
    def grid_bytes(self) -> int:
        """Of int4's scales and offsets for eight rows of a chunk. They follow the codes in a slot."""
        return 32 * self.chunk // self.group_size if self.bits == 4 else 0

    @property
    def slot_bytes(self) -> int:
        return self.band * self.pitch + self.band // 8 * self.grid_bytes

    @property
    def cut_columns(self) -> int:
        """What a lone row's task receives: its cut, padded so that every thread has as many pairs."""
        return pl.cdiv(self.chunks_per_cut * self.chunk, 256) * 256

    @property
    def padded_columns(self) -> int:
        """Of the mailbox that holds the input."""
        return pl.cdiv((self.cuts - 1) * self.chunks_per_cut * self.chunk + self.cut_columns, 256) * 256
