import json

import jax
import numpy as np
import optax
import pytest

import gpt2_jax
from gpt2_jax import training
from gpt2_jax.training import loop, memory
from tests.training.conftest import DOCUMENTS, assert_same_weights, small_lm

SHAPE = dict(batch_size=8, sequence_length=16)


def test_it_learns_to_end_a_document_and_leaves_the_model_that_came_in(capsys):
    lm, records = small_lm(dtype="float16"), []
    options = dict(steps=60, learning_rate=2e-2, validate_every=30, from_scratch=True, separate_documents=True)
    tuned = gpt2_jax.finetune(lm, DOCUMENTS, **SHAPE, **options, on_metrics=records.append)
    completion = tuned.generate("<|endoftext|>the fox", max_new_tokens=16)
    assert (completion.text, completion.finish_reason) == (" sat on the mat", "eos")
    assert {array.dtype for array in jax.tree.leaves(tuned.model)} == {np.dtype("float32")}
    assert_same_weights(lm, small_lm(dtype="float16"))
    losses = {record["step"]: record["validation_loss"] for record in records if "validation_loss" in record}
    assert list(losses) == [0, 30, 60] and losses[60] < 0.5
    assert abs(losses[0] - np.log(290)) < 0.1  # as from weights that know nothing
    assert [record["step"] for record in records if "loss" in record] == list(range(1, 61))
    assert "tokens/s, 0:00:00 left" in capsys.readouterr().err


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

    assert np.isfinite(resume(steps=2).model.wte[...]).all()
    for change, message in [
        (dict(resume=False), "--resume"),
        (dict(texts=DOCUMENTS[1:]), "another corpus"),
        (dict(lm=small_lm(seed=1)), "another model"),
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
        (dict(epochs=2), "unknown option 'epochs'"),
        (dict(optimizer=optax.sgd(1), learning_rate=1), "learning_rate is an option of the default optimizer"),
        (dict(resume=True), "pass out= too"),
        (dict(mesh=4), "mesh must be a jax.sharding.Mesh"),
    ],
)
def test_bad_input(lm, options, message):
    with pytest.raises(ValueError, match=message):
        gpt2_jax.finetune(lm, **dict(texts=DOCUMENTS) | options)


def test_a_saved_model_is_not_trained_over(lm, tmp_path):
    lm.save(tmp_path)
    for resume in (False, True):
        with pytest.raises(FileExistsError, match="--overwrite"):
            gpt2_jax.finetune(lm, DOCUMENTS, out=tmp_path, resume=resume)


def test_running_out_of_memory_says_what_to_change(lm, monkeypatch):
    def exhausted(*arguments, **options):
        raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory while trying to allocate 9 GiB.")

    monkeypatch.setattr(loop, "compile_step", exhausted)
    with pytest.raises(MemoryError, match=r"raise accumulate.*remat.*lower batch_size.*9 GiB"):
        gpt2_jax.finetune(lm, DOCUMENTS)
    with jax.default_device(jax.devices("cpu")[0]):
        huge = jax.jit(jax.numpy.negative).lower(jax.ShapeDtypeStruct((2**15, 2**15), "float32")).compile()
        monkeypatch.setattr(memory.os, "sysconf", lambda name: 2**16)
        with pytest.raises(ValueError, match=r"a step needs 8.6 GB, and this machine has 4.3: raise accumulate"):
            memory.check_fits(huge, [jax.devices("cpu")[0]])
