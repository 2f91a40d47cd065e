"""A model taken apart: its parameters as a plain dictionary, and all the rest as one hashable value."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from flax import nnx

from gpt2_jax.config import GPT2Config
from gpt2_jax.model import GPT2

# By checkpoint name, such as "h.0.attn.c_attn.weight" or "wte", in the model's own layout.
type Parameters = dict[str, Any]


def parameters(model: GPT2) -> Parameters:
    # The last key of a path is the Param's own value.
    leaves = jax.tree.leaves_with_path(model)
    return {jax.tree_util.keystr(path[:-1], simple=True, separator="."): leaf for path, leaf in leaves}


@dataclasses.dataclass(frozen=True)
class Blueprint:
    """The arguments of `GPT2`."""

    config: GPT2Config
    dtype: np.dtype
    backend: str
    window: int | None
    cache_dtype: np.dtype | None

    @classmethod
    def of(cls, model: GPT2) -> "Blueprint":
        return cls(model.config, model.dtype, model.backend, model.window, model.cache_dtype)

    def build(self, values: Mapping[str, Any]) -> GPT2:
        """The model with these parameters, each cast to the dtype that it has there."""
        shapes, structure = _shapes(self)
        return jax.tree.unflatten(structure, [values[name].astype(shape.dtype) for name, shape in shapes.items()])


@functools.cache
def _shapes(blueprint: Blueprint) -> tuple[Parameters, Any]:
    model = nnx.eval_shape(lambda: GPT2(**vars(blueprint), rngs=nnx.Rngs(0)))
    return parameters(model), jax.tree.structure(model)
