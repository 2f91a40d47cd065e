"""A model as a whole: its parameters by name, copies of it with one thing changed, and how it differs from stock."""

import functools
from collections.abc import Iterator, Mapping
from typing import Any

import jax
from flax import nnx
from jax.typing import DTypeLike

from gpt2_jax.models import dtypes
from gpt2_jax.models.config import Config, GPT2Config
from gpt2_jax.models.gpt2 import GPT2
from gpt2_jax.models.hooks import Hook, check_site
from gpt2_jax.models.layers import Linear, Norm, is_variable
from gpt2_jax.models.llama import Llama
from gpt2_jax.models.model import Model
from pallas_kernels.common.backend import check_name
from pallas_kernels.common.quantized import QuantizedMatrix

# By name, such as "h.0.attn.c_attn.weight" or "wte", in the model's own layout.
type Parameters = dict[str, Any]


def family(config: Config) -> type[Model]:
    return GPT2 if isinstance(config, GPT2Config) else Llama


def abstract_model(config: Config, *, dtype: DTypeLike | None = None, backend: str = "auto", **options: Any) -> Model:
    """A stock model of shapes, which holds no memory. The options are `Model`'s."""
    return copied(_abstract_model(config, dtype=dtypes.matmul_dtype(dtype, backend), backend=backend, **options))


@functools.lru_cache(maxsize=32, typed=True)
def _abstract_model(config: Config, **options: Any) -> Model:
    return jax.eval_shape(lambda: family(config)(config, rngs=nnx.Rngs(0), **options))


def copied[M: nnx.Module](model: M) -> M:
    """New modules around the same arrays."""
    return jax.tree.map(lambda array: array, model)


def _names(model: Model) -> list[str | None]:
    """For each leaf, its name, or None if it belongs to a hook."""
    names: list[str | None] = []
    for path, node in jax.tree.leaves_with_path(model, is_leaf=is_variable):
        name = jax.tree_util.keystr(path, simple=True, separator=".")
        names += [None if name.startswith("hooks.") else name] * len(jax.tree.leaves(node))
    return names


def parameters(model: Model) -> Parameters:
    """Every array but the hooks'."""
    return {name: leaf for name, leaf in zip(_names(model), jax.tree.leaves(model), strict=True) if name}


def with_parameters[M: Model](model: M, values: Mapping[str, Any]) -> M:
    """A copy with these arrays in place of those of the same names."""
    leaves, structure = jax.tree.flatten(model)
    return jax.tree.unflatten(
        structure, [values.get(n or "", old) for n, old in zip(_names(model), leaves, strict=True)]
    )


def with_hooks[M: Model](model: M, hooks: Mapping[str, Hook]) -> M:
    """A model that shares these weights, and also runs each hook at its site, after any that is there already.

    A hook takes an activation [B, T, ...] and its tokens' positions [B, T], and returns the replacement. It must treat
    each token alone. If it is a pytree, such as `jax.tree_util.Partial(f, v)`, other values of `v` compile nothing.
    """
    if not isinstance(hooks, Mapping):
        raise ValueError(f"hooks must be a dict from sites to functions, such as {{'h.0': f}}, got {hooks!r}")
    result = copied(model)
    for site, hook in hooks.items():
        check_site(site, len(model.h))
        if not callable(hook):
            raise ValueError(f"the hook at {site!r} must be a function of (activation, positions), got {hook!r}")
        is_pytree = not jax.tree_util.all_leaves([hook])
        result.hooks[site] = (*result.hooks.get(site, ()), hook if is_pytree else jax.tree_util.Partial(hook))
    return result


def astype[M: Model](model: M, dtype: DTypeLike | None, backend: str | None = None) -> M:
    """A copy that multiplies in `dtype`, and with `backend` runs on that. The user's own modules stay as they are."""
    result = copied(model)
    check_name(backend := backend or model.backend)
    result.dtype, result.backend = dtypes.matmul_dtype(dtype, backend), backend
    table_dtype = dtypes.embedding_dtype(result.dtype)

    def cast(weight: Any, dtype: DTypeLike) -> Any:
        return (
            weight if isinstance(weight, QuantizedMatrix) else jax.tree.map(lambda array: array.astype(dtype), weight)
        )

    for name in vars(result).keys() & {"wte", "wpe", "lm_head"}:
        setattr(result, name, cast(getattr(result, name), table_dtype))
    for path, module in nnx.iter_modules(result):
        if isinstance(module, Linear | Norm) and path[0] != "hooks":
            module.dtype, module.backend = table_dtype if path[0] == "ln_f" else result.dtype, backend
            if isinstance(module, Linear):
                module.weight = cast(module.weight, module.dtype)
    return result


def differences(model: Model) -> list[str]:
    """What sets the model apart from the one that its config describes, other than the values of its weights."""
    options = {name: getattr(model, name) for name in ("dtype", "backend", "window", "cache_dtype")}
    found = [f"it has a hook at {site!r}" for site in model.hooks]
    found += _compare("the model", model, abstract_model(model.config, **options))
    if not found:
        weights = [module.weight for _, module in nnx.iter_modules(model) if isinstance(module, Linear)]
        tables = [table for table in (model.wte, model.lm_head) if table is not None]
        kinds = {(type(weight), getattr(weight, "group_size", None)) for weight in weights if _is_quantized(weight)}
        if len(kinds) > 1 or len(set(map(_is_quantized, weights + tables))) > 1:
            found.append("its matrices are not all quantised alike")
    return found


def _is_quantized(weight: object) -> bool:
    return isinstance(weight, QuantizedMatrix)


def _compare(name: str, ours: Any, stock: Any) -> Iterator[str]:
    if is_variable(stock) and (is_variable(ours) or _is_quantized(ours) or isinstance(ours, jax.Array)):
        if (shape := tuple(ours.shape)) != stock.shape:
            yield f"{name} has shape {shape}, where the config gives {stock.shape}"
    elif isinstance(stock, nnx.List) and isinstance(ours, nnx.List) and len(ours) != len(stock):
        yield f"it has {len(ours)} blocks, where the config gives {len(stock)}"
    elif isinstance(stock, nnx.Module) and type(ours) is type(stock):
        prefix = "" if isinstance(stock, Model) else f"{name}."
        for key in dict.fromkeys([*vars(stock), *vars(ours)]):
            if key not in ("hooks", "backend") and not key.startswith("_"):
                yield from _compare(prefix + key, vars(ours).get(key), vars(stock).get(key))
    elif _describe(ours) != _describe(stock) or ours != stock:  # in this order, so that arrays are never compared
        yield f"{name} is {_describe(ours)}, where the config gives {_describe(stock)}"


def _describe(value: Any) -> str:
    if isinstance(value, nnx.Module | nnx.Variable | jax.Array):
        return f"a {type(value).__name__}"
    return getattr(value, "__name__", repr(value))
