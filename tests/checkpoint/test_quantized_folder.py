"""The saved format. Never remake the folders in golden/quantized: they stand for what users have stored."""

import functools

import jax
import numpy as np
import pytest
import safetensors.numpy

import gpt2_jax
from gpt2_jax.models import parameters, stored
from gpt2_jax.quantize import quality
from tests.checkpoints import SINGLE, copy_of, read_json, update_json
from tests.conftest import GOLDEN
from tests.models import tiny_model

INT8, INT4 = (GOLDEN / "quantized" / f"version-1-{kind}" for kind in ("int8", "int4"))
load = functools.cache(functools.partial(gpt2_jax.load, dtype="float32"))


def as_documented(saved, name, inputs):
    """A matrix [out, in], decoded as docs/quantising.md says."""
    codes, scales = saved[f"{name}.weight"], saved[f"{name}.scales"].astype(np.float32)
    if codes.dtype == np.int8:
        weight = codes * scales[:, None]
        if f"{name}.outliers" in saved:
            weight[:, saved[f"{name}.outlier_columns"]] = saved[f"{name}.outliers"].T
        return weight
    i = np.arange(inputs)
    codes = codes[:, i // 32 * 16 + i % 16] >> (i % 32 // 16 * 4) & 15
    return np.float32(codes) * scales[i // 32].T + saved[f"{name}.offsets"][i // 32].T


@pytest.mark.parametrize(("folder", "divergence"), [(INT8, 1e-3), (INT4, 0.1)], ids=["int8", "int4"])
def test_version_1_opens(folder, divergence):
    lm, saved = load(folder), safetensors.numpy.load_file(folder / "model.safetensors")
    block = lm.model.h[1]
    for name, module in {
        "wte": lm.model.wte,
        "h.1.attn.c_attn": block.attn.c_attn.weight,
        "h.1.mlp.c_proj": block.mlp.c_proj.weight,
    }.items():
        got = np.asarray(stored(module).dequantize(np.float32))
        expected = as_documented(saved, f"transformer.{name}", got.shape[1])
        np.testing.assert_allclose(got[: len(expected)], expected, atol=1e-6)
    tokens = np.array([lm.tokenizer.encode("the cat sat on the mat")])
    assert quality.compare(lm.model, load(SINGLE).model, tokens).kl < divergence


@pytest.mark.parametrize("folder", [INT8, INT4], ids=["int8", "int4"])
def test_saving_writes_version_1(folder, tmp_path):
    load(folder).save(tmp_path)
    ours, kept = (safetensors.numpy.load_file(path / "model.safetensors") for path in (tmp_path, folder))
    jax.tree.map(functools.partial(np.testing.assert_array_equal, strict=True), ours, kept)
    assert (
        read_json(tmp_path / "config.json")["quantization_config"]
        == read_json(folder / "config.json")["quantization_config"]
    )


@pytest.mark.slow
def test_an_untied_head_and_a_short_last_group_survive_in_another_dtype(tmp_path):
    model = tiny_model(n_layer=1, n_embd=96, vocab_size=384, tie_word_embeddings=False, dtype="float16")
    lm = gpt2_jax.LanguageModel(model, load(SINGLE).tokenizer).quantize("int4", group_size=64)
    lm.save(tmp_path)
    again = gpt2_jax.load(tmp_path, dtype="float32", cache_dtype="int8", window=5).model
    jax.tree.map(np.testing.assert_array_equal, parameters(again), parameters(lm.model))
    assert (again.wpe.dtype, again.cache_dtype, again.window) == ("float32", "int8", 5)


@pytest.mark.slow
@pytest.mark.parametrize(("family", "kind"), [("qwen3", "int8"), ("glm", "int4")])
def test_the_llama_family_comes_back_quantised(tmp_path, family, kind):
    (lm := load(GOLDEN / "families" / family).quantize(kind)).save(tmp_path)
    jax.tree.map(np.testing.assert_array_equal, parameters(load(tmp_path).model), parameters(lm.model))
    # transformers must find a shape to refuse, or it would take int8 codes for floats.
    name = "model.layers.0.self_attn.q_proj.weight"
    ours, floats = (
        safetensors.safe_open(path / "model.safetensors", "numpy") for path in (tmp_path, GOLDEN / "families" / family)
    )
    assert ours.get_slice(name).get_shape() != floats.get_slice(name).get_shape()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format_version": 2, "bits": 3}, "format version 2.*upgrade gpt2-jax"),
        ({"format_version": "1"}, "format_version must be"),
        ({"bits": 3}, "config.json.*got 'int3'"),
        ({"bits": 8, "group_size": None}, r"c_attn.weight has shape \(96, 16\), but config.json implies \(96, 32\)"),
        ({"quant_method": "gptq"}, "another library's"),
    ],
)
def test_a_config_that_this_release_cannot_follow(tmp_path, change, message):
    path = copy_of(INT4, tmp_path) / "config.json"
    update_json(path, quantization_config=read_json(path)["quantization_config"] | change)
    with pytest.raises(ValueError, match=message):
        gpt2_jax.load(path.parent)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data[:-100], "cut short"),
        (lambda data: data[:-100] + bytes([data[-100] ^ 1]) + data[-99:], "do not match their checksum"),
        (lambda _: (SINGLE / "model.safetensors").read_bytes(), "not quantised"),
    ],
    ids=["cut", "one bit", "floats"],
)
def test_damaged_weights(tmp_path, damage, message):
    path = copy_of(INT4, tmp_path) / "model.safetensors"
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(ValueError, match=f"{path.parent.name}.*{message}"):
        gpt2_jax.load(path.parent)
