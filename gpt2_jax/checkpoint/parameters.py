"""Moves a checkpoint's tensors to the device, in the model's dtypes and layout."""

import functools
import os
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np

from gpt2_jax.checkpoint.tensors import Tensor
from gpt2_jax.model import GPT2
from pallas_kernels.backend import default_device

_FLOATS = ("float64", "float32", "float16", "bfloat16")
_MAX_THREADS = 8


def fill_parameters(shapes: GPT2, tensors: Mapping[str, Tensor]) -> GPT2:
    """Gives a model of shapes its values. Tensors that it has no use for, such as saved masks, are never read."""
    leaves, structure = jax.tree.flatten_with_path(shapes)
    # The last key of a path is the Param's own value.
    wanted = {jax.tree_util.keystr(path[:-1], simple=True, separator="."): leaf for path, leaf in leaves}
    for name, leaf in wanted.items():
        _check(name, tensors.get(name), _saved_shape(name, leaf.shape, shapes.config.vocab_size))
    device = default_device()

    def load(name: str) -> jax.Array:
        array, leaf = tensors[name].read(), wanted[name]
        with jax.default_device(device):  # A new thread does not inherit the caller's.
            if array.ndim == 1:
                return jax.device_put(array.astype(leaf.dtype))
            # Waiting keeps one saved tensor in memory for each thread, not all of them.
            return _convert(array, name.startswith("h."), leaf.shape[0], leaf.dtype).block_until_ready()

    with ThreadPoolExecutor(min(_MAX_THREADS, os.cpu_count() or 1)) as pool:
        return jax.tree.unflatten(structure, list(pool.map(load, wanted)))


# numpy transposes, and casts to float16, slowly and on one core. This compiles once for each of a model's six shapes.
@functools.partial(jax.jit, static_argnums=(1, 2, 3))
def _convert(saved: jax.Array, transpose: bool, rows: int, dtype: np.dtype) -> jax.Array:
    matrix = (saved.T if transpose else saved).astype(dtype)
    return jnp.pad(matrix, ((0, rows - matrix.shape[0]), (0, 0)))


def _saved_shape(name: str, shape: tuple[int, ...], vocab_size: int) -> tuple[int, ...]:
    """A checkpoint's blocks hold their matrices as [in, out], and its vocabulary has no padding."""
    if name in ("wte", "lm_head"):
        return (vocab_size, *shape[1:])
    return shape[::-1] if name.startswith("h.") else shape


def _check(name: str, tensor: Tensor | None, shape: tuple[int, ...]) -> None:
    remedy = "check that config.json and the weights come from the same GPT-2"
    if tensor is None:
        raise ValueError(f"the weights have no tensor {name}: {remedy}")
    if tensor.shape != shape:
        raise ValueError(f"the tensor {name} has shape {tensor.shape}, but config.json implies {shape}: {remedy}")
    if tensor.dtype not in _FLOATS:
        raise ValueError(f"the tensor {name} is {tensor.dtype}: save the weights as one of {', '.join(_FLOATS)}")
