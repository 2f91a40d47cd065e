"""The file that `generate --out` appends to, and the record beside it that lets a killed run go on.

The lines themselves say which rows are done. The record says what run they belong to. This imports JAX.
"""

import array
import contextlib
import dataclasses
import hashlib
import json
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO, Self

import jax
import jax.numpy as jnp

from gpt2_jax.cli import tables
from gpt2_jax.data.text import STDIN, at_line
from gpt2_jax.files import locked, read_json, reading
from gpt2_jax.language_model import LanguageModel

_START_AGAIN = "or start again with --overwrite"


@dataclasses.dataclass(frozen=True)
class Run:
    """All that decides the lines."""

    model: str
    input: str
    options: dict[str, Any]
    seed: int

    @classmethod
    def of(cls, lm: LanguageModel, input: str, options: dict[str, Any], seed: int) -> Self:
        as_stored = json.loads(json.dumps({"generation_defaults": lm.generation_defaults} | options))
        return cls(_fingerprint(lm), input, as_stored, seed)

    @classmethod
    def behind(cls, out: Path) -> Self | None:
        """The run that wrote `out`, or None if there are no lines to keep."""
        if not out.exists() or not out.stat().st_size:
            return None
        if not (record := _record_of(out)).exists():
            raise ValueError(f"cannot resume {out} without {record.name} beside it: put that back, {_START_AGAIN}")
        with reading(record):
            return cls(**read_json(record))

    def check_same(self, earlier: Self, out: Path) -> None:
        names = self.options.keys() | earlier.options.keys()
        flags = sorted(name for name in names if self.options.get(name) != earlier.options.get(name))
        for differs, what in (
            (self.model != earlier.model, "another model, tokenizer or dtype"),
            (self.input != earlier.input, "other prompts"),
            (flags, f"another {', '.join('--' + name.replace('_', '-') for name in flags)}"),
        ):
            if differs:
                raise ValueError(f"{out} was begun with {what}: pass the same as then, {_START_AGAIN}")


def can_be_read_again(prompts: Path) -> bool:
    return prompts != STDIN and (prompts.is_file() or prompts.is_dir())


def check_out(out: Path, prompts: Path, resumes: bool, overwrite: bool) -> None:
    if resumes and overwrite:
        raise ValueError("got both --resume and --overwrite: pass one of them")
    if resumes and not can_be_read_again(prompts) and (prompts == STDIN or prompts.exists()):
        raise ValueError("--resume cannot check a pipe against the earlier run: save the prompts as a file")
    if out.suffix.lower() not in (".jsonl", ".ndjson"):
        raise ValueError(f"--out is written as JSON Lines, so its name must end in .jsonl, got {out}")
    tables.check_out(out, prompts, overwrite=True)
    with contextlib.suppress(OSError):  # Either may not be a file.
        if prompts == STDIN and os.path.samestat(os.fstat(sys.stdin.fileno()), out.stat()):
            raise ValueError("--out is the input: name another file")
    _check_free(out, resumes or overwrite)


def _check_free(out: Path, may_exist: bool) -> None:
    if out.exists() and not may_exist:
        raise FileExistsError(f"{out} exists: finish it with --resume, replace it with --overwrite, or name another")
    if os.path.lexists(record := _record_of(out)) and not _is_a_record(record):
        raise FileExistsError(f"{record} is in the way, and is not from a run: move it, or name another --out")


def _is_a_record(path: Path) -> bool:
    with contextlib.suppress(OSError, ValueError, TypeError, RecursionError):
        return path.is_file() and (
            not path.stat().st_size or bool(Run(**read_json(path)))
        )  # A kill can leave it empty.
    return False


@contextlib.contextmanager
def opened(
    out: Path, run: Run | None, resumes: bool, overwrite: bool, index_field: str, lines: array.array
) -> Iterator[BinaryIO]:
    """`out`, ready to append to. `lines` has each row's number of lines, and becomes 0 for those that are done."""
    taken = ValueError(f"another run is writing to {out}: wait for it to end, or name another file")
    lock, record = out.with_name(f".{out.name}.gpt2-jax.lock"), _record_of(out)
    with locked(lock, taken), contextlib.ExitStack() as stack:
        _check_free(out, resumes or overwrite)  # again, since another run may have come and gone while the model loaded
        file: BinaryIO
        if run and resumes and (earlier := Run.behind(out)):
            run.check_same(earlier, out)
            file = stack.enter_context(out.open("a+b"))
            file.truncate(_read_done(out, file, index_field, lines))
        else:  # The file is emptied first, so that a record never stands beside another run's lines.
            file = stack.enter_context(out.open("wb"))
            record.unlink(missing_ok=True)
            if run:
                record.write_text(json.dumps(vars(run), indent=2) + "\n", encoding="utf-8")
        yield file


def _read_done(out: Path, file: BinaryIO, index_field: str, lines: array.array) -> int:
    """Returns where the last whole row ends. A row's lines are written together, so only the last can be torn."""
    file.seek(0)
    end, row, count = 0, None, 0
    for number, line in enumerate(iter(file.readline, b""), 1):
        if not line.endswith(b"\n"):
            break
        try:
            index = json.loads(line)[index_field]
            is_due = index >= 0 and lines[index] > 0 and row in (None, index)
        except (ValueError, LookupError, TypeError, RecursionError):
            is_due = False
        if not is_due:
            raise at_line(out, number, f"this run did not write this line here: delete it, {_START_AGAIN}")
        row, count = index, count + 1
        if count == lines[index]:
            lines[index], end, row, count = 0, file.tell(), None, 0
    return end


def _record_of(out: Path) -> Path:
    return out.with_name(f"{out.name}.run")


def _fingerprint(lm: LanguageModel) -> str:
    """The same for the same model, in any folder."""
    model = lm.model
    settings = model.config, str(model.dtype), str(model.cache_dtype), model.window, lm.tokenizer.fingerprint
    sums = jax.device_get([_checksum(array) for array in jax.tree.leaves(model)])
    return hashlib.sha256(repr((settings, list(map(int, sums)))).encode()).hexdigest()


@jax.jit
def _checksum(array: jax.Array) -> jax.Array:
    """On the device, since a copy of the weights can take longer than the run. A sum of integers has no rounding."""
    bits = jax.lax.bitcast_convert_type(array.astype(jnp.float32), jnp.uint32).ravel()
    return ((bits ^ bits >> 16) * (2 * jnp.arange(bits.size, dtype=jnp.uint32) + 1)).sum(dtype=jnp.uint32)
