"""Everything that a training step reads and changes, and where on a mesh each part lives."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.sharding import Mesh
from jax.typing import DTypeLike

from gpt2_jax import devices, dtypes
from gpt2_jax.blueprint import Blueprint, Parameters, parameters
from gpt2_jax.model import GPT2

# Low enough that the real weights do not overflow in the first steps, which a short run cannot spare.
_FIRST_SCALE = 2.0**12
_LARGEST_SCALE = 2.0**24
_STEPS_TO_DOUBLE = 500


class LossScale(NamedTuple):
    """The power of two that the loss is multiplied by, so that float16 can hold small gradients."""

    value: jax.Array
    good_steps: jax.Array  # since the last overflow

    def after(self, finite: jax.Array) -> "LossScale":
        """Halves at an overflow, and doubles after many steps with none."""
        good_steps = jnp.where(finite, self.good_steps + 1, 0)
        factor = jnp.where(finite, jnp.where(good_steps % _STEPS_TO_DOUBLE == 0, 2, 1), 0.5)
        return LossScale(jnp.clip(self.value * factor, 1, _LARGEST_SCALE), good_steps)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class TrainState:
    """A pytree of plain arrays. Each step casts `parameters` to the model that `blueprint` describes."""

    parameters: Parameters  # the float32 master weights, by checkpoint name
    optimizer_state: optax.OptState
    step: jax.Array  # the batches seen, skipped ones included
    loss_scale: LossScale
    key: jax.Array  # the data of dropout's key, which each step folds with its number
    blueprint: Blueprint = dataclasses.field(metadata={"static": True})

    @classmethod
    def create(
        cls,
        model: GPT2,
        optimizer: optax.GradientTransformation,
        *,
        dtype: DTypeLike | None = None,
        seed: int = 0,
        mesh: Mesh | None = None,
    ) -> "TrainState":
        """Starts from a copy of the model's weights. Steps multiply in `dtype`, by default the model's."""
        check_trainable(model)
        blueprint = dataclasses.replace(Blueprint.of(model), dtype=dtypes.check_dtype(dtype or model.dtype))
        start = functools.partial(_start, blueprint, optimizer, seed, mesh)
        return jax.jit(start)(devices.put(parameters(model), mesh, devices.WHOLE))

    @property
    def model(self) -> GPT2:
        """The float32 model. The attention kernels take 16 bits, so a back end that names them becomes "auto"."""
        backend = "reference" if self.blueprint.backend == "reference" else "auto"
        return dataclasses.replace(self.blueprint, dtype=jnp.dtype(jnp.float32), backend=backend).build(self.parameters)

    def placed(self, mesh: Mesh | None) -> "TrainState":
        """Inside jit: the optimizer's state shared out among the devices, and the rest whole on each."""
        if mesh is None:
            return self
        whole = jax.tree.map(lambda _: devices.sharding(mesh, devices.WHOLE), self)
        shared = jax.tree.map(lambda array: devices.sharding(mesh, share(mesh, array)), self.optimizer_state)
        return jax.lax.with_sharding_constraint(self, dataclasses.replace(whole, optimizer_state=shared))


def check_trainable(model: GPT2) -> None:
    if not all(jnp.issubdtype(array.dtype, jnp.floating) for array in jax.tree.leaves(model)):
        raise ValueError(
            "a quantised model cannot be fine-tuned, since its weights are integers that have no gradient and would"
            " round each update away: fine-tune the model that it was made from, and quantise the result"
        )


def share(mesh: Mesh, array: Any) -> Any:
    """How a gradient or an array of the optimizer's is spread: by its first axis, if the devices divide that."""
    return devices.BY_ROWS if jnp.ndim(array) and array.shape[0] % mesh.size == 0 else devices.WHOLE


def _start(
    blueprint: Blueprint, optimizer: optax.GradientTransformation, seed: int, mesh: Mesh | None, weights: Parameters
) -> TrainState:
    masters = {name: jnp.array(array, jnp.float32) for name, array in weights.items()}
    loss_scale, key = LossScale(jnp.float32(_FIRST_SCALE), jnp.int32(0)), jax.random.key_data(jax.random.key(seed))
    return TrainState(masters, optimizer.init(masters), jnp.int32(0), loss_scale, key, blueprint).placed(mesh)
