"""The files that `finetune` trains on, read a line at a time and tokenised once. This imports JAX."""

import hashlib
import re
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

import jax
import numpy as np

from gpt2_jax.cli import reading
from gpt2_jax.language_model import LanguageModel
from gpt2_jax.training import corpus

_TOKEN_SUFFIXES = (".bin", ".npy")
# Bytes that are not UTF-8 are read as surrogates, and UTF-16 can pass for UTF-8 with a NUL after each letter.
_NOT_TEXT = re.compile("[\0\udc80-\udcff]")
_SURROGATE = re.compile("[\ud800-\udfff]")


def read_tokens(lm: LanguageModel, paths: Sequence[Path], field: str | None, kept: Path) -> np.ndarray:
    """The files' ids, as a memory map. They are kept in a file whose name begins with `kept`, for the next run."""
    if any(path.suffix.lower() in _TOKEN_SUFFIXES for path in paths):
        return _token_file(lm, paths)
    # A pipe has other contents each time, whatever its size and date.
    reusable = all(path.is_file() for path in paths)
    stamps = [(path.resolve(), path.stat().st_size, path.stat().st_mtime_ns) for path in paths] if reusable else None
    tables = lm.tokenizer.vocab, lm.tokenizer.merges, lm.tokenizer.added
    settings = lm.tokenizer.add_prefix_space, lm.tokenizer.split_special_tokens
    key = hashlib.sha256(repr((stamps, field, lm.config, tables, settings)).encode()).hexdigest()[:16]
    prefix = f"{kept.name}-{jax.process_index()}-"
    if (file := kept.with_name(f"{prefix}{key}.bin")).exists() and reusable:
        return corpus.map_tokens(lm.config, file)
    kept.parent.mkdir(parents=True, exist_ok=True)
    tokens = corpus.tokenize(lm, (document for path in paths for document in _documents(path, field)), file=file)
    for stale in set(kept.parent.glob(f"{prefix}*")) - {file}:
        stale.unlink()
    return tokens


def _token_file(lm: LanguageModel, paths: Sequence[Path]) -> np.ndarray:
    path, *others = paths
    if others:
        raise ValueError(f"a file of ids must be the only one, got {', '.join(map(str, paths))}: join them first")
    if path.suffix.lower() == ".bin":
        return corpus.map_tokens(lm.config, path)
    try:
        return np.lib.format.open_memmap(path, "r")
    except ValueError as error:
        raise ValueError(f"cannot read {path} ({error}): write the ids with numpy.save") from None


def _documents(path: Path, field: str | None) -> Iterator[corpus.Document]:
    """A text file is one document, and JSON Lines has one on each line that is not blank."""
    if field is None and path.suffix.lower() not in reading.JSON_SUFFIXES:
        yield _without_empty_ends(_lines(path))
        return
    for number, line in enumerate(_lines(path), start=1):
        line = line.removeprefix("\ufeff")  # Files that were joined each bring their BOM.
        try:
            text = reading.json_field(line.rstrip("\n"), field or "text") if line.strip() else ""
            if found := _SURROGATE.search(text):
                raise ValueError(f"the text has half of a surrogate pair, {found[0]!r}: remove it")
        except ValueError as error:
            raise reading.at_line(path, number, error) from None
        yield text


def _lines(path: Path) -> Iterator[str]:
    """UTF-8, with or without a BOM, and with any kind of line ending turned into "\\n"."""
    piped = path == reading.STDIN
    source = sys.stdin.fileno() if piped else path
    with open(source, encoding="utf-8-sig", errors="surrogateescape", closefd=not piped) as file:
        for number, line in enumerate(file, start=1):
            if found := _NOT_TEXT.search(line):
                byte = ord(found[0]) % 256
                raise reading.at_line(path, number, f"not UTF-8 text (byte 0x{byte:02x}): save it as UTF-8")
            yield line


def _without_empty_ends(lines: Iterator[str]) -> Iterator[str]:
    """Line breaks are held back until more text follows them."""
    breaks = ""
    for line in lines:
        if line != "\n":
            yield breaks + line.removesuffix("\n")
            breaks = "\n"
        elif breaks:
            breaks += "\n"
