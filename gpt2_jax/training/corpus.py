"""From documents to one long array of ids, which may live in a file."""

import hashlib
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

import jax
import numpy as np

from gpt2_jax.config import GPT2Config
from gpt2_jax.inputs import check_ids
from gpt2_jax.language_model import LanguageModel

# A text, or its consecutive parts, such as an open file's lines.
type Document = str | Iterator[str]
type Texts = str | Iterable[Document] | np.ndarray

CHARACTERS_AT_ONCE = 1 << 20
_IDS_AT_ONCE = 1 << 24
# Up to the last place where white space begins, which no token spans. A tokenizer that adds a space to the start of a
# text adds none before a space, so that is the better place.
_UP_TO_A_CUT = re.compile(r".*\S(?= )|.*\S(?=\n)", re.DOTALL)


def tokenize(
    lm: LanguageModel, texts: str | Iterable[Document], *, file: str | os.PathLike[str] | None = None
) -> np.ndarray:
    """The ids of all the documents, each followed by EOS.

    With `file`, they are written there as they come, in `token_dtype`, and the result is a memory map of it.
    """
    if isinstance(texts, bytes) or not isinstance(texts, Iterable):
        raise ValueError(f"texts must be a string, strings or an array of ids, got {type(texts).__name__}")
    dtype, documents = token_dtype(lm.config), [texts] if isinstance(texts, str) else texts
    pieces = (ids.astype(dtype) for document in documents for ids in _encode(lm, document))
    if file is None:
        return np.concatenate([np.empty(0, dtype), *pieces])
    partial = Path(f"{file}.partial-{jax.process_index()}")
    try:
        with partial.open("wb") as out:
            out.writelines(ids.tobytes() for ids in pieces)
        partial.replace(file)
    finally:
        partial.unlink(missing_ok=True)
    return map_tokens(lm.config, Path(file))


def token_dtype(config: GPT2Config) -> np.dtype:
    return np.dtype("<u2" if config.vocab_size <= 2**16 else "<u4")


def map_tokens(config: GPT2Config, file: Path) -> np.ndarray:
    """A file that holds nothing but ids, as an array that is read only where it is used."""
    dtype, size = token_dtype(config), file.stat().st_size
    if size % dtype.itemsize:
        raise ValueError(f"{file} is not a whole number of {dtype.name} ids: it is cut short, or holds something else")
    return np.memmap(file, dtype, "r") if size else np.empty(0, dtype)


def as_tokens(lm: LanguageModel, texts: Texts) -> np.ndarray:
    if not isinstance(texts, np.ndarray | jax.Array) or texts.dtype.kind in "OUT":
        return tokenize(lm, texts)
    if texts.ndim != 1 or texts.dtype.kind not in "iu":
        raise ValueError(f"an array of ids must be integers of shape [tokens], got {texts.dtype}{list(texts.shape)}")
    return np.asarray(texts)


def checked_digest(config: GPT2Config, tokens: np.ndarray) -> str:
    """One pass over the ids, which refuses any outside the vocabulary and gives a name to tell this corpus by."""
    digest = hashlib.sha256()
    for start in range(0, len(tokens), _IDS_AT_ONCE):
        check_ids(config, part := tokens[start : start + _IDS_AT_ONCE])
        digest.update(part.astype(token_dtype(config)).data)
    return digest.hexdigest()


def _encode(lm: LanguageModel, document: Document) -> Iterator[np.ndarray]:
    """A blank document gives nothing, and one that ends in EOS gets no second one."""
    eos, last = lm.config.eos_token_id, None
    for text in _pieces(document):
        if text.strip() or (text and last is not None):
            check_ids(lm.config, ids := np.array(lm.tokenizer.encode(text)))
            last = ids[-1]
            yield ids
    if eos is not None and last not in (None, eos):
        yield np.array([eos])


def _pieces(document: Document) -> Iterator[str]:
    """The text in pieces of bounded size, whose ids are together those of the whole."""
    held, size = [], 0
    for part in document if isinstance(document, Iterator) else [document]:
        if not isinstance(part, str):
            raise ValueError(f"each document must be a str, got {type(part).__name__}: for ids, pass a NumPy array")
        held.append(part)
        if (size := size + len(part)) > CHARACTERS_AT_ONCE and (cut := _UP_TO_A_CUT.match(text := "".join(held))):
            yield cut[0]
            held, size = [text[cut.end() :]], 0
    yield "".join(held)
