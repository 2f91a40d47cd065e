"""Everything that a training step reads and changes, and where on a mesh each part lives."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax.sharding import Mesh
from jax.typing import DTypeLike

from gpt2_jax import devices
from gpt2_jax.models import (
    Model,
    Parameters,
    abstract_model,
    adapter_parameters,
    astype,
    dtypes,
    has_adapter,
    parameters,
    with_parameters,
)
from pallas_kernels.common.quantized import QuantizedMatrix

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


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Placeholder:
    """A parameter's place in the graph definition, with the dtype that steps use it in."""

    name: str
    dtype: np.dtype


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class TrainState:
    """A pytree of plain arrays. Each step casts `parameters`, and puts them into the user's own model."""

    parameters: Parameters  # the float32 master weights
    optimizer_state: optax.OptState
    step: jax.Array  # the batches seen, skipped ones included
    loss_scale: LossScale
    key: jax.Array  # the data of dropout's key, which each step folds with its number
    constants: list[jax.Array]  # neither trained nor stored: the hooks' arrays, and the weights under an adapter
    graph_definition: Any = dataclasses.field(metadata={"static": True})

    @classmethod
    def create(
        cls,
        model: Model,
        optimizer: optax.GradientTransformation,
        *,
        dtype: DTypeLike | None = None,
        seed: int = 0,
        mesh: Mesh | None = None,
    ) -> "TrainState":
        """Starts from a copy of the model's weights. Steps multiply in `dtype`, by default the model's."""
        check_trainable(model)
        start = functools.partial(_start, optimizer, dtype, seed, mesh)
        return jax.jit(start)(devices.put(jax.tree.map(jnp.asarray, model), mesh, devices.REPLICATED))

    @property
    def model(self) -> Model:
        """The model in float32, or if it has an adapter, with its frozen weights as the steps use them."""
        model = self._merge(lambda place: self.parameters[place.name])
        if has_adapter(model):
            return model
        # The attention kernels take 16 bits, so a back end that names them becomes "auto".
        return astype(model, "float32", backend="reference" if model.backend == "reference" else "auto")

    def cast_model(self) -> Model:
        """The model that a step runs."""
        return self._merge(lambda place: self.parameters[place.name].astype(place.dtype))

    def _merge(self, fill: Callable[[_Placeholder], jax.Array]) -> Model:
        model, is_place = self.graph_definition.unflatten(self.constants), lambda node: isinstance(node, _Placeholder)
        return jax.tree.map(lambda node: fill(node) if is_place(node) else node, model, is_leaf=is_place)

    def placed(self, mesh: Mesh | None) -> "TrainState":
        """Inside jit: the optimizer's state shared out among the devices, and the rest whole on each."""
        if mesh is None:
            return self
        whole = jax.tree.map(lambda _: devices.sharding(mesh, devices.REPLICATED), self)
        shared = jax.tree.map(lambda array: devices.sharding(mesh, share(mesh, array)), self.optimizer_state)
        return jax.lax.with_sharding_constraint(self, dataclasses.replace(whole, optimizer_state=shared))


def is_quantized(model: Model) -> bool:
    is_matrix = lambda node: isinstance(node, QuantizedMatrix)  # noqa: E731
    return any(map(is_matrix, jax.tree.leaves(model, is_leaf=is_matrix)))


def check_trainable(model: Model) -> None:
    if is_quantized(model) and not has_adapter(model):
        raise ValueError(
            "a quantised model cannot be fine-tuned whole, since its weights are integers that have no gradient: train"
            " an adapter with lora_rank=8 (--lora-rank), or fine-tune the model that it was made from"
        )


def trainable(model: Model) -> Parameters:
    """The adapter, or else each `nnx.Param` outside the hooks, and any bare array that stands in for one."""
    if adapter := adapter_parameters(model):
        return adapter
    nodes = jax.tree.leaves_with_path(model, is_leaf=lambda node: isinstance(node, nnx.Variable))
    kinds = {jax.tree_util.keystr(path, simple=True, separator="."): node for path, node in nodes}

    def is_trained(name: str) -> bool:
        if isinstance(kinds[name], nnx.Variable):
            return isinstance(kinds[name], nnx.Param)
        return name in parameters(abstract_model(model.config))

    return {name: array for name, array in parameters(model).items() if is_trained(name)}


def share(mesh: Mesh, array: Any) -> Any:
    """How a gradient or an array of the optimizer's is spread: by its first axis, if the devices divide that."""
    return devices.BATCH_SHARDED if jnp.ndim(array) and array.shape[0] % mesh.size == 0 else devices.REPLICATED


def _start(
    optimizer: optax.GradientTransformation, dtype: DTypeLike | None, seed: int, mesh: Mesh | None, model: Model
) -> TrainState:
    # Copies, since a step uses up the state that it is given.
    masters = {name: jnp.array(array, jnp.float32) for name, array in trainable(model).items()}
    cast = model if dtype is None or dtypes.check_dtype(dtype) == model.dtype else astype(model, dtype)
    places = {name: _Placeholder(name, array.dtype) for name, array in trainable(cast).items()}
    # The weights under an adapter are cast once, here. Anything else that is not trained is not rounded either.
    skeleton = with_parameters(cast, places if has_adapter(model) else parameters(model) | places)
    constants, graph_definition = jax.tree.flatten(jax.tree.map(jnp.copy, skeleton))
    loss_scale, key = LossScale(jnp.float32(_FIRST_SCALE), jnp.int32(0)), jax.random.key_data(jax.random.key(seed))
    state = TrainState(masters, optimizer.init(masters), jnp.int32(0), loss_scale, key, constants, graph_definition)
    return state.placed(mesh)
