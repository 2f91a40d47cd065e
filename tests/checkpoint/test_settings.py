"""A checkpoint's own settings: generation_config.json, and the ids that start and end a text."""

import json

import numpy as np
import pytest

import gpt2_jax
from gpt2_jax.checkpoint import load_checkpoint, save_checkpoint
from tests.checkpoint.common import REPORTS, assert_refused
from tests.checkpoints import SHARDED, copy_of, read_json, update_json
from tests.conftest import GOLDEN


def defaults(folder, **options):
    return load_checkpoint(folder, **options).generation_defaults


@pytest.mark.slow
@pytest.mark.parametrize("name", ["generation-eos", "generation-defaults"])
def test_generating_follows_the_folders_settings_as_transformers_does(name):
    expected, lm = read_json(REPORTS / name / "expected.json"), gpt2_jax.load(REPORTS / name, dtype="float32")
    completion = lm.generate(expected["text"], max_new_tokens=expected["max_new_tokens"])
    assert list(completion.tokens) == expected["greedy_ids"]


@pytest.mark.parametrize(
    ("saved", "options"),
    [
        ({"do_sample": True}, {"do_sample": True, "top_k": 50}),
        ({"do_sample": True, "top_k": 0, "top_p": 0.9}, {"do_sample": True, "top_p": 0.9}),
        ({"temperature": 0.5, "typical_p": 0.5}, {"do_sample": False, "temperature": 0.5, "top_k": 50}),
        ({"top_k": 50, "num_return_sequences": 1, "length_penalty": 2.0, "min_length": 0, "max_length": 48}, {}),
        ({"num_beams": 2, "early_stopping": "never"},) * 2,
        ({"max_length": 20, "suppress_tokens": [3], "bad_words_ids": [[4, 5]]},) * 2,
        ({"max_length": 20, "max_new_tokens": 4, "stop_strings": "."}, {"max_new_tokens": 4, "stop_strings": ["."]}),
    ],
)
def test_options_under_our_names(folder, saved, options):
    update_json(folder / "generation_config.json", **saved)
    checkpoint = load_checkpoint(folder)
    assert checkpoint.generation_defaults == options
    save_checkpoint(checkpoint, folder, overwrite=True)
    assert saved.items() <= read_json(folder / "generation_config.json").items()


def test_an_old_config_json_holds_the_options(folder):
    update_json(folder / "config.json", max_length=20, temperature=1.0, top_k=50, repetition_penalty=1.5)
    assert defaults(folder) == {}
    (folder / "generation_config.json").unlink()
    save_checkpoint(load_checkpoint(folder), folder / "new")
    assert defaults(folder) == defaults(folder / "new") == {"repetition_penalty": 1.5}


@pytest.mark.parametrize(
    "saved",
    [
        {"typical_p": 0.9, "do_sample": True},
        {"do_sample": True, "num_beams": 2},
        {"penalty_alpha": 0.6},
        {"forced_eos_token_id": 0},
        {"min_length": 9},
        {"begin_suppress_tokens": [1]},
        {"temperature": "0.7"},
    ],
    ids=json.dumps,
)
def test_an_option_that_we_lack_is_refused_unless_the_caller_brings_others(folder, saved):
    update_json(folder / "generation_config.json", **saved)
    assert_refused(folder, ValueError, f"generation_config.json: {next(iter(saved))}.*generation_defaults={{}}")
    save_checkpoint(load_checkpoint(folder, generation_defaults={"min_new_tokens": 2}), folder, overwrite=True)
    assert defaults(folder) == {"min_new_tokens": 2}


@pytest.mark.parametrize(
    ("given", "again"),
    [
        ({"temperature": np.float32(0.5)}, {"do_sample": True, "temperature": 0.5}),  # and no top_k of 50
        ({"temperature": 0},) * 2,
        ({"presence_penalty": 1.0, "seed": 3, "eos_token_id": []},) * 2,
        ({"eos_token_id": 7, "stop_ids": ((1, 2),)}, {"eos_token_id": [7], "stop_ids": [[1, 2]]}),
    ],
)
def test_a_callers_options_are_saved(folder, given, again):
    save_checkpoint(load_checkpoint(folder, generation_defaults=given), folder, overwrite=True)
    assert defaults(folder) == again


@pytest.mark.parametrize(
    ("config", "generation", "eos_ids", "stops"),
    [
        (50256, 50256, (0,), None),
        (0, [7, 0], (0, 7), None),
        (0, [0, 50256], (0,), None),
        (0, 7, (0,), [7]),
        (7, None, (0,), [7]),  # A word that was chosen ends a generated text, but joins no documents.
        ([290, 0], 290, (290, 0), [290]),
        (None, None, (), None),
    ],
)
def test_eos_ids(tmp_path, config, generation, eos_ids, stops):
    folder = copy_of(SHARDED, tmp_path)  # Its special tokens are 0, the EOS, and 290.
    update_json(folder / "config.json", eos_token_id=config, bos_token_id=7)
    update_json(folder / "generation_config.json", eos_token_id=generation)
    for _ in ("as it came", "as it is saved"):
        model, _, options, _ = checkpoint = load_checkpoint(folder)
        assert (model.config.bos_token_id, model.config.eos_token_ids, options.get("eos_token_id")) == (
            0,
            eos_ids,
            stops,
        )
        save_checkpoint(checkpoint, folder, overwrite=True)


def test_a_familys_default_id_that_is_a_word_ends_nothing(tmp_path):
    """Llama's 1 and 2 are to this small vocabulary what GPT-2's 50256 is to a large one."""
    folder = copy_of(GOLDEN / "families" / "llama", tmp_path)
    for name in ("config.json", "generation_config.json"):
        update_json(folder / name, bos_token_id=1, eos_token_id=2)
    model, _, options, _ = load_checkpoint(folder)
    assert (model.config.bos_token_id, model.config.eos_token_ids, options) == (0, (0,), {})
