"""Ways in which people change a model. Each takes (model, rng), and changes it in place or returns a new one."""

import jax
import numpy as np
from flax import nnx
from jax.tree_util import Partial

import gpt2_jax
from gpt2_jax.models import Linear
from gpt2_jax.models.hooks import sites

MATRICES = [("attn", "c_attn"), ("attn", "c_proj"), ("mlp", "c_fc"), ("mlp", "c_proj")]


class Scaled(nnx.Module):
    """Takes no keywords, so a fusion that reached it would raise."""

    def __init__(self, base):
        self.base = base

    def __call__(self, *inputs):
        return 1.5 * self.base(*inputs)


class ScaledBlock(Scaled):
    def __call__(self, x, attend, **options):
        return x + 0.5 * (self.base(x, attend, **options) - x)


class Clipped(Linear):
    def __call__(self, x):
        return super().__call__(x).clip(-0.5, 0.5)


def pick(rng, choices):
    return choices[int(rng.integers(len(choices)))]


def noise(rng, *shape, std=0.3):
    return jax.device_put(np.float32(std * rng.standard_normal(shape)))


def lora(linear, rng):
    outputs, inputs = linear.weight.shape
    zeros = lambda _, shape, dtype: np.zeros(shape, dtype)  # noqa: E731
    adapter = nnx.LoRA(
        inputs, 2, outputs, base_module=linear, a_initializer=zeros, b_initializer=zeros, rngs=nnx.Rngs(0)
    )
    adapter.lora_a, adapter.lora_b = (
        nnx.LoRAParam(noise(rng, inputs, 2, std=0.1)),
        nnx.LoRAParam(noise(rng, 2, outputs)),
    )
    return adapter


def add_lora(model, rng):
    branch, name = pick(rng, MATRICES)
    module = getattr(pick(rng, model.h), branch)
    setattr(module, name, lora(getattr(module, name), rng))


def subclass_a_linear(model, rng):
    branch, name = pick(rng, MATRICES)
    getattr(getattr(pick(rng, model.h), branch), name).__class__ = Clipped


def wrap_a_part(model, rng):
    block, name = pick(rng, model.h), pick(rng, ["ln_1", "attn", "ln_2", "mlp"])
    setattr(block, name, Scaled(getattr(block, name)))


def wrap_a_block(model, rng):
    model.h[-1] = ScaledBlock(model.h[-1])


def wrap_the_last_norm(model, rng):
    model.ln_f = Scaled(model.ln_f)


def drop_a_block(model, rng):
    model.h = nnx.List(list(model.h)[1:])


def change_the_activation(model, rng):
    pick(rng, model.h).mlp.activation = jax.numpy.tanh


def change_an_epsilon(model, rng):
    pick(rng, model.h).ln_1.epsilon = 0.5


def change_a_scale(model, rng):
    pick(rng, model.h).attn.scale = 0.01


def untie_the_head(model, rng):
    model.lm_head = nnx.Param(noise(rng, *model.wte.shape))


def add_a_hook(model, rng):
    def shift(amount, x, positions):
        return x * 0.5 + amount * positions.reshape(*positions.shape, *[1] * (x.ndim - 2)) * np.resize(
            [1, -1], x.shape[-1]
        )

    return gpt2_jax.with_hooks(model, {pick(rng, sites(len(model.h))): Partial(shift, 0.1)})


# These leave it a stock model.
def swap_a_parameter(model, rng):
    linear = pick(rng, model.h).mlp.c_fc
    linear.weight = nnx.Param(noise(rng, *linear.weight.shape))


def update_in_place(model, rng):
    pick(rng, model.h).ln_2.weight[...] *= 2


def set_a_window(model, rng):
    model.window = 2


STRUCTURAL = [
    *(add_lora, subclass_a_linear, wrap_a_part, wrap_a_block, wrap_the_last_norm, drop_a_block),
    *(change_the_activation, change_an_epsilon, change_a_scale, untie_the_head, add_a_hook),
]
EVERY = [*STRUCTURAL, swap_a_parameter, update_in_place, set_a_window]
