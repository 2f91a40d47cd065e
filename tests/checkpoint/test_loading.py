import dataclasses
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx, serialization, traverse_util
from safetensors.numpy import load_file, save_file

import gpt2_jax
from gpt2_jax.checkpoint import load_checkpoint, save_checkpoint
from tests.checkpoint.common import FAMILIES, REPORTS, assert_refused, assert_same_model, forward, load
from tests.checkpoints import FLAX, SHARDED, SINGLE, copy_of, read_json, update_json
from tests.conftest import GOLDEN
from tests.parity.rule import KERNELS, assert_within_rule, needs_attention

WEIGHTS = load_file(SINGLE / "model.safetensors")
WTE = WEIGHTS["transformer.wte.weight"]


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


@pytest.mark.parametrize(
    "source",
    [
        SINGLE,
        SHARDED,
        FLAX,
        *(pytest.param(path, marks=[pytest.mark.slow] * path.name.startswith("llama")) for path in FAMILIES),
        *(REPORTS / n for n in ("pickled-bin", "nanogpt-ckpt", "llmc-model", "wrapper-prefix")),
    ],
    ids=lambda path: path.name,
)
def test_tiny_checkpoints_match_transformers_and_survive_a_save(source, tmp_path):
    expected, checkpoint = read_json(source / "expected.json"), load_checkpoint(source, dtype="float32")
    logits = forward(checkpoint.model, np.array([expected["ids"]]))
    np.testing.assert_allclose(logits[0, -1], expected["last_logits"], rtol=0, atol=1e-3)
    save_checkpoint(checkpoint, tmp_path)
    again = load_checkpoint(tmp_path, dtype="float32")
    assert_same_model(again.model, checkpoint.model)
    assert again.tokenizer.encode(expected["text"]) == checkpoint.tokenizer.encode(expected["text"]) == expected["ids"]


@pytest.mark.slow
@pytest.mark.parametrize("source", FAMILIES, ids=lambda path: path.name)
def test_the_llama_family_continues_a_text_as_transformers_does(source):
    expected, lm = read_json(source / "expected.json"), gpt2_jax.load(source, dtype="float32")
    completion = lm.generate(expected["text"], max_new_tokens=len(expected["greedy_ids"]))
    assert list(completion.tokens) == expected["greedy_ids"]


def test_a_folder_of_version_1_opens():
    """Never remake it: it stands for what users have stored."""
    saved, original = (load_checkpoint(path, dtype="float32") for path in (GOLDEN / "saved" / "version-1", FLAX))
    assert_same_model(saved.model, original.model)
    expected = read_json(FLAX / "expected.json")
    assert (saved.tokenizer.encode(expected["text"]), saved.generation_defaults) == (expected["ids"], {})


@pytest.mark.slow
@needs_attention
@pytest.mark.parametrize(
    ("source", "layers"), [(FLAX, 1), (SHARDED, 1), (SINGLE, 2)], ids=["odd-sizes", "sharded", "layer-scaled"]
)
def test_the_kernels_agree_with_the_reference(tmp_path, source, layers):
    """The odd sizes are heads of 12, a width of 24 and an MLP of 40, with the exact GELU and a head of its own."""
    folder, tokens = copy_of(source, tmp_path), np.array([read_json(source / "expected.json")["ids"]])
    model = load(folder)
    model.h, model.config = nnx.List(model.h[:layers]), dataclasses.replace(model.config, n_layer=layers)
    save_checkpoint(load_checkpoint(folder)._replace(model=model), folder, overwrite=True)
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
        WEIGHTS | {"score.weight": WTE[:2].copy(), "v_head.summary.bias": WTE[0].copy()},
        {f"policy.net.{name}": array for name, array in (WEIGHTS | {"lm_head.weight": WTE.copy()}).items()},
    ],
    ids=["no prefix", "compiled", "head only", "head twice", "mask buffers", "other heads", "wrapped"],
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
        ({"layer_norm_epsilon": 0.1, "scale_attn_weights": False, "bos_token_id": None},) * 2,
        ({"num_attention_heads": 4}, {"n_head": 4}),
    ],
)
def test_config_fields(folder, saved, loaded):
    update_json(folder / "config.json", **saved)
    assert load(folder).config == dataclasses.replace(load(SINGLE).config, **loaded)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"model_type": "gptj"}, "config.json: its model_type is 'gptj'"),
        ({"activation_function": "mish"}, "activation_function='mish' is not supported"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"eos_token_id": "1"}, "eos_token_id must be an id"),
        ({"is_causal": False}, "is_causal is false"),
        ({"scale_attn_weights": "false"}, "scale_attn_weights must be true or false"),
        ({"layer_norm_epsilon": "1e-5"}, "layer_norm_epsilon must be a number"),
        ({"n_layer": 3}, "no tensor transformer.h.2."),
        ({"n_layer": 1}, "no place for the tensor 'transformer.h.1.attn.c_attn.bias' and 11 more"),
        ({"n_layer": 10**6}, "n_layer must be"),
        ({"gpt2_jax": {"format_version": 3}}, "format version 3"),
        ({"gpt2_jax": {"format_version": 2, "window": -1}}, "window must be"),
        ({"tie_word_embeddings": False}, "no tensor lm_head"),
        ({"n_positions": 64}, "wpe.weight has shape (48, 32), but config.json implies (64, 32)"),
    ],
)
def test_bad_config(folder, fields, message):
    update_json(folder / "config.json", **fields)
    assert_refused(folder, ValueError, re.escape(message))


def test_integer_weights(folder):
    save_file(WEIGHTS | {"transformer.wte.weight": WTE.astype(np.int8)}, folder / "model.safetensors")
    assert_refused(folder, ValueError, "wte.weight is int8")


@pytest.mark.parametrize(
    "file", ["config.json", "tokenizer.json", "model.safetensors.index.json", "model-00002-of-00003.safetensors"]
)
def test_truncated_or_missing_file(tmp_path, file):
    path = copy_of(SHARDED, tmp_path) / file
    path.write_bytes(path.read_bytes()[:-20])
    assert_refused(path.parent, ValueError, f"cannot load .*{file}")
    path.unlink()
    assert_refused(path.parent, FileNotFoundError, f"has no {file.removesuffix('.index.json')}")


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        ({"lm_head.bias": WTE[:, 0].copy()}, "no place for the tensor 'lm_head.bias'"),
        ({"lm_head.0.weight": WTE.copy()}, "no place for the tensor 'lm_head.0.weight'"),
        ({"transformer.h.0.attn.c_attn.lora_A.weight": WTE.copy()}, "no place for the tensor .*lora_A"),
        ({f"ema.{name}": array.copy() for name, array in WEIGHTS.items()}, "several models, under 'ema.transformer.'"),
    ],
)
def test_weights_that_the_config_has_no_place_for(folder, extra, message):
    save_file(WEIGHTS | extra, folder / "model.safetensors")
    assert_refused(folder, ValueError, message)


@pytest.mark.parametrize(
    ("name", "value", "dtype", "message"),
    [
        ("h.1.mlp.c_fc.weight", np.nan, "float32", "holds NaN or infinity"),
        ("ln_f.bias", -np.inf, "float32", "holds NaN or infinity"),
        ("h.0.attn.c_proj.weight", 1e5, "float16", "holds 1e.05, which is too large for float16.*dtype='float32'"),
        ("wte.weight", 1e5, "bfloat16", "holds 1e.05, which is too large for float16"),
    ],
)
def test_weights_that_are_not_finite(folder, name, value, dtype, message):
    array = WEIGHTS[f"transformer.{name}"].copy()
    array.flat[-1] = value
    save_file(WEIGHTS | {f"transformer.{name}": array}, folder / "model.safetensors")
    assert_refused(folder, FloatingPointError, f"{name} {message}", dtype=dtype)


def llama_with(tmp_path, family, **fields):
    update_json((folder := copy_of(GOLDEN / "families" / family, tmp_path)) / "config.json", **fields)
    return folder


@pytest.mark.parametrize(
    ("family", "fields", "message"),
    [
        ("llama", {"rope_scaling": {"type": "dynamic", "factor": 2.0}}, "'dynamic' is not supported"),
        ("llama", {"rope_parameters": {"rope_type": "longrope", "long_factor": [1]}}, "'longrope' is not supported"),
        ("llama", {"rope_parameters": {"mrope_section": [1, 1, 2]}}, "'mrope_section' is not supported"),
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("llama", {"hidden_act": "relu2"}, "'relu2' is not supported"),
        ("llama", {"num_key_value_heads": 4}, r"k_proj.weight has shape \(16, 32\)"),
        ("glm", {"attention_bias": False}, "no place for the tensor .*k_proj.bias"),
        (
            "qwen3",
            {"use_sliding_window": True, "sliding_window": 8, "max_window_layers": 1, "layer_types": None},
            "only some layers",
        ),
    ],
)
def test_a_llama_config_that_is_refused(tmp_path, family, fields, message):
    assert_refused(llama_with(tmp_path, family, **fields), ValueError, message)


@pytest.mark.parametrize(
    ("family", "fields", "window"),
    [
        ("llama", {"sliding_window": 8}, None),
        ("qwen3", {"sliding_window": 8}, None),
        ("qwen3", {"sliding_window": 8, "use_sliding_window": True}, None),  # Its layer_types say otherwise.
        ("qwen3", {"sliding_window": 8, "use_sliding_window": True, "layer_types": ["sliding_attention"] * 2}, 8),
    ],
)
def test_a_sliding_window_applies_where_transformers_applies_it(tmp_path, family, fields, window):
    checkpoint = load_checkpoint(llama_with(tmp_path, family, **fields))
    save_checkpoint(checkpoint, tmp_path / "saved")
    assert checkpoint.model.config.sliding_window == load(tmp_path / "saved").config.sliding_window == window


def test_another_architecture_is_named_before_its_other_tokenizer(folder):
    update_json(folder / "config.json", model_type="bert")
    (folder / "tokenizer.json").rename(folder / "vocab.txt")
    assert_refused(folder, ValueError, "'bert'")


def test_a_trainers_checkpoint_takes_its_tokenizer_from_elsewhere(folder):
    (folder / "tokenizer.json").unlink()
    (folder / "optimizer.pt").touch()
    assert_refused(folder, FileNotFoundError, "has no tokenizer.json.*the tokenizer option")
    tokenizer = load_checkpoint(folder, tokenizer=SHARDED, split_special_tokens=True).tokenizer
    assert tokenizer.encode("<pad>", special=True) == [290] != tokenizer.encode("<pad>")


def test_sources_that_are_not_checkpoints(tmp_path):
    assert_refused(tmp_path / "absent", FileNotFoundError, "there is no folder")
    assert_refused("", FileNotFoundError, "there is no folder")
    assert_refused(SINGLE / "config.json", ValueError, "not a file of weights")
    assert_refused(SINGLE, FileNotFoundError, "has no subfolder 'best'", subfolder="best")
    assert_refused(SINGLE, ValueError, "subfolder must be a path within", subfolder="../flax")
    assert_refused(SINGLE, ValueError, "revision='v2' is for hub models", revision="v2")


def test_a_file_of_weights_takes_the_rest_from_its_folder(folder):
    (folder / "model.safetensors").rename(folder / "best.safetensors")
    assert_same_model(load(folder / "best.safetensors"), load(SINGLE))


def test_a_subfolder_with_no_tokenizer_takes_the_one_above_it(folder):
    for name in ("tokenizer.json", "tokenizer_config.json"):
        (folder / name).rename(folder.parent / name)
    assert load_checkpoint(folder.parent, subfolder=folder.name).tokenizer.vocab_size == 290
