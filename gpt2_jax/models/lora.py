"""LoRA: a frozen matrix W gets a small trainable update, W + (alpha / rank) B A, where A has only `rank` rows."""

import math
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from gpt2_jax.checks import check_integer
from gpt2_jax.models import dtypes
from gpt2_jax.models.layers import Linear, is_variable, stored
from gpt2_jax.models.model import Model
from gpt2_jax.models.names import saved_names, saved_rows
from gpt2_jax.models.structure import Parameters, copied
from pallas_kernels.common.quantized import QuantizedMatrix, dequantized

_MATRICES = (("attn", "c_attn"), ("attn", "c_proj"), ("mlp", "c_fc"), ("mlp", "c_proj"))
_HIGHEST_RANK = 1024


class AdapterParam(nnx.Param):
    """A parameter that belongs to the adapter. In a model that has any, training changes only these."""


class Update(nnx.Module):
    """(alpha / rank) b a, for a matrix's rows from `first_row` on. a is float32 [rank, in], and b [rows, rank]."""

    def __init__(self, a: jax.Array, b: jax.Array, alpha: float, first_row: int) -> None:
        self.a, self.b, self.alpha, self.first_row = AdapterParam(a), AdapterParam(b), alpha, first_row


class LoRALinear(nnx.Module):
    """A `Linear` and its updates. Where it stacks several of transformers' matrices, each has an update of its own."""

    def __init__(self, base: Linear, updates: Sequence[Update], ends_branch: bool) -> None:
        self.base, self.updates = base, nnx.List(updates)
        self.ends_branch = ends_branch  # If so its output joins the residual stream, and is float32.

    def __call__(self, x: jax.Array) -> jax.Array:
        x = x.astype(self.base.dtype)
        y, (a, b) = self.base(x, out_dtype=jnp.float32 if self.ends_branch else None), self.factors()
        return y + _multiply(_multiply(x, a.T), b.T, y.dtype)

    def factors(self) -> tuple[jax.Array, jax.Array]:
        """The updates as one product, in the base's dtype: a [ranks, in], and a block-diagonal, scaled b."""
        outputs, columns = self.base.weight.shape[0], []
        for update in self.updates:
            rows, rank = (b := update.b[...]).shape
            padding = update.first_row, outputs - update.first_row - rows
            columns.append(jnp.pad(b * (update.alpha / rank), (padding, (0, 0))))
        a = jnp.concatenate([update.a[...] for update in self.updates], dtype=self.base.dtype)
        return a, jnp.concatenate(columns, axis=1, dtype=self.base.dtype)


def _multiply(left: jax.Array, right: jax.Array, dtype: np.dtype | None = None) -> jax.Array:
    """A GPU would otherwise round float32 operands to 11 bits."""
    precision = "highest" if left.dtype == jnp.float32 else None
    return jnp.matmul(left, right, precision=precision, preferred_element_type=dtype)


class Target(NamedTuple):
    """One of the blocks' matrices as transformers has it, which may be a part of one of ours."""

    module: str  # our name, such as "h.0.attn.c_attn"
    rows: range
    inputs: int
    update: Update | None


def _matrices(model: Model) -> Iterator[tuple[str, Any, str]]:
    """(Our name, the module that holds it, its attribute there) of each matrix that the user has not replaced."""
    for layer, block in enumerate(model.h):
        for branch, name in _MATRICES:
            if type(getattr(holder := getattr(block, branch, None), name, None)) in (Linear, LoRALinear):
                yield f"h.{layer}.{branch}.{name}", holder, name


def lora_targets(model: Model) -> dict[str, Target]:
    """By transformers' name, every matrix that can take an update, with the one that it has."""
    targets = {}
    for module, holder, name in _matrices(model):
        linear, updates = getattr(holder, name), {}
        if isinstance(linear, LoRALinear):
            updates = {update.first_row: update for update in linear.updates}
            linear = linear.base
        outputs, inputs = linear.weight.shape
        for saved, rows in saved_rows(model.config, module, outputs).items():
            targets[saved] = Target(module, rows, inputs, updates.get(rows.start))
    return targets


def with_updates[M: Model](model: M, updates: Mapping[str, Update]) -> M:
    """A model that shares these weights, and adds to each matrix the update that has its name in `lora_targets`."""
    result = copied(model)
    for module, holder, name in list(_matrices(result)):
        if own := [updates[saved] for saved in saved_names(model.config, module) if saved in updates]:
            setattr(holder, name, LoRALinear(getattr(holder, name), own, ends_branch=name == "c_proj"))
    return result


def with_whole_parameters[M: Model](model: M, names: Collection[str]) -> M:
    """A model in which these parameters belong to the adapter: PEFT's `modules_to_save`."""

    def mark(path: Any, node: Any) -> Any:
        return AdapterParam(node[...]) if jax.tree_util.keystr(path, simple=True, separator=".") in names else node

    return jax.tree.map_with_path(mark, model, is_leaf=is_variable)


def add_lora[M: Model](
    model: M, *, rank: int, alpha: float | None = None, targets: str | Sequence[str] | None = None, seed: int = 0
) -> M:
    """A model that shares these weights, and has a new adapter, which changes nothing until it is trained.

    Args:
      alpha: an update is scaled by alpha / rank. None is `rank`.
      targets: the matrices to adapt, by the ends of their names, ours or transformers', or by a regular expression for
        a whole name of transformers'. None is every matrix of the blocks.
    """
    rank = check_integer("lora_rank", rank, 1, _HIGHEST_RANK)
    alpha = rank if alpha is None else alpha
    if isinstance(alpha, bool) or not isinstance(alpha, int | float) or not 0 < alpha < math.inf:
        raise ValueError(f"lora_alpha must be a number above 0, got {alpha!r}")
    if has_adapter(model):
        raise ValueError("the model has an adapter already: go on training that one, or merge it first")
    rng, updates = np.random.default_rng(seed), {}
    for name, target in _chosen(lora_targets(model), targets).items():
        # As PEFT starts: a as any new Linear, and b at zero.
        a = np.float32(rng.uniform(-1, 1, (rank, target.inputs)) * target.inputs**-0.5)
        b = np.zeros((len(target.rows), rank), np.float32)
        updates[name] = Update(jax.device_put(a), jax.device_put(b), float(alpha), target.rows.start)
    return with_updates(model, updates)


def _chosen(every: dict[str, Target], targets: str | Sequence[str] | None) -> dict[str, Target]:
    patterns = [".*"] if targets is None else [targets] if isinstance(targets, str) else targets
    if not isinstance(patterns, list | tuple | set) or not patterns or not all(isinstance(p, str) for p in patterns):
        raise ValueError(f"lora_targets must be a list of names or a regular expression, got {targets!r}")
    chosen: set[str] = set()
    for pattern in patterns:
        try:
            matches = re.compile(rf"(.*\.)?({pattern})").fullmatch
        except re.error as error:
            raise ValueError(f"lora_targets has {pattern!r}, which is not a regular expression ({error})") from None
        if not (found := {name for name, target in every.items() if matches(name) or matches(target.module)}):
            known = ", ".join(dict.fromkeys(name.split(".", 3)[3] for name in every))
            raise ValueError(f"lora_targets has {pattern!r}, which matches none of the blocks' matrices: {known}")
        chosen |= found
    return {name: target for name, target in every.items() if name in chosen}


def adapter_parameters(model: Model) -> Parameters:
    """Those of `parameters(model)` that belong to its adapter."""
    return {
        jax.tree_util.keystr(path, simple=True, separator="."): jax.tree.leaves(node)[0]
        for path, node in jax.tree.leaves_with_path(model, is_leaf=is_variable)
        if isinstance(node, AdapterParam)
    }


def has_adapter(model: Model) -> bool:
    return any(isinstance(node, AdapterParam) for node in jax.tree.leaves(model, is_leaf=is_variable))


def without_updates[M: Model](model: M) -> M:
    """The model with each `LoRALinear` as its base. Modules that the adapter replaced whole stay as they are."""
    return jax.tree.map(lambda node: node.base if _is_lora(node) else node, model, is_leaf=_is_lora)


def merged[M: Model](model: M) -> M:
    """A model with no adapter that computes the same. Over a quantised base, that takes floats for every matrix."""
    if not has_adapter(model):
        return model
    result = copied(jax.tree.map(lambda node: _merge(node) if _is_lora(node) else node, model, is_leaf=_is_lora))
    for _, module in list(nnx.iter_modules(result)):
        for name, value in list(vars(module).items()):
            if isinstance(value, AdapterParam | QuantizedMatrix):
                dtype = dtypes.embedding_dtype(model.dtype) if module is result else model.dtype
                setattr(module, name, nnx.Param(dequantized(stored(value), dtype)))
    return result


def _is_lora(node: Any) -> bool:
    return type(node) is LoRALinear


def _merge(module: LoRALinear) -> Linear:
    linear = copied(module.base)
    linear.weight = nnx.Param(_merged_weight(module))
    return linear


@jax.jit
def _merged_weight(module: LoRALinear) -> jax.Array:
    """This compiles for each of a block's four shapes, whatever the depth.

    Training may merge at every step. In float32, that product and its gradients would not use the tensor cores.
    """
    (a, b), dtype = module.factors(), module.base.dtype
    return dequantized(stored(module.base.weight), dtype).astype(dtype) + _multiply(b, a)
