"""The tensors in a file of weights, listed at once and read on demand: safetensors, Flax's msgpack and llm.c's."""

import json
import math
import os
from collections.abc import Callable
from typing import Any, BinaryIO, NamedTuple

import jax.numpy as jnp
import numpy as np
import safetensors
from flax import serialization, traverse_util

DAMAGED = "it is cut short, damaged or a Git LFS pointer ({}): copy or download it again"
LLMC_MAGIC = (20240326).to_bytes(4, "little")

_SAFETENSORS_DTYPES = {"F64": "float64", "F32": "float32", "F16": "float16", "BF16": "bfloat16"}
_SAFETENSORS_DTYPES |= {"I8": "int8", "U8": "uint8", "I32": "int32", "U32": "uint32"}
_FLAX_NAMES = {"kernel": "weight", "scale": "weight", "embedding": "weight"}
_LLMC_DTYPES = {3: "float32", 5: "bfloat16"}  # by the file's version
_LLMC_HEADER_BYTES = 1024
_ALIGNMENT = 64  # XLA on a CPU takes an array that starts on such a boundary without copying it.


class Tensor(NamedTuple):
    shape: tuple[int, ...]
    dtype: str
    read: Callable[[], np.ndarray]

    def transposed(self) -> "Tensor":
        return Tensor(self.shape[::-1], self.dtype, lambda: self.read().T)


class Weights(NamedTuple):
    """Tensors under transformers' names and in its layout, with config.json's fields if the file itself gives them."""

    tensors: dict[str, Tensor]
    fields: dict[str, Any] | None = None


def stored_at(file: BinaryIO, offset: int, shape: tuple[int, ...], dtype: str) -> Tensor:
    """Read, not mapped: a mapped file counts as memory, and ends the process if another program cuts it short."""

    def read() -> np.ndarray:
        size = math.prod(shape) * jnp.dtype(dtype).itemsize
        room = np.empty(size + _ALIGNMENT, np.uint8)
        data, done = room[-room.ctypes.data % _ALIGNMENT :][:size], 0
        while done < len(data):
            if not (count := os.preadv(file.fileno(), [data[done:].data], offset + done)):
                raise ValueError(f"{file.name} was cut short while it was read: load it once it is written")
            done += count
        return data.view(jnp.dtype(dtype)).reshape(shape)

    return Tensor(shape, dtype, read)


def read_safetensors(file: BinaryIO) -> Weights:
    """The library checks the file, but its reads hold the GIL and keep the whole file mapped."""
    try:
        safetensors.safe_open(file.name, "numpy")
    except safetensors.SafetensorError as error:
        raise ValueError(DAMAGED.format(error)) from None
    header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
    header.pop("__metadata__", None)
    start, tensors = file.tell(), {}
    for name, entry in header.items():
        dtype = _SAFETENSORS_DTYPES.get(entry["dtype"], entry["dtype"])
        tensors[name] = stored_at(file, start + entry["data_offsets"][0], tuple(entry["shape"]), dtype)
    return Weights(tensors)


def read_msgpack(file: BinaryIO) -> Weights:
    try:
        tree = serialization.msgpack_restore(file.read())
    except ValueError as error:
        raise ValueError(DAMAGED.format(error)) from None
    if not isinstance(tree, dict):
        raise ValueError("it does not hold a tree of Flax parameters")
    tensors = {}
    for (*module, leaf), array in traverse_util.flatten_dict(tree).items():
        tensor = Tensor(array.shape, array.dtype.name, array.view)
        # Each Flax kernel, the head's too, is the transpose of PyTorch's weight.
        tensors[".".join([*module, _FLAX_NAMES.get(leaf, leaf)])] = tensor.transposed() if leaf == "kernel" else tensor
    return Weights(tensors)


def read_llmc(file: BinaryIO) -> Weights:
    """A header of 256 int32s, then each kind of parameter for all the layers in turn. Matrices are [out, in]."""
    header = np.frombuffer(file.read(32).ljust(32, b"\0"), "<i4").tolist()
    _, version, positions, vocab_size, layers, heads, width, padded_vocab_size = header
    if version not in _LLMC_DTYPES:
        raise ValueError(f"it is version {version} of llm.c's format: export it again as 3 (float32) or 5 (bfloat16)")
    dtype = _LLMC_DTYPES[version]
    modules = {"ln_1": (width,), "attn.c_attn": (3 * width, width), "attn.c_proj": (width, width)}
    modules |= {"ln_2": (width,), "mlp.c_fc": (4 * width, width), "mlp.c_proj": (width, 4 * width)}
    block_size = sum(math.prod(shape) + shape[0] for shape in modules.values())
    itemsize, size = jnp.dtype(dtype).itemsize, os.fstat(file.fileno()).st_size
    expected = _LLMC_HEADER_BYTES + ((padded_vocab_size + positions + 2) * width + layers * block_size) * itemsize
    if min(header) < 1 or vocab_size > padded_vocab_size or size != expected:
        raise ValueError(DAMAGED.format(f"its header implies {expected:,} bytes, and it has {size:,}"))

    shapes: dict[str, tuple[int, ...]] = {"wte.weight": (padded_vocab_size, width), "wpe.weight": (positions, width)}
    for module, shape in modules.items():
        shapes |= {f"h.{layer}.{module}.weight": shape for layer in range(layers)}
        shapes |= {f"h.{layer}.{module}.bias": shape[:1] for layer in range(layers)}
    tensors, offset = {}, _LLMC_HEADER_BYTES
    for name, shape in (shapes | {"ln_f.weight": (width,), "ln_f.bias": (width,)}).items():
        tensor = stored_at(file, offset, (vocab_size, width) if name == "wte.weight" else shape, dtype)
        tensors[name] = tensor.transposed() if name.startswith("h.") else tensor
        offset += math.prod(shape) * itemsize
    fields = {"vocab_size": vocab_size, "n_positions": positions, "n_embd": width, "n_layer": layers, "n_head": heads}
    return Weights(tensors, fields)
