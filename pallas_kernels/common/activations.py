"""The activation functions by name, in jax.numpy and for the inside of a Mosaic GPU kernel."""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.common.mosaic import LOG2_E

type Activation = Callable[[jax.Array], jax.Array]

# GPT-2's GELU is x (1 + tanh(u)) / 2, which equals x sigmoid(2u), where 2u = GELU_LINEAR x + GELU_CUBIC x ** 3.
GELU_LINEAR = 2 * math.sqrt(2 / math.pi)
GELU_CUBIC = 0.044715 * GELU_LINEAR


def gelu_tanh(x: jax.Array) -> jax.Array:
    """Written with a sigmoid, because XLA hands the tanh form to cuBLAS, whose GELU is coarser than float32."""
    return x * lax.logistic(x * (GELU_LINEAR + GELU_CUBIC * (x * x)))


ACTIVATIONS: dict[str, Activation] = {
    "gelu_tanh": gelu_tanh,
    "gelu": functools.partial(jax.nn.gelu, approximate=False),
    "relu": jax.nn.relu,
    "silu": jax.nn.silu,
}


def mosaic_gelu_tanh(x: jax.Array) -> jax.Array:
    """Written with a sigmoid, because the hardware's own tanh has only 11 bits."""
    return x * _gelu_sigmoid(x)


def mosaic_gelu_tanh_slope(x: jax.Array) -> jax.Array:
    sigmoid = _gelu_sigmoid(x)
    gelu = x * sigmoid
    return sigmoid + (gelu - gelu * sigmoid) * (GELU_LINEAR + 3 * GELU_CUBIC * (x * x))


def _gelu_sigmoid(x: jax.Array) -> jax.Array:
    return _reciprocal(1 + jnp.exp2(x * (-LOG2_E * GELU_LINEAR - LOG2_E * GELU_CUBIC * (x * x))))


def _mosaic_gelu(x: jax.Array) -> jax.Array:
    """x Phi(x), with the normal tail from Abramowitz and Stegun's formula 26.2.17, which is within 7.5e-8."""
    t = _reciprocal(1 + 0.2316419 * jnp.abs(x))
    series = t * (0.319381530 + t * (-0.356563782 + t * (1.781477937 + t * (-1.821255978 + t * 1.330274429))))
    tail = series * jnp.exp2(x * x * (-LOG2_E / 2)) * (2 * math.pi) ** -0.5
    return x * jnp.where(x < 0, tail, 1 - tail)


def _reciprocal(x: jax.Array) -> jax.Array:
    root = lax.rsqrt(x)
    return root * root  # one instruction and a multiply, where a division takes about ten


# These trade float32's last two bits for speed, so they suit the epilogue of a 16-bit matmul.
MOSAIC_ACTIVATIONS: dict[str, Activation] = {
    "gelu_tanh": mosaic_gelu_tanh,
    "gelu": _mosaic_gelu,
    "relu": lambda x: jnp.where(x < 0, 0.0, x),
    "silu": lambda x: x * _reciprocal(1 + jnp.exp2(x * -LOG2_E)),
}
