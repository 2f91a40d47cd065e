import contextlib
import os
import pathlib
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest
import safetensors.flax

import gpt2_jax
from gpt2_jax import checkpoint as checkpoints
from gpt2_jax.checkpoint import WouldOverwriteError, check_free, load_checkpoint, save_checkpoint, writing_lock
from gpt2_jax.models import parameters, with_parameters
from tests.checkpoint.common import assert_refused, assert_same_model, load
from tests.checkpoints import FLAX, SHARDED, SINGLE, copy_of, read_json, update_json
from tests.conftest import GOLDEN
from tests.models import tiny_model


@pytest.fixture(scope="module")
def lm():
    return gpt2_jax.load(SINGLE, dtype="float32")


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def tensors(folder):
    files = (safetensors.flax.load_file(path) for path in folder.glob("*.safetensors"))
    return {name: np.float32(array) for file in files for name, array in file.items()}


@pytest.mark.parametrize(
    "source", [SINGLE, SHARDED, *(GOLDEN / "families" / name for name in ("glm", "qwen3"))], ids=lambda path: path.name
)
def test_the_tensors_are_those_that_transformers_wrote(source, tmp_path):
    gpt2_jax.load(source, dtype="float32").save(saved := tmp_path / "new" / "model")
    jax.tree.map(np.testing.assert_array_equal, tensors(saved), tensors(source))
    assert len({path.stat().st_mode for path in saved.iterdir()}) == 1
    assert not list(tmp_path.rglob(".*"))


def test_an_untied_model_in_mixed_dtypes_comes_back_with_its_settings(lm, tmp_path):
    options = {"dtype": "bfloat16", "backend": "reference"}
    model = tiny_model(vocab_size=384, tie_word_embeddings=False, n_inner=64, window=0, cache_dtype="int8", **options)
    gpt2_jax.LanguageModel(model, lm.tokenizer).save(tmp_path)
    assert_same_model(load(tmp_path, **options), model)
    other = load(tmp_path, window=9, cache_dtype="float16", **options)
    assert (other.window, other.cache_dtype) == (9, "float16")


def test_other_fields_come_back_but_no_local_path(folder):
    own = {"resid_pdrop": 0.3, "task_specific_params": {"text-generation": {"max_length": 50}}}
    paths = {"_name_or_path": "private/run", "training": {"out": "~/private", "data": ["/private/text.txt"]}}
    update_json(folder / "config.json", **own | paths, torch_dtype="float16")
    update_json(folder / "generation_config.json", pad_token_id=7, repetition_penalty=1.5)
    gpt2_jax.load(folder).save(new := folder / "new")
    config, generation = (read_json(new / name) for name in ("config.json", "generation_config.json"))
    assert own.items() <= config.items() and "torch_dtype" not in config
    assert (generation["pad_token_id"], generation["repetition_penalty"]) == (7, 1.5)
    assert not any(b"private" in data for data in contents(new).values())


def test_a_model_that_its_folder_could_not_reproduce_is_refused(lm, tmp_path):
    changed = jax.tree.map(lambda array: array, lm.model)
    changed.h[1].ln_2.epsilon = 0.5
    not_finite = with_parameters(lm.model, {"ln_f.bias": parameters(lm.model)["ln_f.bias"] * np.nan})
    for model, error, message in [
        (changed, ValueError, "h.1.ln_2.epsilon is 0.5"),
        (gpt2_jax.with_hooks(lm.model, {"h.0": lambda x, _: x}), ValueError, "a hook at 'h.0'"),
        (tiny_model("llama", sliding_window=4), ValueError, "'llama' has no place for its sliding_window"),
        (not_finite, FloatingPointError, "ln_f.bias holds NaN"),
    ]:
        with pytest.raises(error, match=message):
            save_checkpoint(checkpoints.Checkpoint(model, lm.tokenizer, {}, {}), tmp_path / "new" / "model")
        assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("source", [SHARDED, FLAX], ids=lambda path: path.name)
def test_a_model_is_replaced_only_when_asked_and_other_files_stay(lm, tmp_path, source):
    folder = copy_of(source, tmp_path)
    own = ["notes.txt", "pytorch_model.bin.bak", "flax_model_old.msgpack", "model-00001-of-00009.safetensors"]
    for name in own:
        (folder / name).write_text("mine")
    before = contents(folder)
    with pytest.raises(FileExistsError, match="overwrite=True"):
        lm.save(folder)
    with pytest.raises(ValueError, match="is a file"):
        lm.save(folder / "notes.txt", overwrite=True)
    assert contents(folder) == before
    for model in (lm.model, jax.tree.map(lambda array: array * 2, lm.model)):
        gpt2_jax.LanguageModel(model, lm.tokenizer).save(folder, overwrite=True)
        assert_same_model(load(folder), model)
    lm.save(tmp_path / "clean")
    assert contents(folder).keys() == {*contents(tmp_path / "clean"), *own, "expected.json"}


@pytest.mark.parametrize(
    ("name", "beside_a_model"),
    [(name, False) for name in ("config.json", "vocab.json", "model.safetensors")]
    + [(name, True) for name in ("config.json", "pytorch_model.bin", "adapter_config.json")],
)
def test_a_file_that_only_has_a_models_name_is_never_removed(lm, folder, name, beside_a_model):
    if not beside_a_model:
        (folder := folder / "other").mkdir()
    (folder / name).write_text('{"mine": true}')
    before = contents(folder)
    for call in (check_free, lm.save):
        with pytest.raises(WouldOverwriteError, match=f"{name} is in the way"):
            call(folder, overwrite=True)
    assert contents(folder) == before


@contextlib.contextmanager
def after_rename(count, action):
    """Runs `action` once a save has renamed that many files."""
    rename, done = pathlib.Path.rename, []

    def counted(source, target):
        done.append(rename(source, target))
        if len(done) == count:
            action()

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pathlib.Path, "rename", counted)
        yield


@pytest.mark.parametrize("renames", [1, 6, 9, 12])
def test_an_interrupted_save_leaves_the_old_model_and_a_killed_one_no_mixture(lm, tmp_path, monkeypatch, renames):
    folder, killed = copy_of(SHARDED, tmp_path), tmp_path / "killed"
    before = contents(folder)

    def interrupt():
        shutil.copytree(folder, killed)
        raise KeyboardInterrupt

    with after_rename(renames, interrupt), pytest.raises(KeyboardInterrupt):
        lm.save(folder, overwrite=True)
    assert contents(folder) == before
    monkeypatch.setattr(checkpoints.folder, "_RENAMING_SECONDS", 0)
    assert_refused(killed, FileNotFoundError, "was cut short: save the model again")
    for path in (folder, killed):
        lm.save(path, overwrite=True)
    assert contents(killed) == contents(folder)


@pytest.mark.parametrize("step", ["read_tokenizer", "fit_token_ids", "fill_parameters"])
def test_a_save_during_a_load_gives_one_whole_model(lm, tmp_path, monkeypatch, step):
    folder, original = copy_of(SHARDED, tmp_path), getattr(checkpoints.loading, step)

    def save_first(*arguments, **options):
        monkeypatch.setattr(checkpoints.loading, step, original)
        lm.save(folder, overwrite=True)
        return original(*arguments, **options)

    monkeypatch.setattr(checkpoints.loading, step, save_first)
    model, tokenizer, *_ = load_checkpoint(folder, dtype="float32")
    whole = load_checkpoint(SHARDED if step == "fill_parameters" else SINGLE, dtype="float32")
    assert_same_model(model, whole.model)
    assert tokenizer.vocab_size == whole.tokenizer.vocab_size


def test_a_load_waits_for_a_save_that_is_renaming_its_files(lm, tmp_path, monkeypatch):
    folder, waiting, loads = copy_of(SHARDED, tmp_path), threading.Event(), []
    monkeypatch.setattr(checkpoints.folder.time, "sleep", lambda _: waiting.set())
    with ThreadPoolExecutor(1) as pool:
        with after_rename(9, lambda: (loads.append(pool.submit(load, folder)), waiting.wait(30))):
            lm.save(folder, overwrite=True)
        assert waiting.is_set()
        assert_same_model(loads[0].result(), lm.model)


def test_loading_writes_nothing_so_the_folder_may_be_read_only(folder):
    os.utime(folder, ns=(0, 0))
    load(folder)
    assert folder.stat().st_mtime_ns == 0


def test_only_the_thread_that_holds_the_lock_may_write(lm, tmp_path):
    with writing_lock(tmp_path), ThreadPoolExecutor(1) as pool:
        for _ in ("before the holder saves", "after"):
            with pytest.raises(WouldOverwriteError, match="another run or save is writing"):
                pool.submit(lm.save, tmp_path, overwrite=True).result()
            lm.save(tmp_path, overwrite=True)
    assert not list(tmp_path.glob(".*"))


@pytest.mark.slow
def test_the_lock_keeps_out_another_process_until_it_is_killed(lm, tmp_path):
    code = "import sys, gpt2_jax.checkpoint as c\nwith c.writing_lock(sys.argv[1]): print(flush=True); input()"
    with subprocess.Popen(
        [sys.executable, "-c", code, tmp_path], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as holder:
        holder.stdout.readline()
        with pytest.raises(WouldOverwriteError, match="another run or save is writing"):
            lm.save(tmp_path)
        holder.kill()
    lm.save(tmp_path)
    assert not list(tmp_path.glob(".*"))
