"""Which dtype each part of the model is stored and multiplied in. docs/architecture.md gives the reasons."""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from pallas_kernels.common.backend import default_device

_NAMES = ("float16", "bfloat16", "float32")
BITS = {"int8": 8, "int4": 4}


def check_dtype(dtype: DTypeLike) -> np.dtype:
    return _one_of(_NAMES, dtype, "dtype")


def check_cache_dtype(dtype: DTypeLike) -> np.dtype:
    return _one_of((*_NAMES, *BITS), dtype, "the cache's dtype")


def _one_of(names: Sequence[str], dtype: DTypeLike, what: str) -> np.dtype:
    name = dtype if isinstance(dtype, str) else jnp.dtype(dtype).name
    if name not in names:
        raise ValueError(f"{what} must be one of {', '.join(names)}, got {name!r}")
    return jnp.dtype(name)


def matmul_dtype(dtype: DTypeLike | None, backend: str) -> np.dtype:
    """The dtype of the blocks' matrices and of the cache: by default float16 where kernels or a GPU run."""
    if dtype is None:
        half = backend in ("pallas", "triton", "interpret") or default_device().platform == "gpu"
        dtype = "float16" if half else "float32"
    return check_dtype(dtype)


def embedding_dtype(dtype: np.dtype) -> np.dtype:
    """Never bfloat16: a few huge outputs of the last norm amplify the head's rounding a hundredfold."""
    return jnp.dtype(jnp.float16) if dtype == jnp.bfloat16 else dtype
