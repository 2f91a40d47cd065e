"""The layers that every family is built of, and when neighbouring layers may run as one kernel.

A user may replace any module. Only the classes here and in the model files, called stock, are known well enough to
fuse. Any other, a subclass too, is called with its plain arguments alone.
"""

from collections.abc import Callable
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import pallas_kernels as ops
from gpt2_jax.models.dropout import Dropout
from gpt2_jax.models.hooks import Hooks
from pallas_kernels.common import activations
from pallas_kernels.common.backend import Preferred
from pallas_kernels.common.quantized import Matrix, QuantizedMatrix

type Activation = Callable[[jax.Array], jax.Array]

# By config.json's names, of which five mean the tanh approximation of GELU.
ACTIVATIONS: dict[str, Activation] = {
    **dict.fromkeys(
        ("gelu_new", "gelu_pytorch_tanh", "gelu_fast", "gelu_accurate", "gelu_python_tanh"),
        activations.ACTIVATIONS["gelu_tanh"],
    ),
    **{name: activations.ACTIVATIONS[name] for name in ("gelu", "relu", "silu")},
    "swish": activations.ACTIVATIONS["silu"],
}


class Stock(nnx.Module):
    """The base of our own layers."""

    classes: ClassVar[set[type]] = set()

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if cls.__module__.startswith(__package__):
            Stock.classes.add(cls)


def is_stock(*modules: object) -> bool:
    return all(type(module) in Stock.classes for module in modules)


def is_variable(node: object) -> bool:
    return isinstance(node, nnx.Variable)


def stored(weight: Any) -> Any:
    """The array in a parameter, or the `Int8Matrix` or `Int4Matrix` that quantising put in its place, or None."""
    return jax.tree.map(lambda part: part[...], weight, is_leaf=is_variable)


def in_dtype(weight: Any, dtype: np.dtype) -> Matrix:
    """`stored`, in the dtype that it is multiplied in, should the user have put in an array of another."""
    matrix = stored(weight)
    return matrix if isinstance(matrix, QuantizedMatrix) else matrix.astype(dtype)


def normal(rngs: nnx.Rngs, shape: tuple[int, int], std: float, dtype: np.dtype) -> nnx.Param:
    return nnx.Param((jax.random.normal(rngs.params(), shape) * std).astype(dtype))


class Linear(Stock):
    """x weight^T + bias, multiplied in `dtype`. The weight is [out, in]. The keywords of a call are `ops.linear`'s."""

    def __init__(
        self, inputs: int, outputs: int, std: float, *, bias: bool = True, dtype: np.dtype, backend: str, rngs: nnx.Rngs
    ) -> None:
        self.weight = normal(rngs, (outputs, inputs), std, dtype)
        self.bias = nnx.data(nnx.Param(jnp.zeros(outputs, jnp.float32)) if bias else None)
        self.dtype, self.backend = dtype, backend

    def __call__(self, x: jax.Array, **fused: Any) -> jax.Array:
        return ops.linear(x.astype(self.dtype), *self.arrays, **fused, backend=Preferred(self.backend))

    @property
    def arrays(self) -> tuple[Matrix, jax.Array | None]:
        return in_dtype(self.weight, self.dtype), stored(self.bias)


class Norm(Stock):
    """Reads the float32 residual stream, and writes `dtype`, which the next matrix is multiplied in."""

    def __init__(self, width: int, epsilon: float, dtype: np.dtype, backend: str) -> None:
        self.weight = nnx.Param(jnp.ones(width, jnp.float32))
        self.epsilon, self.dtype, self.backend = epsilon, dtype, backend

    @property
    def _options(self) -> dict[str, Any]:
        return {"epsilon": self.epsilon, "out_dtype": self.dtype, "backend": self.backend}


class LayerNorm(Norm):
    def __init__(self, width: int, epsilon: float, dtype: np.dtype, backend: str) -> None:
        super().__init__(width, epsilon, dtype, backend)
        self.bias = nnx.Param(jnp.zeros(width, jnp.float32))

    def __call__(self, x: jax.Array, **fused: Any) -> Any:
        return ops.layer_norm(x, stored(self.weight), stored(self.bias), **fused, **self._options)


class RMSNorm(Norm):
    def __call__(self, x: jax.Array, **fused: Any) -> Any:
        return ops.rms_norm(x, stored(self.weight), **fused, **self._options)


def normalize(norm: Callable[..., Any], x: jax.Array) -> tuple[jax.Array, jax.Array]:
    """(norm(x), x). When the residual path uses this x, the norm's backward kernel adds the two paths' gradients."""
    return norm(x, pass_through=True) if is_stock(norm) else (norm(x), x)


def project(linear: Callable[..., jax.Array], x: jax.Array, residual: jax.Array | None) -> jax.Array:
    """A branch's last step: linear(x) in float32, plus the residual stream if that is given."""
    if is_stock(linear):
        return linear(x, residual=residual, out_dtype=jnp.float32)
    return linear(x).astype(jnp.float32) if residual is None else residual + linear(x)


def add_branch(
    x: jax.Array, branch: Callable[..., jax.Array], *inputs: Any, hooks: Hooks, dropout: Dropout
) -> jax.Array:
    """x + dropout(branch(*inputs)), with the branch's output passed through its hooks."""
    if not is_stock(branch):
        return x + dropout(hooks("out", branch(*inputs)))
    if "out" in hooks or dropout.rate:
        return x + dropout(hooks("out", branch(*inputs, hooks=hooks)))
    return branch(*inputs, hooks=hooks, residual=x)  # the sum is part of the branch's last matmul
