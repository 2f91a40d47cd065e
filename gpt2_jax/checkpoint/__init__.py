"""Reads a GPT-2 checkpoint as transformers saves it, from a folder or from the Hugging Face Hub."""

import os

from flax import nnx
from jax.typing import DTypeLike

from gpt2_jax.checkpoint.config import fit_to_files, read_config
from gpt2_jax.checkpoint.files import missing_model, missing_tokenizer
from gpt2_jax.checkpoint.hub import find_folder
from gpt2_jax.checkpoint.parameters import fill_parameters
from gpt2_jax.checkpoint.quantized import read_quantized, read_scheme
from gpt2_jax.checkpoint.tensors import read_tensors
from gpt2_jax.checkpoint.vocabulary import read_tokenizer
from gpt2_jax.dtypes import matmul_dtype
from gpt2_jax.model import GPT2
from gpt2_jax.tokenizer import Tokenizer

__all__ = ["load_checkpoint"]


def load_checkpoint(
    source: str | os.PathLike[str],
    *,
    dtype: DTypeLike | None = None,
    backend: str = "auto",
    window: int | None = None,
    cache_dtype: DTypeLike | None = None,
    revision: str | None = None,
    tokenizer: str | os.PathLike[str] | None = None,
    split_special_tokens: bool | None = None,
) -> tuple[GPT2, Tokenizer]:
    """Loads a folder, or a hub model at `revision`, which is downloaded once. The options are `load`'s.

    Raises:
      FileNotFoundError: there is no such model, or it lacks a file.
      ConnectionError: the model is not cached and the hub cannot be reached.
      ValueError: a file is damaged, or describes something that is not a GPT-2.
    """
    dtype = matmul_dtype(dtype, backend)
    if tokenizer is None:
        folder = tokenizer_folder = find_folder(source, revision)
    else:
        tokenizer_folder = find_folder(tokenizer, None, [missing_tokenizer])
        folder = find_folder(source, revision, [missing_model])
    scheme, config = read_scheme(folder), read_config(folder)
    vocabulary = read_tokenizer(tokenizer_folder, split_special_tokens=split_special_tokens)
    tensors = read_tensors(folder)
    config = fit_to_files(config, vocabulary, tensors)
    shapes = nnx.eval_shape(
        lambda: GPT2(config, rngs=nnx.Rngs(0), dtype=dtype, backend=backend, window=window, cache_dtype=cache_dtype)
    )
    return read_quantized(shapes, scheme, folder) if scheme else fill_parameters(shapes, tensors), vocabulary
