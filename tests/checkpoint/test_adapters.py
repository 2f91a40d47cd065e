"""PEFT's format, the dtype of a save, and the model card. PEFT 0.22 wrote the folders in golden/adapters."""

import shutil

import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.flax

from gpt2_jax.checkpoint import WouldOverwriteError, derived, load_checkpoint, save_adapter, save_checkpoint
from gpt2_jax.models import adapter_parameters, add_lora, merged, parameters, with_hooks, with_parameters
from tests.checkpoint.common import REPORTS, assert_refused, assert_same_model, forward, load
from tests.checkpoints import SINGLE, copy_of, read_json, update_json
from tests.conftest import GOLDEN

ALONE, BESIDE = REPORTS / "lora-adapter", REPORTS / "lora-beside-base"


@pytest.fixture
def tuned():
    checkpoint = load_checkpoint(SINGLE, dtype="float32", window=5)
    return checkpoint._replace(model=add_lora(checkpoint.model, rank=2, alpha=0.5))


@pytest.mark.parametrize(
    "source", [ALONE, BESIDE, *sorted((GOLDEN / "adapters").iterdir())], ids=lambda path: path.name
)
def test_pefts_adapters_give_its_logits_and_survive_both_kinds_of_save(source, tmp_path):
    expected, checkpoint = read_json(source / "expected.json"), load_checkpoint(source, dtype="float32")
    logits = forward(merged(checkpoint.model), np.array([expected["ids"]]))
    np.testing.assert_allclose(logits[0, -1], expected["last_logits"], rtol=0, atol=1e-3)
    save_adapter(checkpoint, tmp_path / "adapter")
    assert_same_model(load(tmp_path / "adapter"), checkpoint.model)
    ours, theirs = (
        safetensors.flax.load_file(path / "adapter_model.safetensors") for path in (tmp_path / "adapter", source)
    )
    assert ours.keys() == theirs.keys()
    save_checkpoint(checkpoint, tmp_path / "merged")
    assert_same_model(load(tmp_path / "merged"), merged(checkpoint.model))


def test_modules_to_save_train_with_the_adapter():
    names = adapter_parameters(load(GOLDEN / "adapters" / "gpt2-patterns"))
    assert {name for name in names if "updates" not in name} == {"ln_f.weight", "ln_f.bias", "lm_head"}


def test_an_adapter_names_its_base_only_while_the_weights_are_still_those(tuned, tmp_path):
    save_adapter(tuned._replace(metadata=derived(tuned.metadata)), tmp_path)
    assert_refused(tmp_path, FileNotFoundError, "does not name its base model.*adapter=")
    assert_same_model(load(SINGLE, adapter=tmp_path), tuned.model)
    update_json(tmp_path / "adapter_config.json", base_model_name_or_path="/no/such/base")
    assert_refused(tmp_path, FileNotFoundError, "an adapter for '/no/such/base', which cannot be found")


def test_an_adapter_finds_a_base_on_disk_and_tells_nobody_where_that_is(tmp_path, monkeypatch):
    base = shutil.copytree(SINGLE, tmp_path / "private" / "base")
    checkpoint = load_checkpoint(base, dtype="float32")
    checkpoint = checkpoint._replace(model=add_lora(checkpoint.model, rank=2))
    far, near = tmp_path / "far", base.with_name("near")
    for folder in far, near:
        save_adapter(checkpoint, folder)
        assert not any(b"private" in file.read_bytes() for file in folder.iterdir())
        assert_same_model(load(folder), checkpoint.model)

    monkeypatch.setenv("XDG_DATA_HOME", str(base / "config.json"))  # Another user's, in which nothing can be written.
    save_adapter(checkpoint, far, overwrite=True)
    assert_refused(far, FileNotFoundError, r"an adapter for 'base@\w+', which cannot be found.*adapter=")
    assert_same_model(load(near), checkpoint.model)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"use_dora": True}, "'use_dora' is True, which is not supported"),
        ({"peft_type": "IA3"}, "'IA3'"),
        ({"bias": "all"}, "'bias' is 'all'"),
        ({"init_lora_weights": "pissa"}, "'pissa'"),
        ({"r": 2}, r"h.0.attn.c_attn.lora_A.weight is float32 \(4, 24\), and must be floats \(2, 24\)"),
        ({"target_modules": ["c_attn", "c_fc"]}, "has no tensor transformer.h.0.mlp.c_fc.lora_A.weight"),
        ({"layers_to_transform": 0}, "'transformer.h.1.attn.c_attn.lora_A.weight' is not an update"),
        ({"target_modules": "("}, "cannot load"),
    ],
)
def test_an_adapter_that_is_refused(tmp_path, fields, message):
    update_json((folder := copy_of(BESIDE, tmp_path)) / "adapter_config.json", **fields)
    assert_refused(folder, ValueError, message)


def test_an_adapter_for_another_base_names_the_first_tensor_that_differs():
    assert_refused(SINGLE, ValueError, r"h.0.attn.c_attn.lora_A.weight is .*must be floats \(4, 32\)", adapter=ALONE)


def test_what_save_adapter_refuses(tuned, folder):
    with pytest.raises(WouldOverwriteError, match=r"config\.json is in the way"):
        save_adapter(tuned, folder, overwrite=True)  # Beside a model, it would change what that loads as.
    name, array = next(iter(adapter_parameters(tuned.model).items()))
    for model, error, message in [
        (merged(tuned.model), ValueError, "has no adapter"),
        (with_hooks(tuned.model, {"h.0": lambda x, _: x}), ValueError, "a hook"),
        (with_parameters(tuned.model, {name: array * np.nan}), FloatingPointError, "lora_A.weight holds NaN"),
    ]:
        with pytest.raises(error, match=message):
            save_adapter(tuned._replace(model=model), folder / "adapter")
    save_adapter(tuned, folder / "adapter")
    with pytest.raises(WouldOverwriteError, match="overwrite=True"):
        save_adapter(tuned, folder / "adapter")


def test_saving_in_another_dtype(tmp_path):
    checkpoint = load_checkpoint(SINGLE, dtype="float32")
    save_checkpoint(checkpoint, tmp_path, dtype="bfloat16")
    saved, original = (safetensors.flax.load_file(path / "model.safetensors") for path in (tmp_path, SINGLE))
    for name, array in original.items():
        np.testing.assert_array_equal(saved[name], np.asarray(array).astype(jnp.bfloat16), strict=True)
    assert read_json(tmp_path / "config.json")["dtype"] == "bfloat16"
    huge = with_parameters(checkpoint.model, {"ln_f.bias": parameters(checkpoint.model)["ln_f.bias"] + 1e5})
    with pytest.raises(FloatingPointError, match="too large for float16"):
        save_checkpoint(checkpoint._replace(model=huge), tmp_path, overwrite=True, dtype="float16")


def test_the_model_card_has_the_options_and_no_path_and_never_replaces_the_users_own(tuned, tmp_path):
    def save(steps):
        metadata = derived(tuned.metadata, training={"steps": steps, "out": str(tmp_path)})
        save_checkpoint(tuned._replace(metadata=metadata), tmp_path, overwrite=True)
        return (tmp_path / "README.md").read_text()

    first, card = save(3), save(4)
    assert "steps: `3`" in first and "steps: `4`" in card
    assert str(tmp_path) not in card and SINGLE.name not in card
    save_checkpoint(load_checkpoint(tmp_path), tmp_path, overwrite=True)
    assert (tmp_path / "README.md").read_text() == card
    (tmp_path / "README.md").write_text(edited := card.replace("A trained", "My"))
    assert save(5) == edited
