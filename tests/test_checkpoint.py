import dataclasses
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import serialization, traverse_util
from safetensors.numpy import load_file, save_file

import gpt2_jax
from gpt2_jax.checkpoint import load_checkpoint
from gpt2_jax.checkpoint.config import read_config
from tests.checkpoints import FLAX, SHARDED, SINGLE, copy_of, read_json, update_json
from tests.parity.rule import KERNELS, assert_within_rule, needs_attention

WEIGHTS = load_file(SINGLE / "model.safetensors")
WTE = WEIGHTS["transformer.wte.weight"]
forward = jax.jit(lambda model, tokens: model(tokens))


@pytest.fixture
def folder(tmp_path):
    return copy_of(SINGLE, tmp_path)


def load(source, **options):
    return load_checkpoint(source, **{"dtype": "float32"} | options)[0]


def assert_same_model(got, wanted):
    jax.tree.map(np.testing.assert_array_equal, got, wanted)


def assert_refused(source, error, message, **options):
    with pytest.raises(error, match=message) as raised:
        load(source, **options)
    assert "\n" not in str(raised.value)


def assert_logits_as_in(case, logits):
    ids, logits = case["ids"], np.asarray(logits)
    top = logits.max(axis=1)
    totals = top + np.log(np.exp(logits - top[:, None]).sum(axis=1))
    np.testing.assert_allclose(logits[-1, case["last_top_ids"]], case["last_top_logits"], rtol=0, atol=1e-3)
    np.testing.assert_allclose(totals[-1], case["last_logsumexp"], rtol=0, atol=1e-3)
    logprobs = logits[np.arange(len(ids) - 1), ids[1:]] - totals[:-1]
    np.testing.assert_allclose(logprobs, case["token_logprobs"], rtol=0, atol=1e-3)


def test_golden_logits(real_lm, golden):
    for case in golden["logits"]:
        ids = case["ids"]
        # Attention is causal, so padding changes nothing, and the short cases share one program.
        padded = np.pad(ids, (0, -len(ids) % 128))[None]
        assert_logits_as_in(case, np.asarray(forward(real_lm.model, padded))[0, : len(ids)])


def test_config_fields_change_the_logits_as_in_transformers(folder, golden):
    saved = read_json(folder / "config.json")
    for case in golden["configs"]:
        update_json(folder / "config.json", **saved | case["fields"])
        assert_logits_as_in(case, forward(load(folder), np.array([case["ids"]]))[0])


@pytest.mark.parametrize("source", [SINGLE, SHARDED, FLAX], ids=lambda path: path.name)
def test_tiny_checkpoints_match_transformers(source):
    expected = read_json(source / "expected.json")
    model, tokenizer = load_checkpoint(source, dtype="float32")
    assert tokenizer.encode(expected["text"]) == expected["ids"]
    logits = forward(model, np.array([expected["ids"]]))
    np.testing.assert_allclose(logits[0, -1], expected["last_logits"], rtol=0, atol=1e-3)


@needs_attention
@pytest.mark.parametrize(
    ("source", "layers"), [(FLAX, 1), (SHARDED, 1), (SINGLE, 2)], ids=["odd-sizes", "sharded", "layer-scaled"]
)
def test_the_kernels_agree_with_the_reference(tmp_path, source, layers):
    """The odd sizes are heads of 12, a width of 24 and an MLP of 40, with the exact GELU and a head of its own."""
    folder, tokens = copy_of(source, tmp_path), np.array([read_json(source / "expected.json")["ids"]])
    update_json(folder / "config.json", n_layer=layers)
    got, plain = (forward(load(folder, dtype="float16", backend=name), tokens) for name in (KERNELS, "reference"))
    assert_within_rule(got, plain, forward(load(folder), tokens), kernel_dtype=np.float16)


def test_options_dtypes_and_padding():
    model = load(SINGLE, dtype="bfloat16", backend="reference", window=5)
    assert (model.backend, model.window) == ("reference", 5)
    linear = model.h[1].mlp.c_fc
    assert (linear.weight.dtype, linear.bias.dtype, model.wte.dtype) == (jnp.bfloat16, jnp.float32, jnp.float16)
    np.testing.assert_array_equal(linear.weight[...], WEIGHTS["transformer.h.1.mlp.c_fc.weight"].T.astype(jnp.bfloat16))
    np.testing.assert_array_equal(model.head, np.pad(WTE.astype(np.float16), ((0, 384 - 290), (0, 0))))


@pytest.mark.parametrize(
    "weights",
    [
        {name.removeprefix("transformer."): array for name, array in WEIGHTS.items()},
        {f"_orig_mod.{name}": array for name, array in WEIGHTS.items()},
        {name.replace("transformer.wte", "lm_head"): array for name, array in WEIGHTS.items()},
        WEIGHTS | {"lm_head.weight": WTE.copy()},
        WEIGHTS | {"h.0.attn.bias": np.ones((1, 1, 48, 48), bool), "h.0.attn.masked_bias": np.array(-1e4)},
    ],
    ids=["no prefix", "compiled", "head only", "head twice", "mask buffers"],
)
def test_other_spellings_of_the_same_weights(folder, weights):
    save_file(weights, folder / "model.safetensors")
    assert_same_model(load(folder), load(SINGLE))


def test_float16_file(folder):
    save_file({name: array.astype(np.float16) for name, array in WEIGHTS.items()}, folder / "model.safetensors")
    assert_same_model(load(folder), jax.tree.map(lambda array: np.asarray(array).astype(np.float16), load(SINGLE)))


@pytest.mark.parametrize("config_says_tied", [False, True])
def test_separate_head(folder, config_says_tied):
    save_file(WEIGHTS | {"lm_head.weight": 2 * WTE}, folder / "model.safetensors")
    update_json(folder / "config.json", tie_word_embeddings=config_says_tied)
    model = load(folder)
    np.testing.assert_array_equal(model.head[:290], 2 * WTE)
    np.testing.assert_array_equal(model.wte[:290], WTE)


def test_a_truncated_flax_file(tmp_path):
    path = next(copy_of(FLAX, tmp_path).glob("*.msgpack"))
    path.write_bytes(path.read_bytes()[:-9])
    assert_refused(path.parent, ValueError, f"{path.name}: it is cut short")


def test_a_flax_file_that_is_not_sharded(tmp_path):
    folder, tree = copy_of(FLAX, tmp_path), {}
    for shard in folder.glob("*.msgpack"):
        tree |= traverse_util.flatten_dict(serialization.msgpack_restore(shard.read_bytes()))
        shard.unlink()
    (folder / "flax_model.msgpack").write_bytes(serialization.msgpack_serialize(traverse_util.unflatten_dict(tree)))
    assert_same_model(load(folder), load(FLAX))


@pytest.mark.parametrize(
    ("saved", "loaded"),
    [
        ({"layer_norm_epsilon": 0.1, "scale_attn_weights": False, "bos_token_id": 7, "eos_token_id": None},) * 2,
        ({"num_attention_heads": 4, "eos_token_id": [5]}, {"n_head": 4, "eos_token_id": 5}),
        ({"bos_token_id": 50256, "eos_token_id": 50256}, {"bos_token_id": 0, "eos_token_id": 0}),
        ({"eos_token_id": [5, 6]}, {"eos_token_id": 5, "other_eos_token_ids": (6,)}),
    ],
)
def test_config_fields(folder, saved, loaded):
    update_json(folder / "config.json", **saved)
    assert load(folder).config == dataclasses.replace(load(SINGLE).config, **loaded)


@pytest.mark.parametrize(("saved", "loaded"), [([7, 3], (3, 7)), ([3, 50256], (3,)), (7, (3,)), (None, (3,))])
def test_the_generation_config_adds_eos_ids_but_replaces_none(folder, saved, loaded):
    update_json(folder / "config.json", eos_token_id=3)
    update_json(folder / "generation_config.json", eos_token_id=saved)
    assert read_config(folder).eos_token_ids == loaded


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"model_type": "llama"}, "config.json: its model_type is 'llama'"),
        ({"activation_function": "mish"}, "activation_function='mish' is not supported"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"eos_token_id": "1"}, "eos_token_id must be an id"),
        ({"is_causal": False}, "is_causal is false"),
        ({"scale_attn_weights": "false"}, "scale_attn_weights must be true or false"),
        ({"layer_norm_epsilon": "1e-5"}, "layer_norm_epsilon must be a number"),
        ({"n_layer": 3}, "no tensor h.2."),
        ({"tie_word_embeddings": False}, "no tensor lm_head"),
        ({"n_positions": 64}, "wpe has shape (48, 32), but config.json implies (64, 32)"),
    ],
)
def test_bad_config(folder, fields, message):
    update_json(folder / "config.json", **fields)
    assert_refused(folder, ValueError, re.escape(message))


def test_integer_weights(folder):
    save_file(WEIGHTS | {"transformer.wte.weight": WTE.astype(np.int8)}, folder / "model.safetensors")
    assert_refused(folder, ValueError, "wte is I8")


@pytest.mark.parametrize(
    "file", ["config.json", "tokenizer.json", "model.safetensors.index.json", "model-00002-of-00003.safetensors"]
)
def test_truncated_or_missing_file(tmp_path, file):
    path = copy_of(SHARDED, tmp_path) / file
    path.write_bytes(path.read_bytes()[:-20])
    assert_refused(path.parent, ValueError, f"cannot load .*{file}")
    path.unlink()
    assert_refused(path.parent, FileNotFoundError, f"has no {file.removesuffix('.index.json')}")


@pytest.mark.parametrize("name", ["pytorch_model.bin", "pytorch_model-00001-of-00002.bin", "ckpt.pt"])
def test_pickled_weights_are_not_read(folder, name):
    (folder / "model.safetensors").rename(folder / name)
    assert_refused(folder, ValueError, "only pickled weights.*save_pretrained")
    assert_refused(folder / name, ValueError, "only pickled weights")
    for path in folder.glob("*.json"):
        path.unlink()
    assert_refused(folder, ValueError, "only pickled weights")


def test_another_architecture_is_named_before_its_other_tokenizer(folder):
    update_json(folder / "config.json", model_type="bert")
    (folder / "tokenizer.json").rename(folder / "vocab.txt")
    assert_refused(folder, ValueError, "'bert'")


def test_a_trainers_checkpoint_takes_its_tokenizer_from_elsewhere(folder):
    (folder / "tokenizer.json").unlink()
    (folder / "optimizer.pt").touch()
    assert_refused(folder, FileNotFoundError, "has no tokenizer.json.*the tokenizer option")
    tokenizer = gpt2_jax.load(folder, tokenizer=SHARDED, split_special_tokens=True).tokenizer
    assert tokenizer.encode("<pad>", special=True) == [290] != tokenizer.encode("<pad>")


def test_sources_that_are_not_checkpoints(tmp_path):
    assert_refused(tmp_path / "absent", FileNotFoundError, "there is no folder")
    assert_refused("", FileNotFoundError, "there is no folder")
    assert_refused(SINGLE / "model.safetensors", ValueError, "is a file")
    assert_refused(SINGLE, ValueError, "revision='v2' is for hub models", revision="v2")
