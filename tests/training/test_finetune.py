import json

import jax
import numpy as np
import optax
import pytest
from flax import nnx

import gpt2_jax
from gpt2_jax import training
from gpt2_jax.models import parameters, with_parameters
from gpt2_jax.training import loop, memory
from tests.training.conftest import DOCUMENTS, assert_same_weights, small_lm

SHAPE = dict(batch_size=8, sequence_length=16)


def test_it_learns_to_end_a_document_and_leaves_the_model_that_came_in(capsys):
    lm, records = small_lm("llama", dtype="float16", cache_dtype="int8", window=20), []
    options = dict(steps=160, learning_rate=2e-2, validate_every=80, from_scratch=True, separate_documents=True)
    tuned = gpt2_jax.finetune(lm, DOCUMENTS, **SHAPE, **options, on_metrics=records.append)
    assert (tuned.model.cache_dtype, tuned.model.window) == (np.int8, 20)
    completion = tuned.generate("<|endoftext|>the fox", max_new_tokens=16)
    assert (completion.text, completion.finish_reason) == (" sat on the mat", "eos")
    assert {array.dtype for array in jax.tree.leaves(tuned.model)} == {np.dtype("float32")}
    assert_same_weights(lm, small_lm("llama", dtype="float16"))
    losses = {record["step"]: record["validation_loss"] for record in records if "validation_loss" in record}
    assert list(losses) == [0, 80, 160] and losses[160] < 0.5
    assert abs(losses[0] - np.log(290)) < 0.1  # as from weights that know nothing
    assert [record["step"] for record in records if "loss" in record] == list(range(1, 161))
    assert "tokens/s, 0:00:00 left" in capsys.readouterr().err


class Scaled(nnx.Module):
    def __init__(self, inner):
        self.inner, self.scale, self.count = inner, nnx.Variable(jax.numpy.float32(1.001)), nnx.Variable(np.int32(3))

    def __call__(self, x):
        return self.inner(x) * self.scale[...]


def test_the_users_modules_settings_and_hooks_hold_and_only_parameters_are_trained(tmp_path):
    lm, records, vector = small_lm(), [], jax.numpy.linspace(-1, 1, 32)
    block = lm.model.h[0]
    block.mlp.c_fc = nnx.LoRA(32, 2, 50, base_module=block.mlp.c_fc, rngs=nnx.Rngs(0))
    block.attn.c_proj, block.ln_2.epsilon = Scaled(block.attn.c_proj), 0.5
    lm = lm.with_hooks({"h.0": jax.tree_util.Partial(lambda v, x, positions: x + v, vector)})
    row = training.tokenize(lm, DOCUMENTS)[:17].astype("int32")
    options = dict(steps=2, batch_size=1, sequence_length=16, validation=row, learning_rate=1e-2)
    tuned = gpt2_jax.finetune(lm, row, **options, on_metrics=records.append)

    loss = jax.jit(lambda model: optax.softmax_cross_entropy_with_integer_labels(model(row[None, :-1])[0], row[1:]))
    np.testing.assert_allclose(records[1]["loss"], loss(lm.model).mean(), rtol=1e-5)
    np.testing.assert_allclose(records[-1]["validation_loss"], loss(tuned.model).mean(), rtol=1e-5)
    assert jax.tree.structure(tuned.model) == jax.tree.structure(lm.model)
    before, after = parameters(lm.model), parameters(tuned.model)
    same = {name for name in before if np.array_equal(before[name], after[name])}
    assert same == {"h.0.attn.c_proj.scale", "h.0.attn.c_proj.count"}
    np.testing.assert_array_equal(*jax.tree.leaves(tuned.model.hooks), vector)

    with pytest.raises(ValueError, match=r"cannot hold this one .*hook at 'h\.0'.*c_fc is a LoRA"):
        gpt2_jax.finetune(lm, row, **options, out=tmp_path / "run")
    with pytest.raises(ValueError, match="from_scratch cannot initialise"):
        gpt2_jax.finetune(lm, row, **options, from_scratch=True)
    assert not list(tmp_path.iterdir())


def test_a_loss_that_stays_nan_stops_the_run_and_keeps_the_last_good_checkpoint(lm, tmp_path):
    # The fourth update ruins the weights, just before a checkpoint is due.
    optimizer = optax.sgd(lambda step: jax.numpy.where(step == 3, np.inf, 0.1))
    with pytest.raises(training.DivergenceError, match=r"from step 5 to 14: lower learning_rate.* of step 2,"):
        gpt2_jax.finetune(lm, DOCUMENTS, **SHAPE, optimizer=optimizer, out=tmp_path, checkpoint_every=2)
    assert [path.name for path in (tmp_path / "training" / "checkpoints").iterdir()] == ["2"]
    assert not (tmp_path / "config.json").exists()
    assert json.loads((tmp_path / "metrics.jsonl").read_text().splitlines()[-1])["loss"] is None

    def resume(lm=lm, texts=DOCUMENTS, **options):
        return gpt2_jax.finetune(lm, texts, out=tmp_path, **dict(resume=True, optimizer=optimizer) | options)

    # The same weights in another dtype are the same model.
    assert np.isfinite(resume(lm.astype("bfloat16"), steps=2).model.wte[...]).all()
    assert_same_weights(resume(), gpt2_jax.load(tmp_path, dtype="float32"))
    scaled = with_parameters(lm.model, {"h.0.mlp.c_fc.weight": lm.model.h[0].mlp.c_fc.weight[...] * 1.001})
    for change, message in [
        (dict(resume=False), "--resume"),
        (dict(texts=DOCUMENTS[1:]), "another corpus"),
        (dict(lm=small_lm(seed=1)), "another model"),
        (dict(lm=small_lm(activation_function="relu")), "another model"),
        (dict(lm=gpt2_jax.LanguageModel(scaled, lm.tokenizer)), "another model"),
        (dict(batch_size=4), "has batch_size=8, got 4"),
        (dict(steps=1), "is at step 2"),
        (dict(optimizer=None), "another optimizer"),
    ]:
        with pytest.raises(ValueError, match=message):
            resume(**change)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (dict(texts=[]), "the corpus is empty"),
        (dict(texts=[" ", "\n"]), "the corpus is empty"),
        (dict(texts="the cat"), "one batch of 8 x 32 needs 257: add text, or lower batch_size"),
        (dict(texts=[[1, 2]]), "each document must be a str, got list"),
        (dict(texts=b"the cat"), "got bytes"),
        (dict(texts={"text": "the cat"}), "got dict"),
        (dict(validation={"the cat"}), "got set"),
        (dict(texts=np.full(999, 290)), "id 290 is outside the vocabulary"),
        (dict(texts=np.zeros((40, 40), int)), r"shape \[tokens\]"),
        (dict(validation=""), "validation text needs at least 2 tokens"),
        (dict(sequence_length=33), "past the context of 32"),
        (dict(steps=0), "steps must be an integer from 1 up"),
        (dict(warmup_steps=201), "above steps=200"),
        (dict(learning_rate=float("nan")), "learning_rate must be a finite number"),
        (dict(dropout=1), "dropout must be at least 0 and below 1"),
        (dict(remat="no"), "remat must be True or False"),
        (dict(accumulate=3), "accumulate=3 must divide the 8 rows"),
        (dict(epoch=2), "unknown option 'epoch'"),
        (dict(epochs=2, steps=3), "pass one of them"),
        (dict(epochs=0), "epochs must be above 0"),
        (dict(keep="first"), "keep must be 'last' or 'best'"),
        (dict(keep="best", validation_fraction=0), "needs data to validate on"),
        (dict(lora_alpha=16), "pass lora_rank"),
        (dict(lora_rank=2, lora_targets=["q_proj"]), "matches none of the blocks' matrices"),
        (dict(lora_rank=2, from_scratch=True), "drop from_scratch"),
        (dict(texts=[{"prompt": "a", "completion": "b"}, {"question": "a"}]), "at index 1: expected .*'question'"),
        (dict(texts=[{"prompt": "a", "completion": "b"}, "c"]), "both documents and examples"),
        (dict(texts=[{"messages": [{"role": "human", "content": "a"}]}]), "at index 0: .*unknown role 'human'"),
        (dict(texts=[{"prompt": "a", "completion": ""}]), "1 of 1 examples have nothing to learn from"),
        (dict(optimizer=optax.sgd(1), learning_rate=1), "learning_rate is an option of the default optimizer"),
        (dict(resume=True), "pass out= too"),
        (dict(mesh=4), "mesh must be a jax.sharding.Mesh"),
    ],
)
def test_bad_input(lm, options, message):
    with pytest.raises(ValueError, match=message):
        gpt2_jax.finetune(lm, **dict(texts=DOCUMENTS) | options)


def test_running_out_of_memory_says_what_to_change(lm, monkeypatch):
    def exhausted(*arguments, **options):
        raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory while trying to allocate 9 GiB.")

    monkeypatch.setattr(loop, "compile_step", exhausted)
    with pytest.raises(MemoryError, match=r"raise accumulate.*remat.*lower batch_size.*9 GiB"):
        gpt2_jax.finetune(lm, DOCUMENTS)
    with jax.default_device(jax.devices("cpu")[0]):
        huge = jax.jit(jax.numpy.negative).lower(jax.ShapeDtypeStruct((2**15, 2**15), "float32")).compile()
        monkeypatch.setattr(memory.devices, "memory_bytes", lambda: 2**32)
        with pytest.raises(ValueError, match=r"a step needs 8.6 GB, and this machine has 4.3: raise accumulate"):
            memory.check_fits(huge, [jax.devices("cpu")[0]])
