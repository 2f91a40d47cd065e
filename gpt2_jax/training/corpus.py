"""From documents or examples to one long array, which may live in a file."""

import hashlib
import itertools
import json
import mmap
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from gpt2_jax.checks import check_ordered
from gpt2_jax.data import text
from gpt2_jax.data.records import Record, files_of, kind_of, read_records, with_text
from gpt2_jax.data.tokens import map_tokens, read_tokens, token_dtype, write_tokens
from gpt2_jax.language_model import LanguageModel
from gpt2_jax.models import Config
from gpt2_jax.models.inputs import check_ids
from gpt2_jax.training.examples import EXAMPLE, ExampleEncoder, is_examples

# A text, or its consecutive parts, such as an open file's lines.
type Document = str | Iterator[str]
type Items = str | Iterable[Document | Mapping[str, Any]]
type Texts = Items | np.ndarray | jax.Array

_IDS_AT_ONCE = 1 << 20
_LONGEST_BLANK = 1 << 20  # characters


class Fields(NamedTuple):
    """The columns that the user named."""

    text: str | None = None
    prompt: str | None = None
    completion: str | None = None


def tokenize(lm: LanguageModel, texts: Items, *, file: str | os.PathLike[str] | None = None) -> np.ndarray:
    """The ids of all the documents, each followed by EOS. Examples give an array with `token` and `loss_mask` fields.

    With `file`, they are written there as they come, and the result is a memory map of it.
    """
    items = [texts] if isinstance(texts, str) else check_ordered("texts", texts)
    dtype, pieces = _of_one_kind(lm, _encode_items(lm, items))
    if file is None:
        return np.concatenate([np.empty(0, dtype), *(ids.astype(dtype) for ids in pieces)])
    return write_tokens(Path(file), pieces, dtype)


def tokenize_files(lm: LanguageModel, paths: Sequence[Path], fields: Fields, cache: Path) -> np.ndarray:
    """The same for files and folders, as a memory map. It is kept in the folder `cache`, for a run that resumes."""
    paths = [file for path in paths for file in files_of(path)]
    if len(paths) == 1 and kind_of(paths[0]) == "tokens":
        return read_tokens(paths[0], lm.config.vocab_size)
    # A pipe has other contents each time, whatever its size and date.
    reusable, dtype = all(path != text.STDIN and path.is_file() for path in paths), token_dtype(lm.config.vocab_size)
    stamps = [(path.resolve(), path.stat().st_size, path.stat().st_mtime_ns) for path in paths] if reusable else None
    key = hashlib.sha256(repr((stamps, fields, lm.config, lm.tokenizer.fingerprint)).encode()).hexdigest()[:16]
    files = {dtype: cache / f"{key}.bin", EXAMPLE: cache / f"{key}.examples"}
    for dtype, file in files.items():
        if reusable and file.exists():
            return map_tokens(file, dtype)
    cache.mkdir(parents=True, exist_ok=True)
    for stale in cache.iterdir():
        stale.unlink()
    dtype, pieces = _of_one_kind(lm, (ids for path in paths for ids in _encode_file(lm, path, fields)))
    return write_tokens(files[dtype], pieces, dtype)


def as_tokens(lm: LanguageModel, texts: Texts) -> np.ndarray:
    if not isinstance(texts, np.ndarray | jax.Array):
        return tokenize(lm, texts)
    if texts.dtype.kind in "OUT":  # strings
        return tokenize(lm, texts.tolist())
    if texts.ndim != 1 or not (texts.dtype.kind in "iu" or texts.dtype == EXAMPLE):
        raise ValueError(f"an array of ids must be integers of shape [tokens], got {texts.dtype}{list(texts.shape)}")
    return np.asanyarray(texts)


def end_of_document(lm: LanguageModel) -> int | None:
    """The model's EOS, unless that is an ordinary word, as GPT-2's 50256 is in many other vocabularies."""
    ours, its = lm.config.eos_token_id, lm.tokenizer.eos_token_id
    return ours if its is None or ours in lm.tokenizer.special_ids else its


def checked_digest(config: Config, tokens: np.ndarray) -> str:
    """One pass over the ids, which refuses any outside the vocabulary and gives a name to tell this corpus by."""
    digest = hashlib.sha256()
    for part in in_parts(tokens):
        check_ids(config, ids := part["token"] if is_examples(part) else part)
        digest.update(ids.astype(token_dtype(config.vocab_size)).data)
        if is_examples(part):  # The same examples on other lines are the same corpus.
            digest.update(np.packbits([part["loss_mask"], part["source"] >= 0]).data)
    return digest.hexdigest()


def in_parts(tokens: np.ndarray) -> Iterator[np.ndarray]:
    is_read_only_map = isinstance(tokens.base, mmap.mmap) and not tokens.flags.writeable
    for start in range(0, len(tokens), _IDS_AT_ONCE):
        yield tokens[start : start + _IDS_AT_ONCE]
        if is_read_only_map and os.name == "posix":  # What was read would count as this process's memory.
            tokens.base.madvise(mmap.MADV_DONTNEED)  # type: ignore[union-attr]


def _of_one_kind(lm: LanguageModel, pieces: Iterator[np.ndarray]) -> tuple[np.dtype, Iterator[np.ndarray]]:
    """The dtype that the first piece calls for, and all the pieces."""
    first = next(pieces, np.empty(0, int))

    def checked(piece: np.ndarray) -> np.ndarray:
        if is_examples(piece) != is_examples(first):
            raise ValueError("the data has both documents and examples: give each document the prompt '', or drop them")
        return piece

    dtype = EXAMPLE if is_examples(first) else token_dtype(lm.config.vocab_size)
    return dtype, map(checked, itertools.chain([first], pieces))


def _encode_items(lm: LanguageModel, items: Iterable[Any]) -> Iterator[np.ndarray]:
    encoder = ExampleEncoder(lm, end_of_document(lm))
    for index, item in enumerate(items):
        try:
            if isinstance(item, Mapping) and "text" not in item:
                yield from encoder.encode(item, index)
            else:
                yield from _encode_document(lm, item["text"] if isinstance(item, Mapping) else item)
        except ValueError as error:
            raise ValueError(f"at index {index}: {error}") from None


def _encode_file(lm: LanguageModel, path: Path, fields: Fields) -> Iterator[np.ndarray]:
    """Plain text can part its documents only with <|endoftext|>. A table has rows for that, so there it is text."""
    named = fields != Fields()
    if (kind := kind_of(path, named=named)) == "tokens":
        for ids in in_parts(read_tokens(path, lm.config.vocab_size)):
            check_ids(lm.config, ids := as_tokens(lm, ids))
            yield ids
    elif kind == "text":
        yield from _encode_document(lm, text.read_text(path))
    elif first := next(records := read_records(path, "text", named=named), None):
        yield from _encode_records(lm, itertools.chain([first], records), fields, _holds_examples(first, fields))


def _encode_records(
    lm: LanguageModel, records: Iterable[Record], fields: Fields, as_examples: bool
) -> Iterator[np.ndarray]:
    encoder, flags = (
        ExampleEncoder(lm, end_of_document(lm)),
        "--field, or two with --prompt-field and --completion-field",
    )
    for record in records if as_examples else with_text(records, fields.text, "text", flags):
        item = _example(record, fields) if as_examples else record.text
        try:
            yield from _encode_document(lm, item, False) if isinstance(item, str) else encoder.encode(item, record.line)
        except ValueError as error:
            raise record.error(error) from None


def _holds_examples(record: Record, fields: Fields) -> bool:
    if fields.prompt is not None or fields.completion is not None:
        return True
    if name := record.find(fields.text or "text"):
        return isinstance(record.fields[name], list)
    return fields.text is None and bool(
        record.find("messages") or (record.find("prompt") and record.find("completion"))
    )


def _example(record: Record, fields: Fields) -> dict[str, Any]:
    """The record under the names that `ExampleEncoder` reads."""
    prompt, completion = fields.prompt or "prompt", fields.completion or "completion"
    is_pair = fields.prompt or fields.completion or (record.find(prompt) and record.find(completion))
    if fields.text is not None or not is_pair:
        if (name := record.find(fields.text or "messages")) is None:
            raise record.error(f"no 'messages', nor 'prompt' and 'completion', only {list(record.fields)!r:.200}")
        try:  # A cell of a table holds them as JSON.
            return {"messages": json.loads(value) if isinstance(value := record.fields[name], str) else value}
        except (ValueError, RecursionError):
            raise record.error(f"{name!r} must be a list of messages, in JSON, got {value!r:.60}") from None
    turns = [record.fields.get(record.find(name) or name) for name in (prompt, completion)]
    if all(isinstance(messages, list) for messages in turns):
        return {"prompt": turns[0], "completion": turns[1]}
    return {
        "prompt": record.string(prompt, "--prompt-field"),
        "completion": record.string(completion, "--completion-field"),
    }


def _encode_document(lm: LanguageModel, document: Document, special: bool | None = None) -> Iterator[np.ndarray]:
    """A blank document gives nothing, and one that ends in EOS gets no second one."""
    eos, last = end_of_document(lm), None
    for ids in lm.tokenizer.encode_pieces(_unless_blank(document), special=special):
        check_ids(lm.config, ids)
        last = ids[-1]
        yield ids
    if eos is not None and last not in (None, eos):
        check_ids(lm.config, ids := np.array([eos]))
        yield ids


def _unless_blank(document: Document) -> Iterable[str]:
    """The document's parts, or none if it is all white space."""
    parts, read, size = map(_checked, document if isinstance(document, Iterator) else [document]), [], 0
    for part in parts:
        read.append(part)
        if part.strip() or (size := size + len(part)) > _LONGEST_BLANK:
            return itertools.chain(read, parts)
    return []


def _checked(part: object) -> str:
    if not isinstance(part, str):
        remedy = "for ids, pass a NumPy array, and for a chat, {'messages': [...]}"
        raise ValueError(f"each document must be a str, got {type(part).__name__}: {remedy}")
    return part
