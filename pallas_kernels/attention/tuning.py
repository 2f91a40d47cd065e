"""Tile sizes for the attention kernels, from the table that `python -m scripts.benchmarks.tune_attention` measures."""

import functools
import json
from pathlib import Path
from typing import Any, NamedTuple

from pallas_kernels.attention.call import Window

TABLE = Path(__file__).with_suffix(".json")  # {"kernel dim": a tuning for each of SPANS}
DIMS = 64, 128, 192, 256  # a row serves the dims up to its own
SPANS = 512, 2048, 4096  # the tokens that one token sees, on average. The nearest column serves.


class Tuning(NamedTuple):
    consumers: int  # warpgroups, each with 64 tokens of the tile
    block_kv: int  # tokens that stream past a tile at a time
    stages: int  # blocks that shared memory holds


def tuning_for(kernel: str, dim: int, length: int, window: Window) -> Tuning:
    """For "forward", "fp8", "dq" or "dkv", when `length` tokens stream past the tiles."""
    row = _table()[f"{kernel} {next(widest for widest in DIMS if dim <= widest)}"]
    span = sum(length // 2 if side is None else min(side, length // 2) for side in window)
    return Tuning(*row[min(range(len(SPANS)), key=lambda column: abs(SPANS[column] - span))])


@functools.cache
def _table() -> dict[str, list[list[Any]]]:
    return json.loads(TABLE.read_text(encoding="utf-8"))
