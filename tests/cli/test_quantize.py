import re
from concurrent.futures import ThreadPoolExecutor

import pytest

from gpt2_jax.checkpoint import writing_lock
from tests.checkpoints import SINGLE, copy_of, read_json

TEXT = b"the cat sat on the mat, and the dog sat on the log.\r\n" * 6


def test_quantising_reports_and_saves_a_model_that_generates(cli, tmp_path):
    (text := tmp_path / "text.txt").write_bytes(TEXT)
    out, flags = tmp_path / "small", ("--bits", 4, "--calibration", text, "--evaluate", "-", "--dtype", "float32")
    result = cli("quantize", SINGLE, "--out", out, *flags, stdin=TEXT.upper())
    sizes, divergence = re.fullmatch(
        r"(.*) of its size in float16\non \d+ tokens: mean KL (\S+), same top .*%\n", result.out
    ).groups()
    assert "in float32 -> " in sizes and "in int4" in sizes and 0 < float(divergence) < 0.2
    assert read_json(out / "config.json")["quantization_config"]["group_size"] == 32
    generated = cli("generate", "the", "--model", out, "--cache-dtype", "int8", "--max-new-tokens", 2, "--json")
    assert generated.status == 0 and '"finish_reason"' in generated.out
    assert "replace that model with overwrite=True" in cli("quantize", SINGLE, "--out", out).error
    assert "quantised already" in cli("quantize", out, "--out", tmp_path / "smaller").error


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("--bits", 3), "8 or 4, got 3"),
        (("--group-size", 32), "drop the group size"),
        (("--calibration", "absent.txt"), "cannot read absent.txt"),
        (("--calibration", "-", "--evaluate", "-"), "only once"),
        (("--evaluate", "-"), "text to evaluate on has 0 tokens"),
    ],
)
def test_refusals_write_nothing(cli, tmp_path, flags, message):
    assert message in cli("quantize", SINGLE, "--out", tmp_path / "small", "--dtype", "float32", *flags).error
    assert not list(tmp_path.iterdir())


def test_a_folder_that_is_being_written_is_refused_before_the_model_is_loaded(cli, tmp_path):
    with writing_lock(tmp_path), ThreadPoolExecutor(1) as thread:
        assert "is writing to" in thread.submit(cli, "quantize", "/no/such/model", "--out", tmp_path).result().error


def test_a_model_is_never_replaced_by_its_own_quantised_form(cli, tmp_path):
    folder = copy_of(SINGLE, tmp_path)
    assert "would be lost" in cli("quantize", folder, "--out", folder / ".", "--overwrite").error
    assert "would be lost" in cli("quantize", tmp_path, "--subfolder", folder.name, "--out", folder).error
