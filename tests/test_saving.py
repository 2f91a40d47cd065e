import pathlib

import jax
import numpy as np
import pytest
import safetensors.numpy

import gpt2_jax
from gpt2_jax.checkpoint.tensors import read_tensors
from gpt2_jax.saving import vocabulary
from tests.checkpoints import FLAX, SHARDED, SINGLE, copy_of, read_json, update_json
from tests.models import tiny_model

TEXT = " the naïve 🙂<pad> thee<|endoftext|>\n"


@pytest.fixture(scope="module")
def lm():
    return gpt2_jax.load(SINGLE, dtype="float32")


def assert_same(folder, lm):
    again = gpt2_jax.load(folder, dtype=lm.model.dtype, backend=lm.model.backend)
    assert again.config == lm.config
    assert (again.tokenizer.added, again.tokenizer.encode(TEXT)) == (lm.tokenizer.added, lm.tokenizer.encode(TEXT))
    rows = lm.config.vocab_size  # Padding is not saved.
    jax.tree.map(lambda got, want: np.testing.assert_array_equal(got[:rows], want[:rows]), again.model, lm.model)


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize("source", [SINGLE, SHARDED])
def test_the_files_say_what_transformers_own_do(source, tmp_path):
    gpt2_jax.load(source, dtype="float32").save(saved := tmp_path / "new" / "model")
    ours, theirs = read_tensors(saved), read_tensors(source)
    assert ours.keys() == theirs.keys()
    for name, tensor in theirs.items():
        np.testing.assert_array_equal(ours[name].read(), tensor.read().astype(np.float32), name)
    names = {
        name for file in source.glob("*.safetensors") for name in safetensors.safe_open(file, "numpy").offset_keys()
    }
    assert safetensors.numpy.load_file(saved / "model.safetensors").keys() == names
    ours, theirs = (read_json(folder / "tokenizer.json") for folder in (saved, source))
    assert (ours["added_tokens"], ours["model"]["vocab"]) == (theirs["added_tokens"], theirs["model"]["vocab"])
    assert [merge.split() for merge in ours["model"]["merges"]] == theirs["model"]["merges"]
    assert len({path.stat().st_mode for path in saved.iterdir()}) == 1
    assert [path.name for path in saved.parent.iterdir()] == ["model"]


def test_an_untied_model_in_mixed_dtypes_comes_back_the_same(lm, tmp_path):
    model = tiny_model(dtype="bfloat16", vocab_size=lm.config.vocab_size, tie_word_embeddings=False, n_inner=64)
    (untied := gpt2_jax.LanguageModel(model, lm.tokenizer)).save(tmp_path)
    assert_same(tmp_path, untied)


def test_a_bos_several_eos_ids_and_plain_special_tokens_come_back(tmp_path):
    folder = copy_of(FLAX, tmp_path)
    update_json(folder / "tokenizer_config.json", add_bos_token=True)
    update_json(folder / "generation_config.json", eos_token_id=[0, 5])
    (lm := gpt2_jax.load(folder, split_special_tokens=True)).save(tmp_path / "new")
    assert_same(tmp_path / "new", lm)
    assert gpt2_jax.load(tmp_path / "new").tokenizer.encode_prompt("a") == [0, 65]


def test_a_merge_that_never_applies_keeps_its_place():
    merges = [b"bc", b"ab", b"cd", b"abcd"]
    tokenizer = gpt2_jax.Tokenizer({token: id for id, token in enumerate([b"a", b"b", b"c", b"d", *merges])}, merges)
    assert vocabulary.tokenizer_json(tokenizer)["model"]["merges"] == ["b c", "a b", "c d", "ab cd"]


def test_a_model_is_replaced_only_when_asked_and_other_files_stay(lm, tmp_path):
    folder = copy_of(SHARDED, tmp_path)
    (folder / "notes.txt").write_text("mine")
    before = contents(folder)
    with pytest.raises(FileExistsError, match="overwrite=True"):
        lm.save(folder)
    with pytest.raises(ValueError, match="is a file"):
        lm.save(folder / "notes.txt", overwrite=True)
    assert contents(folder) == before
    for model in (lm.model, jax.tree.map(lambda array: np.asarray(array) * 2, lm.model)):
        (new := gpt2_jax.LanguageModel(model, lm.tokenizer)).save(folder, overwrite=True)
        assert_same(folder, new)
    assert contents(folder)["notes.txt"] == b"mine" and not list(folder.glob("*-of-*"))


@pytest.mark.parametrize("renames", [0, 3, 12])
def test_an_interrupted_save_leaves_the_old_model(lm, tmp_path, monkeypatch, renames):
    folder, rename, done = copy_of(SHARDED, tmp_path), pathlib.Path.rename, []
    before = contents(folder)

    def interrupted(source, target):
        done.append(source)
        if len(done) == renames + 1:
            assert renames == 0 or not (folder / "config.json").exists()  # A mixture must not open.
            raise KeyboardInterrupt
        return rename(source, target)

    monkeypatch.setattr(pathlib.Path, "rename", interrupted)
    with pytest.raises(KeyboardInterrupt):
        lm.save(folder, overwrite=True)
    assert contents(folder) == before
