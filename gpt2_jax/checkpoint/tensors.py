"""The tensors in a checkpoint's weight files, under one set of names and in PyTorch's layout."""

import dataclasses
import functools
import json
from collections.abc import Callable, Iterator
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import safetensors
from flax import serialization, traverse_util

from gpt2_jax.checkpoint.files import in_folder, reading, weight_files

_DTYPES = {"F64": "float64", "F32": "float32", "F16": "float16", "BF16": "bfloat16"}
_FLAX_NAMES = {"kernel": "weight", "scale": "weight", "embedding": "weight"}
_TABLES = {"wte.weight": "wte", "wpe.weight": "wpe", "lm_head.weight": "lm_head"}
_DAMAGED = "it is cut short, damaged or a Git LFS pointer ({}): copy or download it again"


@dataclasses.dataclass(frozen=True)
class Tensor:
    shape: tuple[int, ...]
    dtype: str
    read: Callable[[], np.ndarray]


def read_tensors(folder: Path) -> dict[str, Tensor]:
    """Lists the tensors under the names of `GPT2`'s parameters, such as "h.0.attn.c_attn.bias" and "wte"."""
    tensors = {}
    for file in weight_files(in_folder(folder)):
        with reading(path := folder / file):
            for name, tensor in _from_msgpack(path) if path.suffix == ".msgpack" else _from_safetensors(path):
                # torch.compile and the language-model wrapper each add a prefix.
                name = name.removeprefix("_orig_mod.").removeprefix("transformer.")
                tensors[_TABLES.get(name, name)] = tensor
    # safetensors stores a tied pair once, under either name.
    if "lm_head" in tensors:
        tensors.setdefault("wte", tensors["lm_head"])
    return tensors


def _from_safetensors(path: Path) -> Iterator[tuple[str, Tensor]]:
    """The library checks the file, but its reads hold the GIL and keep the whole file mapped, so numpy reads it."""
    try:
        safetensors.safe_open(path, "numpy")
    except safetensors.SafetensorError as error:
        raise ValueError(_DAMAGED.format(error)) from None
    with path.open("rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        data_start = file.tell()

    def read(dtype: str, shape: tuple[int, ...], begin: int, end: int) -> np.ndarray:
        return np.fromfile(path, np.uint8, end - begin, offset=data_start + begin).view(jnp.dtype(dtype)).reshape(shape)

    header.pop("__metadata__", None)
    for name, entry in header.items():
        dtype, shape = _DTYPES.get(entry["dtype"], entry["dtype"]), tuple(entry["shape"])
        yield name, Tensor(shape, dtype, functools.partial(read, dtype, shape, *entry["data_offsets"]))


def _from_msgpack(path: Path) -> Iterator[tuple[str, Tensor]]:
    try:
        tree = serialization.msgpack_restore(path.read_bytes())
    except ValueError as error:
        raise ValueError(_DAMAGED.format(error)) from None
    if not isinstance(tree, dict):
        raise ValueError("it does not hold a tree of Flax parameters")
    for (*module, leaf), array in traverse_util.flatten_dict(tree).items():
        # Each Flax kernel, the head's too, is the transpose of PyTorch's weight.
        array = array.T if leaf == "kernel" else array
        name = ".".join([*module, _FLAX_NAMES.get(leaf, leaf)])
        yield name, Tensor(array.shape, array.dtype.name, functools.partial(np.asarray, array))
