import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from gpt2_jax import training
from gpt2_jax.models import astype, parameters
from gpt2_jax.models.dropout import Dropout
from gpt2_jax.scoring import score_tokens
from gpt2_jax.training import Batch, TrainState
from gpt2_jax.training.config import TrainingConfig, TrainingOptions
from gpt2_jax.training.state import LossScale
from gpt2_jax.training.step import summed_loss
from tests.models import tiny_model
from tests.parity.rule import BACKENDS, assert_within_rule, needs_attention
from tests.training.conftest import small_lm

SGD = optax.sgd(1.0)  # whose update is the gradient
TOKENS = np.random.default_rng(0).integers(4, size=(4, 13))  # A quarter of them are EOS, which is 0.
LENGTHS = np.array([13, 5, 0, 2])
WEIGHTS = np.random.default_rng(1).choice([0, 0.5, -1, 300], TOKENS.shape)


def by_hand(lm, weights=1):
    """The mean loss of TOKENS and its gradient, from all the logits."""
    weights = np.where(np.arange(13) < LENGTHS[:, None], weights, 0)[:, 1:]

    def loss(model):
        losses = optax.softmax_cross_entropy_with_integer_labels(model(TOKENS[:, :-1]), TOKENS[:, 1:])
        return (weights * losses).sum() / np.abs(weights).sum()

    value, gradient = jax.jit(jax.value_and_grad(loss))(lm.model)
    return value, parameters(gradient)


@pytest.mark.parametrize(("family", "options"), [("gpt2", {}), ("llama", {"accumulate": 2, "remat": True})])
def test_a_step_follows_the_gradient_of_the_tokens_within_the_lengths(family, options):
    loss, gradient = by_hand(lm := small_lm(family))
    batch = Batch(np.where(np.arange(13) < LENGTHS[:, None], TOKENS, -5), LENGTHS)
    state, metrics = training.compile_step(SGD, **options)(TrainState.create(lm.model, SGD), batch)
    np.testing.assert_allclose(metrics.loss, loss, rtol=1e-5)
    for name, before in parameters(lm.model).items():
        np.testing.assert_allclose(np.asarray(before) - np.asarray(state.parameters[name]), gradient[name], atol=1e-5)


def test_a_mask_of_weights_and_a_loss_of_ones_own_follow_the_same_gradient(lm):
    loss, gradient = by_hand(lm, WEIGHTS)

    def loss_fn(model, batch):
        logprobs, _ = score_tokens(model, batch["ids"], batch["lengths"])
        value = -(batch["weights"] * logprobs).sum(1).mean() * batch["scale"]
        return value, {"loss": value, "lengths": batch["lengths"]}

    batch = Batch(TOKENS, LENGTHS, loss_mask=WEIGHTS)
    own = dict(ids=TOKENS, lengths=LENGTHS, weights=WEIGHTS[:, 1:], scale=len(TOKENS) / float(batch.total_weight()))
    mesh = jax.sharding.Mesh(jax.devices()[:2], ("data",))
    for data, options in (batch, {}), (own, dict(loss_fn=loss_fn, accumulate=2, mesh=mesh)):
        state = TrainState.create(lm.model, SGD, mesh=options.get("mesh"))
        state, metrics = training.compile_step(SGD, **options)(state, data)
        np.testing.assert_allclose(metrics.loss, loss, rtol=1e-5)
        for name, before in parameters(lm.model).items():
            np.testing.assert_allclose(
                np.asarray(before) - np.asarray(state.parameters[name]), gradient[name], atol=1e-5
            )
    np.testing.assert_allclose(metrics.aux["loss"], loss, rtol=1e-5)
    np.testing.assert_array_equal(metrics.aux["lengths"], LENGTHS)


@pytest.mark.parametrize(
    ("batch", "options", "message"),
    [
        (Batch(TOKENS, loss_mask=WEIGHTS[:, 1:]), {}, r"loss_mask must have the tokens' shape, \[4, 13\]"),
        (TOKENS, dict(loss_fn=lambda model, batch: jnp.zeros(())), "must return a scalar loss and aux"),
        (TOKENS, dict(loss_fn=pytest.fail, dropout=0.1), "are for the default loss"),
        ((TOKENS, TOKENS[:2]), dict(loss_fn=pytest.fail, accumulate=2), "all its arrays need as many"),
    ],
)
def test_a_mask_or_a_loss_that_cannot_work(lm, batch, options, message):
    state = jax.eval_shape(functools.partial(TrainState.create, optimizer=SGD), lm.model)
    with pytest.raises(ValueError, match=message):
        training.compile_step(SGD, **options).lower(state, batch)


@needs_attention
@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("family", ["gpt2", "llama"])
@pytest.mark.slow
def test_parity_of_the_whole_models_gradients(family, backend):
    model = tiny_model(family, dtype="float16", n_layer=1, n_embd=64, n_head=1)
    tokens = np.random.default_rng(0).integers(200, size=(2, 41))
    batch = Batch(tokens, np.array([41, 30]), np.tile(np.arange(41) // 25, (2, 1)))

    @functools.partial(jax.jit, static_argnums=(1, 2))
    def gradients(model, dtype, backend):
        return parameters(jax.grad(summed_loss)(astype(model, dtype, backend), batch))

    ways = ("float16", backend), ("float16", "reference"), ("float32", "reference")
    results = [gradients(model, *way) for way in ways]
    jax.tree.map(functools.partial(assert_within_rule, kernel_dtype=np.float16), *results)


def test_an_overflow_skips_the_step_and_halves_the_scale(lm):
    loss, gradient = by_hand(lm)
    optimizer = training.adamw(1e-2)
    step, batch = training.compile_step(optimizer), Batch(TOKENS, LENGTHS)
    state = TrainState.create(lm.model, optimizer, dtype="float16")
    state = dataclasses.replace(state, loss_scale=LossScale(jnp.float32(2**20), jnp.int32(7)))
    before = jax.tree.map(np.array, (state.parameters, state.optimizer_state))
    state, metrics = step(state, batch)
    assert metrics.skipped and jax.device_get((state.step, *state.loss_scale)) == (1, 2**19, 0)
    jax.tree.map(np.testing.assert_array_equal, (state.parameters, state.optimizer_state), before)
    while metrics.skipped and state.step < 10:
        state, metrics = step(state, batch)
    assert abs(metrics.loss - loss) < 0.01
    np.testing.assert_allclose(metrics.grad_norm, optax.tree.norm(gradient), rtol=0.01)
    assert {array.dtype for array in state.parameters.values()} == {np.dtype("float32")}
    assert LossScale(jnp.float32(8), jnp.int32(499)).after(jnp.array(True)).value == 16


def test_documents_kept_apart_have_the_losses_that_they_have_alone(lm):
    evaluate = functools.partial(jax.jit(training.evaluate), TrainState.create(lm.model, SGD))
    row, zeros = TOKENS[0], np.zeros((2, 13), int)
    together = evaluate(Batch(np.stack([row, row]), np.array([13, 0]), zeros + (np.arange(13) >= 5)))
    alone = evaluate(Batch(np.stack([row, np.roll(row, -5)]), np.array([6, 8]), zeros))
    np.testing.assert_allclose(together, alone, rtol=1e-5)


def test_dropout_zeroes_its_share_keeps_the_mean_and_differs_from_place_to_place():
    dropout = Dropout(0.25, jax.random.key(0))
    first, second = (np.asarray(dropout.at(place)(jnp.ones(10_000))) for place in (0, 1))
    np.testing.assert_allclose(
        [(first == 0).mean(), first.mean(), (first + second == 0).mean()], [1 / 4, 1, 1 / 16], atol=0.02
    )


def test_only_matrices_decay_and_the_rate_rises_and_falls():
    optimizer, weights = training.adamw(0.5, weight_decay=0.1), {"matrix": np.ones((2, 2)), "bias": np.ones(2)}
    updates, _ = jax.jit(optimizer.update)(jax.tree.map(np.zeros_like, weights), optimizer.init(weights), weights)
    np.testing.assert_allclose([updates["matrix"][0, 0], updates["bias"][0]], [-0.05, 0])
    schedule = TrainingConfig(learning_rate=1, steps=103, warmup_steps=3).schedule()
    np.testing.assert_allclose(jax.jit(schedule)(np.array([0, 3, 53, 103])), [0.25, 1, 0.55, 0.1], 1e-5)


def test_the_typed_options_are_the_configs():
    assert list(TrainingOptions.__annotations__) == [field.name for field in dataclasses.fields(TrainingConfig)]
