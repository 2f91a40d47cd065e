"""Files that torch.save wrote, read without torch and without running any code of theirs.

Such a file is a pickle in which each tensor is a view (offset, shape, strides) of a flat storage that is kept outside
the pickle. Since PyTorch 1.6 the pickle and the storages are members of a zip archive. Before, they lay end to end.
"""

import collections
import functools
import io
import math
import os
import pickle
import pickletools
import struct
import zipfile
from typing import Any, BinaryIO, NamedTuple

import jax.numpy as jnp
import numpy as np

from gpt2_jax.checkpoint.tensors import DAMAGED, Tensor, Weights, stored_at

ZIP_MAGIC = b"PK\x03\x04"
_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
_MAX_PICKLE_BYTES = 16 << 20  # A model and its optimizer take about 300 bytes a tensor.
_DTYPES = {"Double": "float64", "Float": "float32", "Half": "float16", "BFloat16": "bfloat16", "Bool": "bool"}
_DTYPES |= {"Long": "int64", "Int": "int32", "Short": "int16", "Char": "int8", "Byte": "uint8"}
# Where training scripts put the weights, beside the optimizer's state and the step.
_STATE_KEYS = ("model", "state_dict", "model_state_dict", "module")
_DAMAGE = pickle.UnpicklingError, zipfile.BadZipFile, NotImplementedError, struct.error, LookupError, OverflowError


class _Storage(NamedTuple):
    key: str
    dtype: str
    size: int


class _View(NamedTuple):
    storage: _Storage
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


class _Unpickler(pickle.Unpickler):
    """A pickle can call only what `find_class` gives it, and that is never anything but a maker of plain data."""

    def __init__(self, data: io.BytesIO) -> None:
        # pickle sets memory aside for whatever length or memo index a file states, so those are checked first.
        start = data.tell()
        try:
            for count, (opcode, argument, _) in enumerate(pickletools.genops(data)):
                if opcode.name.startswith("EXT") or (opcode.name.endswith("PUT") and int(argument or 0) > count):
                    raise ValueError(f"{opcode.name} {argument}")
        except ValueError as error:
            raise pickle.UnpicklingError(error) from None
        end = data.tell()
        data.seek(start)
        super().__init__(io.BytesIO(data.read(end - start)), encoding="utf-8")
        self.storages: dict[str, _Storage] = {}

    def find_class(self, module: str, name: str) -> Any:
        # Each function is a new one, since a pickle can also set attributes on what it is given.
        match module, name:
            case "collections", "OrderedDict":
                return collections.OrderedDict
            case ("torch", "Size") | ("builtins" | "__builtin__", "set"):
                return lambda items=(): tuple(items)
            case "torch._utils", "_rebuild_tensor" | "_rebuild_tensor_v2":
                return lambda storage, offset, shape, strides, *_: _View(storage, offset, shape, strides)
            case "torch._utils", "_rebuild_parameter":
                return lambda tensor, *_: tensor
            case "torch" | "torch.cuda", _ if name.endswith("Storage") and name.removesuffix("Storage") in _DTYPES:
                return _DTYPES[name.removesuffix("Storage")]
        raise ValueError(
            f"it asks for {f'{module}.{name}'!r}, and only tensors and plain containers are read, since anything else"
            " could run code. If you trust the file, open it with torch and save the model's state_dict() alone"
        )

    def persistent_load(self, saved: Any) -> _Storage:
        kind, dtype, key, _device, size, *slice_of = saved
        if kind != "storage" or dtype not in _DTYPES.values() or type(size) is not int or size < 0 or any(slice_of):
            raise pickle.UnpicklingError("a reference to something other than a storage")
        return self.storages.setdefault(key, _Storage(key, dtype, size))


def read_pickle(file: BinaryIO) -> Weights:
    """A state dict, a dict that holds one, or nanoGPT's ckpt.pt."""
    try:
        is_zip = os.pread(file.fileno(), len(ZIP_MAGIC), 0) == ZIP_MAGIC
        content, starts = _read_zip(file) if is_zip else _read_legacy(file)
    except _DAMAGE as error:
        raise ValueError(DAMAGED.format(error)) from None
    if not isinstance(content, dict):
        raise ValueError("it does not hold a dict of tensors: save the model's state_dict()")
    state = next((content[key] for key in _STATE_KEYS if isinstance(content.get(key), dict)), content)
    tensors = {name: _tensor(file, starts, name, view) for name, view in state.items() if isinstance(view, _View)}
    if isinstance(arguments := content.get("model_args"), dict) and "block_size" in arguments:
        return _from_nanogpt(tensors, arguments)
    return Weights(tensors)


def _read_zip(file: BinaryIO) -> tuple[Any, dict[_Storage, int]]:
    """The unpickled object, and where in the file each storage starts."""
    archive = zipfile.ZipFile(file)
    members = {member.filename.partition("/")[2]: member for member in archive.infolist()}

    def start(name: str, size: int) -> int:
        member = members[name]
        if member.compress_type != zipfile.ZIP_STORED:
            raise ValueError("it has been compressed: use the file as torch.save wrote it")
        # The data follows a header of 30 bytes, which ends with the lengths of two more fields.
        lengths = struct.unpack("<HH", os.pread(file.fileno(), 4, max(member.header_offset, 0) + 26))
        begin = member.header_offset + 30 + sum(lengths)
        if member.header_offset < 0 or begin + size > file_size or size > member.file_size:
            raise pickle.UnpicklingError(f"{name!r} is shorter than it should be")
        return begin

    def read(name: str) -> bytes:
        size = min(members[name].file_size, _MAX_PICKLE_BYTES)
        return os.pread(file.fileno(), size, start(name, size))

    file_size = os.fstat(file.fileno()).st_size
    if "byteorder" in members and read("byteorder") != b"little":
        raise ValueError("it is big-endian: save it as safetensors")
    unpickler = _Unpickler(io.BytesIO(read("data.pkl")))
    content = unpickler.load()
    return content, {storage: start(f"data/{key}", _bytes(storage)) for key, storage in unpickler.storages.items()}


def _read_legacy(file: BinaryIO) -> tuple[Any, dict[_Storage, int]]:
    """Five pickles (a magic number, a version, the system, the object, its storages' keys), then the storages."""
    data = io.BytesIO(file.read(_MAX_PICKLE_BYTES))
    if _Unpickler(data).load() != _LEGACY_MAGIC:
        raise ValueError("it is a pickle, but torch.save did not write it")
    _Unpickler(data).load()
    if not _Unpickler(data).load()["little_endian"]:
        raise ValueError("it is big-endian: save it as safetensors")
    content = (unpickler := _Unpickler(data)).load()
    keys, starts, offset = _Unpickler(data).load(), {}, data.tell()
    for storage in (unpickler.storages[key] for key in keys):
        starts[storage] = offset + 8  # after its size
        stated, offset = os.pread(file.fileno(), 8, offset), offset + 8 + _bytes(storage)
        if stated != storage.size.to_bytes(8, "little") or offset > os.fstat(file.fileno()).st_size:
            raise pickle.UnpicklingError(f"the storage {storage.key!r} is not of the size that it should be")
    return content, starts


def _bytes(storage: _Storage) -> int:
    return storage.size * jnp.dtype(storage.dtype).itemsize


def _tensor(file: BinaryIO, starts: dict[_Storage, int], name: str, view: _View) -> Tensor:
    """Checks that the view stays inside its storage, and claims no more elements than that has."""
    storage, offset, shape, strides = view.storage, view.offset, tuple(view.shape), tuple(view.strides)
    outside = ValueError(DAMAGED.format(f"the sizes or strides of {name!r} point outside its data"))
    if not isinstance(storage, _Storage) or storage not in starts or len(shape) != len(strides):
        raise outside
    if not all(type(number) is int and number >= 0 for number in (offset, *shape, *strides)):
        raise outside
    span = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True)) if all(shape) else 0
    if offset + span > storage.size or math.prod(shape) > storage.size:
        raise outside
    itemsize = jnp.dtype(storage.dtype).itemsize
    flat = stored_at(file, starts[storage] + offset * itemsize, (span,), storage.dtype)

    def read() -> np.ndarray:
        return np.ndarray(shape, jnp.dtype(storage.dtype), flat.read(), strides=[step * itemsize for step in strides])

    return Tensor(shape, storage.dtype, read)


def _from_nanogpt(saved: dict[str, Tensor], arguments: dict[str, Any]) -> Weights:
    """nanoGPT's blocks have the exact GELU, matrices that are [out, in], and by default no biases."""
    tensors = {}
    for name, tensor in saved.items():
        in_block, is_weight = ".h." in name, name.endswith(".weight")
        tensors[name] = tensor.transposed() if in_block and is_weight else tensor
        if is_weight and (in_block or ".ln_f." in name) and not arguments.get("bias", True):
            zeros = Tensor(tensor.shape[:1], "float32", functools.partial(np.zeros, tensor.shape[:1], np.float32))
            tensors.setdefault(name.removesuffix("weight") + "bias", zeros)
    fields = {name: arguments[name] for name in ("vocab_size", "n_embd", "n_layer", "n_head")}
    return Weights(tensors, fields | {"n_positions": arguments["block_size"], "activation_function": "gelu"})
