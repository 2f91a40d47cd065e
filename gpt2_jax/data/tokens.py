"""Files of token ids, as arrays that are read only where they are used."""

import os
import re
import uuid
from collections.abc import Iterable
from pathlib import Path

import numpy as np

# An llm.c shard begins with 256 int32s: a magic number, a version and its count of ids.
_SHARD_HEADER_BYTES = 1024
_SHARD_DTYPES: dict[tuple[int, int], np.dtype] = {(20240520, 1): np.dtype("<u2"), (20240801, 7): np.dtype("<u4")}

_SAMPLE_BYTES = 1 << 16
_LARGEST_VOCABULARY = 1 << 20  # Up to here, an id that is out of range points to another tokenizer, not another type.
_FEWEST_BYTES = 32  # A shorter file could be of any type.
# Text has none of these bytes. Ids have them all the time: the upper byte of any id below 2,304 is one.
_CONTROL_BYTE = re.compile(rb"[\x00-\x08\x0e-\x19]")


def token_dtype(vocab_size: int) -> np.dtype:
    return np.dtype("<u2" if vocab_size <= 2**16 else "<u4")


def read_tokens(path: Path, vocab_size: int) -> np.ndarray:
    """A user's .npy file, llm.c shard, or .bin file that holds nothing but ids in `token_dtype`."""
    if path.suffix.lower() == ".gz":
        raise ValueError(f"{path} holds ids, which are read where they lie: unpack it with gunzip")
    if path.suffix.lower() == ".npy":
        try:
            return np.lib.format.open_memmap(path, "r")
        except ValueError as error:
            raise ValueError(f"cannot read {path} ({error}): write the ids with numpy.save") from None
    dtype = token_dtype(vocab_size)
    with path.open("rb") as file:
        sample = file.read(_SAMPLE_BYTES)
    magic, version, count = np.frombuffer(sample.ljust(12), "<i4", 3).tolist()
    if magic in dict(_SHARD_DTYPES.keys()):
        return _read_shard(path, _SHARD_DTYPES.get((magic, version)), count)
    if mistake := _likely_mistake(sample, dtype, vocab_size):
        raise ValueError(f"{path} should hold {dtype.name} ids, but looks like {mistake}")
    if path.stat().st_size % dtype.itemsize:
        raise ValueError(f"{path} is not a whole number of {dtype.name} ids: it is cut short, or holds something else")
    return map_tokens(path, dtype)


def map_tokens(path: Path, dtype: np.dtype) -> np.ndarray:
    return np.memmap(path, dtype, "r") if path.stat().st_size else np.empty(0, dtype)


def write_tokens(path: Path, pieces: Iterable[np.ndarray], dtype: np.dtype) -> np.ndarray:
    """Writes the ids as they come, to a file that gets its name only once it is whole."""
    partial = Path(f"{path}.{uuid.uuid4().hex}.partial")
    try:
        with partial.open("xb") as file:
            file.writelines(ids.astype(dtype).tobytes() for ids in pieces)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
    return map_tokens(path, dtype)


def _read_shard(path: Path, dtype: np.dtype | None, count: int) -> np.ndarray:
    if dtype is None:
        raise ValueError(f"{path} is an llm.c shard of an unknown version: write its ids with numpy.save")
    if (size := path.stat().st_size) != (stated := _SHARD_HEADER_BYTES + count * dtype.itemsize):
        raise ValueError(f"{path} has {size:,} bytes, but its llm.c header calls for {stated:,}: copy it again")
    return np.memmap(path, dtype, "r", _SHARD_HEADER_BYTES)


def _likely_mistake(sample: bytes, dtype: np.dtype, vocab_size: int) -> str | None:
    """A .bin file does not say what it holds, and most other contents would pass for ids."""
    if len(sample) < _FEWEST_BYTES or not any(sample):
        return None
    if sample.startswith(np.lib.format.MAGIC_PREFIX):
        return "a file from numpy.save: give it the suffix .npy"
    if not _CONTROL_BYTE.search(sample):
        return "plain text: give it the suffix .txt"
    # Wide ids also read as narrow ones with zeros between them, so the widest type that fits is the likely one.
    for name, size in (("int64", 8), ("int32", 4), ("uint16", 2)):
        largest = np.frombuffer(sample, f"<u{size}", len(sample) // size).max()
        if size == dtype.itemsize and largest < _LARGEST_VOCABULARY:
            return None
        if largest < vocab_size:
            return f"{name} ids: convert them, or write them with numpy.save"
    return None
