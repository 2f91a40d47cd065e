"""Random operands and masks for attention."""

import jax.numpy as jnp
import numpy as np
import pytest

from tests.parity.rule import KERNELS, normal

DIMS = [32, 40, 96, 128, 160, 192, 224, 256]  # beside 64, which most tests use
on_a_card = pytest.mark.skipif(KERNELS == "interpret", reason="the interpreter would take too long")


def interpreting_only(few, values):
    """Parameters that all run on a card, and of which the interpreter takes a few."""
    return [value if value in few else pytest.param(value, marks=on_a_card) for value in values]


def operands(q_length, kv_length=None, *, batch=1, heads=1, kv_heads=None, dim=64, dtype=np.float16, scale=1.0):
    kv_shape = (batch, kv_length or q_length, kv_heads or heads, dim)
    q = normal(0, (batch, q_length, heads, dim), dtype, scale)
    return q, normal(1, kv_shape, dtype, scale), normal(2, kv_shape, dtype)


def padded_with_nan(array, lengths):
    return jnp.where((np.arange(array.shape[1]) < np.asarray(lengths)[:, None])[..., None, None], array, jnp.nan)


def segments(*lengths):
    """The ids of one packed row."""
    return np.repeat(np.arange(len(lengths)), lengths)[None]


def paged(cache, table):
    """[layers, B, heads, capacity, dim] -> a pool of pages, in the order of `table`."""
    layers, batch, heads, _, dim = cache.shape
    pages = np.asarray(cache).reshape(layers, batch, heads, table.shape[1], -1, dim).swapaxes(2, 3)
    return jnp.asarray(pages.reshape(layers, table.size, heads, -1, dim)[:, table.ravel().argsort()])
