import re

import jax
import numpy as np
import pytest

from gpt2_jax.cli import models
from gpt2_jax.cli.profile import OpTime, op_times
from gpt2_jax.cli.workload import Workload
from gpt2_jax.models import GPT2Config
from tests.cli.conftest import TINY
from tests.models import shapes_only

BENCH = ("bench", *TINY, "--prompt-length", 4, "--steps", 7)


def test_speeds_profile_and_trace(cli, tmp_path):
    result = cli(*BENCH, "--trace", tmp_path / "traces")
    assert result.status == 0, result.err
    speeds, *tables = result.out.split("op in ")
    assert re.search(r"prefill: .* tokens/s.*\ndecode: .* tokens/s.* GB/s", speeds)
    assert len(tables) == 2
    for table in tables:
        assert sum(map(float, re.findall(r"([\d.]+)%", table))) == pytest.approx(100, abs=1)
        assert not re.search(r"^while\b", table, re.MULTILINE)
    assert len(list(tmp_path.glob("traces/*/**/*.xplane.pb"))) == 2


def test_figures_follow_from_the_times(cli, monkeypatch):
    monkeypatch.setattr(Workload, "median_seconds", lambda self: (0.5, 7e-6))
    out = cli(*BENCH, "--batch-size", 2).out
    block = 4 * 32 + (32 + 1) * 96 + (32 + 1) * 32 + (32 + 1) * 40 + (40 + 1) * 32
    weights, cache = 2 * block + 2 * 32 + 384 * 32, 2 * 7 * (2 * 2 * 32)  # two rows, of 7 tokens on average
    assert "prefill: 16.0 tokens/s, 500.000 ms" in out
    assert f"2,000,000.0 tokens/s, 0.001 ms a step, {4 * (weights + cache) / 1e3:.1f} GB/s" in out


def test_a_gpu_trace_counts_kernels_and_not_their_launches(tmp_path):
    def plane(name, line, *ops):
        events = "".join(f"events {{ metadata_id: {id} duration_ps: {id}000000000000 }}" for id, _ in ops)
        names = "".join(f'event_metadata {{ key: {id} value {{ id: {id} name: "{op}" }} }}' for id, op in ops)
        return f'planes {{ name: "{name}" lines {{ name: "{line}" {events} }} {names} }}'

    text = plane("/host:CPU", "python", (9, "cuGraphLaunch")) + plane(
        "/device:GPU:0", "Stream #13(Compute)", (1, "loop_fusion_3"), (2, "loop_fusion_12"), (4, "layer_norm")
    )
    (tmp_path / "a.xplane.pb").write_bytes(jax.profiler.ProfileData.text_proto_to_serialized_xspace(text))
    assert op_times(tmp_path) == [OpTime("layer_norm", 1, 4.0), OpTime("loop_fusion", 2, 3.0)]


def test_random_weights_fill_every_shape():
    shapes = shapes_only(GPT2Config(vocab_size=300, n_embd=16, n_head=1, n_layer=1), dtype="float16")
    model = models.with_random_weights(shapes).model
    for array, shape in zip(jax.tree.leaves(model), jax.tree.leaves(shapes), strict=True):
        assert (array.shape, array.dtype) == (shape.shape, shape.dtype)
        assert 0.01 < np.asarray(array, np.float32).std() < 0.03


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--size", "7B"], "unknown size '7B'"),
        (["--size", "82M", *TINY], "--size is for random weights"),
        (["--revision", "v2"], "pass --model too"),
        (["--batch-size", 4096, "--size", "Llama-1B", "--prompt-length", 100_000], "lower --batch-size"),
        (TINY, "must be under the context of 48"),
    ],
)
def test_mistakes_get_one_line(cli, arguments, message):
    assert message in cli("bench", *arguments).error
