"""One step of training, as a pure function: the loss, its gradient, and the optimizer's update."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypedDict, Unpack

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax
from jax.sharding import Mesh

import pallas_kernels as ops
from gpt2_jax import devices
from gpt2_jax.models import Model, Parameters, merged, with_parameters
from gpt2_jax.models.dropout import NO_DROPOUT, Dropout
from gpt2_jax.training.state import TrainState, is_quantized, share, trainable
from pallas_kernels.common.backend import Preferred

_MERGE_UP_TO_WIDTH, _MERGE_FROM_TOKENS = 1024, 4096

type LossFunction = Callable[[Any, Any], tuple[jax.Array, Any]]  # (model, batch) -> (mean loss, aux)
type Objective = Callable[[Model, Any, Dropout], tuple[jax.Array, Any]]


class Batch(NamedTuple):
    """Each token but a row's first is predicted from those before it, so a row may be one longer than the context."""

    tokens: jax.Array | np.ndarray  # [B, T + 1]
    lengths: jax.Array | np.ndarray | None = None  # [B], if rows are right-padded. Padding may hold any id.
    segment_ids: jax.Array | np.ndarray | None = None  # [B, T + 1], if the documents in a row are to be kept apart
    loss_mask: jax.Array | np.ndarray | None = None  # [B, T + 1]: whether each token counts in the loss, or its weight

    def predicted(self) -> jax.Array:
        """[B]: the tokens of each row that follow another."""
        rows, width = self.tokens.shape
        return jnp.full(rows, width - 1) if self.lengths is None else jnp.clip(self.lengths - 1, 0, width - 1)

    def weights(self) -> jax.Array:
        """[B, T]: how much each of those counts, as booleans or floats."""
        live = jnp.arange(self.tokens.shape[1] - 1) < self.predicted()[:, None]
        if self.loss_mask is None:
            return live
        mask = self.loss_mask[:, 1:]
        return live & mask if mask.dtype == bool else jnp.where(live, mask, 0).astype(jnp.float32)

    def total_weight(self) -> jax.Array:
        """What the summed loss is divided by. Weights of both signs must not cancel, so their sizes are added."""
        return self.predicted().sum() if self.loss_mask is None else jnp.abs(self.weights()).sum()


class Metrics(NamedTuple):
    loss: jax.Array  # the mean over the batch's tokens, before the update
    grad_norm: jax.Array  # before any clipping
    loss_scale: jax.Array
    skipped: jax.Array  # the loss or a gradient was not finite, so the weights and the optimizer stayed as they were
    aux: Any = None  # from a `loss_fn`


class StepOptions(TypedDict, total=False):
    """The keywords of `train_step`."""

    loss_fn: LossFunction | None
    accumulate: int
    dropout: float
    remat: bool
    mesh: Mesh | None


def summed_loss(model: Model, batch: Batch, *, dropout: Dropout = NO_DROPOUT, remat: bool = False) -> jax.Array:
    """The cross-entropy of the batch's tokens, in nats, each times its weight."""
    inputs, targets, lengths = batch.tokens[:, :-1], jnp.asarray(batch.tokens[:, 1:]), batch.predicted()
    model = merged(model) if _merging_is_faster(model, inputs.size) else model
    segment_ids = None if batch.segment_ids is None else batch.segment_ids[:, :-1]
    hidden = model.hidden_states(inputs, lengths, segment_ids=segment_ids, dropout=dropout, remat=remat)
    weights, vocab_size, backend = batch.weights(), model.config.vocab_size, Preferred(model.backend)
    if not model.has_stock_head:
        counts = (weights != 0) & (targets >= 0)
        logprobs, _ = model.token_logprobs(jnp.where(counts[..., None], hidden, 0), jnp.where(counts, targets, 0))
        return -jnp.where(counts, logprobs * lax.stop_gradient(weights), 0).sum()
    return ops.cross_entropy(
        model.for_head(hidden), model.head, targets, mask=weights, vocab_size=vocab_size, backend=backend
    )


def train_step(
    state: TrainState,
    batch: Any,
    optimizer: optax.GradientTransformation,
    *,
    loss_fn: LossFunction | None = None,
    accumulate: int = 1,
    dropout: float = 0.0,
    remat: bool = False,
    mesh: Mesh | None = None,
) -> tuple[TrainState, Metrics]:
    """Updates the state by the gradient of the batch's mean loss. Call it inside jit, or through `compile_step`.

    Args:
      batch: a `Batch`, or with `loss_fn` any pytree of arrays [B, ...] and scalars.
      loss_fn: (model, batch) -> (mean loss, aux), in place of the cross-entropy. Each part and device calls it on its
        own rows. Their losses and the scalars in `aux` are averaged, and its other arrays are joined by rows.
      accumulate: run the batch in this many parts, one after another, for the same result in less memory.
      dropout: the rate, on the embeddings and on what each block adds to the residual stream.
      remat: keep only each block's input, and compute the rest again in the backward pass.
      mesh: share the batch's rows, and the optimizer's work, among these devices.
    """
    model, parts = state.cast_model(), accumulate * devices.count(mesh)
    if loss_fn is None:
        _check(model, batch, accumulate, dropout, mesh)
        batch, objective = _placed(batch, mesh), functools.partial(_cross_entropy, remat)
        total = jnp.where((total := batch.total_weight()) == 0, 1, total)
    else:
        _check_own(batch, accumulate, dropout, remat, mesh)
        batch, objective, total = _placed(batch, mesh), functools.partial(_own_loss, loss_fn), jnp.asarray(parts)
    # Each part's gradient is about that of its own mean loss, so one scale suits any number of parts and devices.
    factor = state.loss_scale.value * parts / total
    key = jax.random.fold_in(jax.random.wrap_key_data(state.key), state.step)
    differentiate: Callable[..., Any] = functools.partial(_gradients, objective, accumulate)
    if mesh is not None:
        differentiate = _data_parallel(differentiate, mesh, batch, state.parameters)
    (loss, gradients), aux = differentiate(model, batch, Dropout(dropout, key), factor)
    gradients = optax.tree.scale(1 / (factor * total), gradients)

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
    return after.placed(mesh), Metrics(loss / total, norm, state.loss_scale.value, ~finite, aux)


def compile_step(optimizer: optax.GradientTransformation, **options: Unpack[StepOptions]) -> jax.stages.Wrapped:
    """`train_step` under jit, as a function of (state, batch). It works in place: the state passed in is gone."""
    step = functools.partial(train_step, optimizer=optimizer, **options)
    return jax.jit(step, donate_argnums=0, compiler_options=devices.NO_AUTOTUNING)


def evaluate(
    state: TrainState, batch: Batch, *, accumulate: int = 1, mesh: Mesh | None = None
) -> tuple[jax.Array, jax.Array]:
    """The batch's summed loss, with no dropout, and its `total_weight`. The arguments are `train_step`'s."""
    _check(model := state.cast_model(), batch, accumulate, 0, mesh)

    def on_device(model: Model, batch: Batch) -> tuple[jax.Array, jax.Array]:
        parts = jax.tree.map(functools.partial(_split, accumulate), batch)
        sums = lax.map(functools.partial(summed_loss, model), parts).sum(), batch.total_weight()
        return sums if mesh is None else lax.psum(sums, devices.AXIS)

    run = devices.shard_map(on_device, mesh, (devices.REPLICATED, devices.BATCH_SHARDED), devices.REPLICATED)
    return run(model, devices.put(batch, mesh, devices.BATCH_SHARDED))


def _merging_is_faster(model: Model, tokens: int) -> bool:
    """Whether to differentiate an adapter through the merged matrices, on which the fused kernels run.

    Adding each update to its layer's output instead makes a step of the 124M model 30% slower on an H100, for 32,768
    tokens. That cost grows with the width, and the merged matrices' gradients with its square.
    """
    suits = model.config.hidden_size <= _MERGE_UP_TO_WIDTH and tokens >= _MERGE_FROM_TOKENS
    return suits and devices.platform() != "cpu" and model.dtype != jnp.float32 and not is_quantized(model)


def _cross_entropy(remat: bool, model: Model, batch: Batch, dropout: Dropout) -> tuple[jax.Array, None]:
    return summed_loss(model, batch, dropout=dropout, remat=remat), None


def _own_loss(loss_fn: LossFunction, model: Model, batch: Any, _: Dropout) -> tuple[jax.Array, Any]:
    match result := loss_fn(model, batch):
        case (jax.Array(shape=()) as loss, aux):
            return loss.astype(jnp.float32), aux
    raise ValueError(f"loss_fn must return a scalar loss and aux, such as (loss.mean(), None), got {result!r:.200}")


def _spec(array: Any) -> Any:
    return devices.BATCH_SHARDED if jnp.ndim(array) else devices.REPLICATED


def _placed(batch: Any, mesh: Mesh | None) -> Any:
    return jax.tree.map(lambda array: devices.put(array, mesh, _spec(array)), batch)


def _split(count: int, array: jax.Array) -> jax.Array:
    return jnp.reshape(array, (count, -1, *array.shape[1:]))


def _joined(parts: jax.Array) -> jax.Array:
    """One of `aux`'s arrays from each part, stacked -> the whole batch's."""
    return parts.mean() if parts.ndim == 1 else parts.reshape(-1, *parts.shape[2:])


def _gradients(
    objective: Objective, accumulate: int, model: Model, batch: Any, dropout: Dropout, factor: jax.Array
) -> tuple[tuple[jax.Array, Parameters], Any]:
    """((The parts' summed loss, `factor` times its gradient in float32), aux)."""

    def one_part(part: Any, dropout: Dropout) -> Any:
        def loss_of(weights: Parameters) -> tuple[jax.Array, Any]:
            return objective(with_parameters(model, weights), part, dropout)

        loss, pull_back, aux = jax.vjp(loss_of, trainable(model), has_aux=True)
        return (loss, optax.tree.cast(*pull_back(factor), jnp.float32)), aux

    if accumulate == 1:
        return one_part(batch, dropout)

    def add_part(total: Any, index: jax.Array) -> Any:
        part = jax.tree.map(lambda array: _split(accumulate, array)[index] if jnp.ndim(array) else array, batch)
        sums, aux = one_part(part, dropout.at(index))
        return optax.tree.add(total, sums), aux

    zeros: Any = 0.0, optax.tree.zeros_like(trainable(model), jnp.float32)
    sums, aux = lax.scan(add_part, zeros, jnp.arange(accumulate))
    return sums, jax.tree.map(_joined, aux)


def _data_parallel(differentiate: Callable[..., Any], mesh: Mesh, batch: Any, like: Parameters) -> Callable[..., Any]:
    """Sums over the devices. Each gets only the share of a gradient for which it has the optimizer's state."""

    def add_up(gradient: jax.Array) -> jax.Array:
        if share(mesh, gradient) == devices.REPLICATED:
            return lax.psum(gradient, devices.AXIS)
        return lax.psum_scatter(gradient, devices.AXIS, tiled=True)

    def on_device(model: Model, batch: Any, dropout: Dropout, factor: jax.Array) -> Any:
        (loss, gradients), aux = differentiate(model, batch, dropout.at(lax.axis_index(devices.AXIS)), factor)
        aux = jax.tree.map(_joined, lax.all_gather(aux, devices.AXIS))
        return (lax.psum(loss, devices.AXIS), jax.tree.map(add_up, gradients)), aux

    whole, shares = devices.REPLICATED, jax.tree.map(functools.partial(share, mesh), like)
    return devices.shard_map(
        on_device, mesh, (whole, jax.tree.map(_spec, batch), whole, whole), ((whole, shares), whole)
    )


def _check_own(batch: Any, accumulate: int, dropout: float, remat: bool, mesh: Mesh | None) -> None:
    if dropout or remat:
        raise ValueError("dropout and remat are for the default loss: in a loss_fn, pass them to model.hidden_states")
    if accumulate != 1 or mesh is not None:
        if len(rows := {len(array) for array in jax.tree.leaves(batch) if jnp.ndim(array)}) != 1:
            raise ValueError(f"accumulate and mesh split a batch by rows, so all its arrays need as many: got {rows}")
        check_parts(rows.pop(), accumulate, mesh)


def _check(model: Model, batch: Batch, accumulate: int, dropout: float, mesh: Mesh | None) -> None:
    if not isinstance(batch, Batch):
        raise ValueError(f"batch must be a gpt2_jax.training.Batch, such as Batch(tokens), got {type(batch).__name__}")
    shape, longest = jnp.shape(batch.tokens), model.config.max_position_embeddings + 1
    if len(shape) != 2 or not 2 <= shape[1] <= longest:
        raise ValueError(f"tokens must be [batch, length], with a length from 2 to {longest}, got {list(shape)}")
    if batch.loss_mask is not None and jnp.shape(batch.loss_mask) != shape:
        raise ValueError(
            f"loss_mask must have the tokens' shape, {list(shape)}, got {list(jnp.shape(batch.loss_mask))}"
        )
    if not 0 <= dropout < 1:
        raise ValueError(f"dropout must be at least 0 and below 1, got {dropout}")
    check_parts(shape[0], accumulate, mesh)


def check_parts(rows: int, accumulate: int, mesh: Mesh | None) -> None:
    devices.check_divides(mesh, rows)
    each = rows // devices.count(mesh)
    if accumulate < 1 or each % accumulate:
        raise ValueError(f"accumulate={accumulate} must divide the {each} rows that a device has: change either")
