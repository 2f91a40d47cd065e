"""A model's parameters as a checkpoint's tensors, both ways. `_layout` says where each one is, for both."""

import dataclasses
import functools
import math
import os
import re
import zlib
from collections.abc import Collection, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from gpt2_jax.checkpoint.tensors import Tensor
from gpt2_jax.devices import NO_AUTOTUNING
from gpt2_jax.models import Config, GPT2Config, Model, parameters, with_parameters
from gpt2_jax.models.names import body_prefix, saved_names, saved_rows
from gpt2_jax.quantize import QuantizationConfig
from pallas_kernels.common.backend import default_device

# (module, part), of such names as "wte", "h.0.ln_1.bias" and "h.0.mlp.c_fc.weight.scales"
_PARAMETER = re.compile(r"((?:h\.\d+\.)?(?:attn\.|mlp\.)?\w+)(?:\.weight)?(?:\.(\w+))?")
_VOCABULARY_AXES = {"": 0, "codes": 0, "scales": 0, "outliers": 1}  # by part of the embedding or head
HEAD, _CHECKSUM = "lm_head.weight", "crc32"

# Tensors that cannot change the logits: masks and other buffers, an encoder's way in, and the heads of other tasks.
_SKIPPED = re.compile(
    r"(.*\.)?(attn\.bias|attn\.masked_bias|rotary_emb\.inv_freq|position_ids"
    r"|(crossattention|ln_cross_attn|score|classifier|qa_outputs|multiple_choice_head|v_head)\..*)"
)
FLOATS = ("float64", "float32", "float16", "bfloat16")
_MAX_THREADS = 8
_SAME_MODEL = "check that config.json and the weights come from the same model"


class _Place(NamedTuple):
    """Where a checkpoint keeps one parameter."""

    shapes: dict[str, tuple[int, ...]]  # the tensors that are stacked along their rows to make it, without padding
    transposed: bool


def _layout(model: Model) -> dict[str, _Place]:
    config, is_quantized, layout = model.config, QuantizationConfig.of(model), {}
    for parameter, array in parameters(model).items():
        (module, part), shape = _PARAMETER.findall(parameter)[0], list(array.shape)
        if module in ("wte", "lm_head") and part in _VOCABULARY_AXES:
            shape[_VOCABULARY_AXES[part]] = config.vocab_size
        # Quantised codes stay stacked, [out, in], under the name of a float weight. transformers then refuses their
        # shape, where it would make up a weight that was missing.
        parts = (
            {saved_names(config, module)[0]: range(shape[0])} if is_quantized else saved_rows(config, module, shape[0])
        )
        suffix = "weight" if part in ("", "codes", "pairs") else part
        shapes = {f"{name}.{suffix}": (len(rows), *shape[1:]) for name, rows in parts.items()}
        # GPT-2's blocks hold their matrices as [in, out].
        if transposed := isinstance(config, GPT2Config) and module.startswith("h.") and not is_quantized:
            shapes = {name: shape[::-1] for name, shape in shapes.items()}
        layout[parameter] = _Place(shapes, transposed)
    return layout


def fit_to_tensors(config: Config, saved: Mapping[str, Tensor]) -> tuple[Config, dict[str, Tensor]]:
    """The tensors under transformers' own names, and the config with its head untied if they have one of its own."""
    body = body_prefix(config)
    # torch.compile puts _orig_mod in names. A wrapper, such as DistributedDataParallel, puts its own name before them.
    saved = {name.replace("_orig_mod.", ""): tensor for name, tensor in saved.items()}
    first = saved_names(config, "h.0.ln_1")[0].removeprefix(body) + ".weight"
    bodies = sorted(name.removesuffix(first) for name in saved if f".{name}".endswith(f".{first}")) or [body]
    if len(bodies) > 1:
        raise ValueError(f"the weights hold several models, under {bodies[0]!r} and {bodies[1]!r}: save one alone")
    tensors = {}
    for name, tensor in saved.items():
        inner, outer = name.removeprefix(bodies[0]), name.removeprefix(bodies[0].removesuffix(body))
        if outer.startswith(("lm_head.", _CHECKSUM)):
            tensors[outer] = tensor
        elif not _SKIPPED.fullmatch(inner):
            tensors[body + inner if name.startswith(bodies[0]) else name] = tensor
    # A tied pair may be saved under either name, or both. People also train a head apart, and still call it tied.
    if config.tie_word_embeddings and (head := tensors.pop(HEAD, None)):
        embedding = tensors.setdefault(saved_names(config, "wte")[0] + ".weight", head)
        if head is not embedding and not _equal(head, embedding):
            return dataclasses.replace(config, tie_word_embeddings=False), tensors | {HEAD: head}
    return config, tensors


def _equal(a: Tensor, b: Tensor) -> bool:
    """Bit for bit, which NumPy does quickly in any dtype."""
    if a.shape != b.shape or a.dtype != b.dtype or a.dtype not in FLOATS:
        return False
    bits = f"u{jnp.dtype(a.dtype).itemsize}"
    return np.array_equal(a.read().view(bits), b.read().view(bits))


def fill_parameters(shapes: Model, tensors: Mapping[str, Tensor]) -> Model:
    """Gives a model of shapes its values, on the default device. Few tensors are on the host at any one time."""
    layout, leaves, tensors = _layout(shapes), parameters(shapes), dict(tensors)
    checksum = tensors.pop(_CHECKSUM, None)
    if bool(checksum) != bool(QuantizationConfig.of(shapes)):
        raise ValueError(f"the weights are not quantised as config.json says: {_SAME_MODEL}")
    _check_tensors(layout, leaves, tensors)
    if checksum and not np.array_equal(checksum.read(), _checksum(tensors[name].read() for name in sorted(tensors))):
        raise ValueError("the weights are damaged, since they do not match their checksum: copy or download them again")
    device = default_device()

    def load(parameter: str) -> jax.Array:
        place, leaf = layout[parameter], leaves[parameter]
        parts = [tensors[name].read() for name in place.shapes]
        with jax.default_device(device), np.errstate(over="ignore"):  # A new thread does not inherit the caller's.
            # NumPy transposes, and casts to float16, slowly and on one core. XLA compiles once for each shape.
            convert = _convert_on_device if leaf.ndim == 2 and not checksum else functools.partial(_convert, xp=np)
            array, is_finite = convert(parts, place.transposed, leaf.shape, leaf.dtype)
            if not is_finite:
                raise _not_finite(dict(zip(place.shapes, parts, strict=True)), leaf.dtype)
            return jax.device_put(array)

    # The largest go first, while there is most room for a tensor to exist in two forms.
    order = sorted(layout, key=lambda parameter: -math.prod(leaves[parameter].shape))
    with ThreadPoolExecutor(min(_MAX_THREADS, os.cpu_count() or 1)) as pool:
        return with_parameters(shapes, dict(zip(order, pool.map(load, order), strict=True)))


def _convert(parts: list[Any], transposed: bool, shape: tuple[int, ...], dtype: np.dtype, xp: Any = jnp) -> Any:
    """(The parameter, whether it is finite). Its vocabulary is padded with zeros."""
    array = xp.concatenate([(part.T if transposed else part).astype(dtype) for part in parts])
    array = xp.pad(array, [(0, padded - real) for padded, real in zip(shape, array.shape, strict=True)])
    return array, xp.isfinite(array).all()


_convert_on_device = jax.jit(_convert, static_argnums=(1, 2, 3), compiler_options=NO_AUTOTUNING)


def _check_tensors(layout: Mapping[str, _Place], leaves: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> None:
    for parameter, place in layout.items():
        dtype = leaves[parameter].dtype
        dtypes = FLOATS if jnp.issubdtype(dtype, jnp.floating) else (dtype.name,)
        for name, shape in place.shapes.items():
            if (tensor := tensors.get(name)) is None:
                raise ValueError(f"the weights have no tensor {name}: {_SAME_MODEL}")
            if tensor.shape != shape:
                raise ValueError(f"{name} has shape {tensor.shape}, but config.json implies {shape}: {_SAME_MODEL}")
            if tensor.dtype not in dtypes:
                raise ValueError(f"{name} is {tensor.dtype}, and must be {' or '.join(dtypes)}")
    if unused := sorted(tensors.keys() - {name for place in layout.values() for name in place.shapes}):
        others = f" and {len(unused) - 1} more" if len(unused) > 1 else ""
        raise ValueError(
            f"config.json has no place for the tensor {unused[0]!r}{others}, which may change the output:"
            f" {_SAME_MODEL}, or save the weights without what the model does not use"
        )


def _not_finite(parts: Mapping[str, np.ndarray], dtype: np.dtype) -> FloatingPointError:
    if name := next((name for name, part in parts.items() if not np.isfinite(part).all()), None):
        return FloatingPointError(
            f"the tensor {name} holds NaN or infinity, as when training has diverged: use weights from before that"
        )
    largest, name = max((float(np.abs(part).max()), name) for name, part in parts.items())
    remedy = "use dtype='float32' (--dtype float32)" if dtype != np.float32 else "use other weights"
    return FloatingPointError(f"the tensor {name} holds {largest:.3g}, which is too large for {dtype}: {remedy}")


def finite(name: str, array: np.ndarray, dtype: DTypeLike) -> np.ndarray:
    """The tensor in `dtype`, if it is finite there."""
    with np.errstate(over="ignore"):
        if not np.isfinite(cast := np.ascontiguousarray(array, jnp.dtype(dtype))).all():
            raise _not_finite({name: array}, cast.dtype)
    return cast


def parameters_in(model: Model, names: Collection[str]) -> set[str]:
    """The parameters that have a part in tensors of these names."""
    return {parameter for parameter, place in _layout(model).items() if not place.shapes.keys().isdisjoint(names)}


def to_tensors(
    model: Model, *, dtype: DTypeLike | None = None, only: Collection[str] | None = None
) -> dict[str, np.ndarray]:
    """Every parameter, or `only` those. With no `dtype`, each is in the one that the model has it in."""
    tensors, arrays = {}, parameters(model)
    for parameter, place in _layout(model).items():
        if only is None or parameter in only:
            array, start = np.asarray(arrays[parameter].T if place.transposed else arrays[parameter]), 0
            for name, shape in place.shapes.items():
                tensors[name] = finite(
                    name, array[start:][tuple(map(slice, shape))], array.dtype if dtype is None else dtype
                )
                start += shape[0]
    if only is None and QuantizationConfig.of(model):
        tensors[_CHECKSUM] = _checksum([tensors[name] for name in sorted(tensors)])
    return tensors


def _checksum(arrays: Iterable[np.ndarray]) -> np.ndarray:
    """Any byte is a valid code, so nothing else would show that one had changed."""
    return np.array(
        [functools.reduce(lambda crc, array: zlib.crc32(array.view(np.uint8).data, crc), arrays, 0)], np.uint32
    )
