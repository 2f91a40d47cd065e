"""Training an adapter, and what a run leaves to share."""

import functools
import json
from xml.etree import ElementTree

import jax
import numpy as np
import optax
import pytest

import gpt2_jax
from gpt2_jax import training
from gpt2_jax.models import adapter_parameters, add_lora, astype, parameters, with_parameters
from gpt2_jax.scoring import score_tokens
from gpt2_jax.training.chart import loss_chart
from tests.training.conftest import DOCUMENTS, small_lm
from tests.training.test_step import LENGTHS, SGD, TOKENS

SIZES = dict(n_embd=64, n_head=1)


def test_frozen_weights_have_no_master_copy_and_no_optimizer_state(lm):
    model = add_lora(lm.model, rank=2)
    create = functools.partial(training.TrainState.create, optimizer=training.adamw(1), dtype="float16")
    state = jax.eval_shape(create, model)
    assert state.parameters.keys() == state.optimizer_state[1][0].mu.keys() == adapter_parameters(model).keys()
    assert {array.dtype.name for array in state.constants if array.ndim == 2} == {"float16"}


@pytest.mark.parametrize(("family", "kind"), [("llama", "int4"), pytest.param("gpt2", "int8", marks=pytest.mark.slow)])
def test_a_step_over_quantised_weights_follows_the_adapters_gradient(family, kind):
    lm = small_lm(family, **SIZES, **{"n_inner" if family == "gpt2" else "intermediate_size": 64}).quantize(kind)
    model, rng = add_lora(lm.model, rank=2), np.random.default_rng(0)
    start = {name: np.float32(rng.normal(0, 0.1, array.shape)) for name, array in adapter_parameters(model).items()}

    def loss(adapter):
        logits = with_parameters(model, adapter)(TOKENS[:, :-1])
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, TOKENS[:, 1:])
        return losses.mean(where=np.arange(1, 13) < LENGTHS[:, None])

    state = training.TrainState.create(with_parameters(model, start), SGD)
    state, _ = training.compile_step(SGD)(state, training.Batch(TOKENS, LENGTHS))
    for name, gradient in jax.jit(jax.grad(loss))(start).items():
        np.testing.assert_allclose(start[name] - state.parameters[name], gradient, atol=1e-5)
        assert np.abs(gradient).max() > 1e-3


@pytest.mark.slow
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-4), ("float16", 0.02)])
def test_the_gradient_through_merged_matrices_is_the_adapters(lm, monkeypatch, dtype, tolerance):
    model, rng = add_lora(lm.model, rank=2, alpha=3), np.random.default_rng(0)
    start = {name: np.float32(rng.normal(0, 0.1, array.shape)) for name, array in adapter_parameters(model).items()}

    def gradient(model, merging):
        monkeypatch.setattr(training.step, "_merging_is_faster", lambda *_: merging)
        batch = training.Batch(TOKENS, LENGTHS)
        differentiate = jax.grad(lambda adapter: training.step.summed_loss(with_parameters(model, adapter), batch))
        return jax.jit(differentiate)(start)

    got, expected = gradient(astype(model, dtype), True), gradient(model, False)
    jax.tree.map(functools.partial(np.testing.assert_allclose, atol=tolerance), got, expected)


@pytest.mark.slow
def test_sampling_scoring_and_stepping_compile_only_in_the_first_round(lm, compilations):
    def loss_fn(model, batch):
        tokens, lengths, mask = batch
        return -score_tokens(model, tokens, lengths, temperature=0.8)[0].mean(where=mask[:, 1:]), None

    state, step = (
        training.TrainState.create(add_lora(lm.model, rank=2), SGD),
        training.compile_step(SGD, loss_fn=loss_fn),
    )
    sampling, counts = gpt2_jax.Sampling(temperature=0.8), []
    for key in list(jax.random.split(jax.random.key(0), 3)):
        with compilations() as compiled:
            samples = gpt2_jax.generate(state.model, TOKENS, max_new_tokens=4, sampling=sampling, key=key)
            state, metrics = step(state, samples.joined(TOKENS))
        counts.append(len(compiled))
        assert metrics.grad_norm > 0
    assert counts[0] > 0 and counts[1:] == [0, 0]


@pytest.mark.slow
def test_an_adapters_run_resumes_exactly_keeps_its_best_step_and_leaves_a_card_and_a_chart(tmp_path):
    small_lm().save(tmp_path / "base")
    lm, records, out = gpt2_jax.load(tmp_path / "base", dtype="float32"), [], tmp_path / "run"
    # Validating on other text makes an early step the best.
    options = dict(validation="xyz" * 9, steps=20, sequence_length=16, learning_rate=0.05, lora_rank=2, keep="best")
    whole = gpt2_jax.finetune(lm, DOCUMENTS, **options, on_metrics=records.append)
    losses = {record["step"]: record["validation_loss"] for record in records[1:] if "validation_loss" in record}
    best = min(losses, key=losses.get)
    assert list(losses) == list(range(2, 21, 2)) and best < 12
    assert parameters(whole.model)["h.0.mlp.c_fc.base.weight"] is parameters(lm.model)["h.0.mlp.c_fc.weight"]

    def stop(record):
        if record["step"] == 14:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        gpt2_jax.finetune(lm, DOCUMENTS, **options, out=out, checkpoint_every=12, on_metrics=stop)
    with pytest.raises(ValueError, match="has lora_rank=2, got 4"):
        gpt2_jax.finetune(lm, DOCUMENTS, validation=options["validation"], out=out, resume=True, lora_rank=4)
    gpt2_jax.finetune(lm, DOCUMENTS, validation=options["validation"], out=out, resume=True)
    resumed = [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]
    assert [record.get("loss") for record in resumed] == [record.get("loss") for record in records]
    saved = gpt2_jax.load(out, dtype="float32")
    jax.tree.map(np.testing.assert_array_equal, adapter_parameters(saved.model), adapter_parameters(whole.model))
    ids = training.tokenize(lm, options["validation"]).astype("int32")
    batch = training.Batch(np.stack([ids[:17], np.resize(ids[16:], 17)]), np.array([17, len(ids) - 16]))
    np.testing.assert_allclose(
        jax.jit(training.step.summed_loss)(saved.model, batch) / (len(ids) - 1), losses[best], 1e-5
    )

    card = (out / "README.md").read_text()
    assert "- lora_rank: `2`" in card and f"- saved_step: `{best}`" in card
    assert str(tmp_path) not in card and "the cat" not in card
    lines = ElementTree.parse(out / "loss.svg").iterfind(".//{*}polyline")
    assert [len(line.get("points").split()) for line in lines] == [20, 11]


@pytest.mark.parametrize("losses", [[], [None], [2.0], [3.0, 3.0], [1e30, None, 0.0], list(np.linspace(9, 2, 5000))])
def test_a_chart_holds_any_run_inside_its_frame(losses):
    chart = ElementTree.fromstring(loss_chart([{"step": step, "loss": loss} for step, loss in enumerate(losses, 1)]))
    points = [tuple(map(float, point.split(","))) for point in chart.find(".//{*}polyline").get("points").split()]
    assert len(points) == min(len(losses) - losses.count(None), 500)
    assert all(64 <= x <= 690 and 40 <= y <= 350 for x, y in points)
    assert [y for _, y in points] == sorted(y for _, y in points)  # a falling loss goes down the page
