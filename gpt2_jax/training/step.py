"""One step of training, as a pure function: the loss, its gradient, and the optimizer's update."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import lax
from jax.sharding import Mesh

import pallas_kernels as ops
from gpt2_jax import devices
from gpt2_jax.blueprint import Parameters, parameters
from gpt2_jax.dropout import NO_DROPOUT, Dropout
from gpt2_jax.model import GPT2
from gpt2_jax.training.state import TrainState, share
from pallas_kernels.backend import Preferred

# Timing the candidates for each matmul would be most of the compilation, and the next run might choose others, which
# round differently. cuBLAS's own choices are as fast.
COMPILER_OPTIONS = {"xla_gpu_enable_triton_gemm": False, "xla_gpu_autotune_level": 0}


class Batch(NamedTuple):
    """Each token but a row's first is predicted from those before it, so a row may be one longer than the context."""

    tokens: Any  # [B, T + 1]
    lengths: Any = None  # [B], if rows are right-padded. Padding is known by this alone, and may hold any id.
    segment_ids: Any = None  # [B, T + 1], if the documents in a row are to be kept apart

    def predicted(self) -> jax.Array:
        """[B]: the tokens of each row that count in the loss."""
        rows, width = self.tokens.shape
        return jnp.full(rows, width - 1) if self.lengths is None else jnp.clip(self.lengths - 1, 0, width - 1)


class Metrics(NamedTuple):
    loss: jax.Array  # the mean over the batch's tokens, before the update
    grad_norm: jax.Array  # before any clipping
    loss_scale: jax.Array
    skipped: jax.Array  # the loss or a gradient was not finite, so the weights and the optimizer stayed as they were


def summed_loss(model: GPT2, batch: Batch, *, dropout: Dropout = NO_DROPOUT, remat: bool = False) -> jax.Array:
    """The cross-entropy of the batch's tokens, in nats."""
    inputs, targets, lengths = batch.tokens[:, :-1], batch.tokens[:, 1:], batch.predicted()
    segment_ids = None if batch.segment_ids is None else batch.segment_ids[:, :-1]
    hidden = model.hidden_states(inputs, lengths, segment_ids=segment_ids, dropout=dropout, remat=remat)
    live = jnp.arange(targets.shape[1]) < lengths[:, None]
    vocab_size, backend = model.config.vocab_size, Preferred(model.backend)
    return ops.cross_entropy(hidden, model.head, targets, mask=live, vocab_size=vocab_size, backend=backend)


def train_step(
    state: TrainState,
    batch: Batch,
    optimizer: optax.GradientTransformation,
    *,
    accumulate: int = 1,
    dropout: float = 0.0,
    remat: bool = False,
    mesh: Mesh | None = None,
) -> tuple[TrainState, Metrics]:
    """Updates the state by the gradient of the batch's mean loss. Call it inside jit, or through `compile_step`.

    Args:
      accumulate: run the batch in this many parts, one after another, for the same result in less memory.
      dropout: the rate, on the embeddings and on what each block adds to the residual stream.
      remat: keep only each block's input, and compute the rest again in the backward pass.
      mesh: share the batch's rows, and the optimizer's work, among these devices.
    """
    _check(state, batch, accumulate, dropout, mesh)
    batch = devices.put(batch, mesh, devices.BY_ROWS)
    tokens = jnp.maximum(batch.predicted().sum(), 1)
    # Each part's gradient is about that of its own mean loss, so one scale suits any number of parts and devices.
    factor = state.loss_scale.value * (accumulate * devices.count(mesh)) / tokens
    key = jax.random.fold_in(jax.random.wrap_key_data(state.key), state.step)
    differentiate: Callable[..., Any] = functools.partial(_gradients, accumulate=accumulate, remat=remat)
    if mesh is not None:
        differentiate = _on_each_device(differentiate, mesh, state.parameters)
    loss, gradients = differentiate(state.blueprint.build(state.parameters), batch, Dropout(dropout, key), factor)
    gradients = optax.tree.scale(1 / (factor * tokens), gradients)

    norm = optax.tree.norm(gradients)
    finite = jnp.isfinite(norm) & jnp.isfinite(loss)
    updates, optimizer_state = optimizer.update(gradients, state.optimizer_state, state.parameters)
    after = dataclasses.replace(
        state,
        parameters=optax.tree.where(finite, optax.apply_updates(state.parameters, updates), state.parameters),
        optimizer_state=optax.tree.where(finite, optimizer_state, state.optimizer_state),
        step=state.step + 1,
        loss_scale=state.loss_scale.after(finite),
    )
    return after.placed(mesh), Metrics(loss / tokens, norm, state.loss_scale.value, ~finite)


def compile_step(optimizer: optax.GradientTransformation, **options: Any) -> Any:
    """`train_step` under jit, as a function of (state, batch). It works in place: the state passed in is gone."""
    step = functools.partial(train_step, optimizer=optimizer, **options)
    return jax.jit(step, donate_argnums=0, compiler_options=COMPILER_OPTIONS)


def evaluate(
    state: TrainState, batch: Batch, *, accumulate: int = 1, mesh: Mesh | None = None
) -> tuple[jax.Array, jax.Array]:
    """The batch's summed loss, with no dropout, and its number of tokens. The arguments are `train_step`'s."""
    _check(state, batch, accumulate, 0, mesh)

    def own_rows(model: GPT2, batch: Batch) -> tuple[jax.Array, jax.Array]:
        sums = lax.map(functools.partial(summed_loss, model), _parts(batch, accumulate)).sum(), batch.predicted().sum()
        return sums if mesh is None else lax.psum(sums, devices.AXIS)

    run = devices.on_each(own_rows, mesh, (devices.WHOLE, devices.BY_ROWS), devices.WHOLE)
    return run(state.blueprint.build(state.parameters), devices.put(batch, mesh, devices.BY_ROWS))


def _parts(batch: Batch, count: int) -> Batch:
    return jax.tree.map(lambda array: jnp.reshape(array, (count, -1, *array.shape[1:])), batch)


def _gradients(
    model: GPT2, batch: Batch, dropout: Dropout, factor: jax.Array, *, accumulate: int, remat: bool
) -> tuple[jax.Array, Parameters]:
    """The summed loss, and `factor` times its gradient, in float32."""

    def one_part(part: Batch, dropout: Dropout) -> tuple[jax.Array, Parameters]:
        loss, pull_back = jax.vjp(lambda model: summed_loss(model, part, dropout=dropout, remat=remat), model)
        return loss, optax.tree.cast(parameters(*pull_back(factor)), jnp.float32)

    if accumulate == 1:
        return one_part(batch, dropout)

    def add_part(index: Any, total: Any) -> Any:
        part = jax.tree.map(lambda array: array[index], _parts(batch, accumulate))
        return optax.tree.add(total, one_part(part, dropout.at(index)))

    return lax.fori_loop(0, accumulate, add_part, (0.0, optax.tree.zeros_like(parameters(model), jnp.float32)))


def _on_each_device(differentiate: Callable[..., Any], mesh: Mesh, like: Parameters) -> Callable[..., Any]:
    """Sums over the devices. Each gets only the share of a gradient for which it has the optimizer's state."""

    def add_up(gradient: jax.Array) -> jax.Array:
        if share(mesh, gradient) == devices.WHOLE:
            return lax.psum(gradient, devices.AXIS)
        return lax.psum_scatter(gradient, devices.AXIS, tiled=True)

    def own_rows(model: GPT2, batch: Batch, dropout: Dropout, factor: jax.Array) -> Any:
        loss, gradients = differentiate(model, batch, dropout.at(lax.axis_index(devices.AXIS)), factor)
        return lax.psum(loss, devices.AXIS), jax.tree.map(add_up, gradients)

    whole, shares = devices.WHOLE, jax.tree.map(functools.partial(share, mesh), like)
    return devices.on_each(own_rows, mesh, (whole, devices.BY_ROWS, whole, whole), (whole, shares))


def _check(state: TrainState, batch: Batch, accumulate: int, dropout: float, mesh: Mesh | None) -> None:
    if not isinstance(batch, Batch):
        raise ValueError(f"batch must be a gpt2_jax.training.Batch, such as Batch(tokens), got {type(batch).__name__}")
    shape, longest = jnp.shape(batch.tokens), state.blueprint.config.n_positions + 1
    if len(shape) != 2 or not 2 <= shape[1] <= longest:
        raise ValueError(f"tokens must be [batch, length], with a length from 2 to {longest}, got {list(shape)}")
    if not 0 <= dropout < 1:
        raise ValueError(f"dropout must be at least 0 and below 1, got {dropout}")
    check_parts(shape[0], accumulate, mesh)


def check_parts(rows: int, accumulate: int, mesh: Mesh | None) -> None:
    devices.check_divides(mesh, rows)
    each = rows // devices.count(mesh)
    if accumulate < 1 or each % accumulate:
        raise ValueError(f"accumulate={accumulate} must divide the {each} rows that a device has: change either")
