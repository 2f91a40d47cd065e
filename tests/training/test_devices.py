"""Many devices against one. They are CPUs, on any machine."""

import json
import os
import socket
import subprocess
import sys

import jax
import numpy as np
import pytest

import gpt2_jax
from gpt2_jax import scoring, training
from tests.training import host
from tests.training.conftest import DOCUMENTS, OPTIONS, assert_same_weights, small_lm

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="the devices are virtual CPUs")
TOKENS = np.random.default_rng(0).integers(1, 290, size=(4, 6))
LENGTHS = np.array([6, 2, 4, 1])


@pytest.fixture(scope="module")
def mesh():
    """With two axes, and names of the caller's own."""
    return jax.make_mesh((2, 2), ("hosts", "cards"))


def assert_close(got, want):
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-4), got, want)


@pytest.mark.parametrize("family", ["llama", pytest.param("gpt2", marks=pytest.mark.slow)])
def test_four_devices_train_generate_and_score_as_one_does(family, mesh):
    (tuned, results), on_one = (host.work(small_lm(family), devices, None) for devices in (mesh, None))
    assert_close(results, on_one[1])
    assert_same_weights(tuned, on_one[0], atol=1e-4)


@pytest.mark.slow
def test_two_processes_do_too_and_one_device_resumes_their_checkpoint(lm, tmp_path):
    on_one = host.work(lm, None, None)
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    environment = os.environ | {"JAX_COORDINATOR_BIND_ADDRESS": address, "JAX_DISABLE_MOST_OPTIMIZATIONS": "1"}
    commands = [[sys.executable, "-m", host.__name__, address, str(index), tmp_path] for index in range(2)]
    processes = [subprocess.Popen(command, env=environment) for command in commands]
    try:
        assert [process.wait(240) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()
    for index in range(2):
        assert_close(json.loads((tmp_path / f"{index}.json").read_text()), on_one[1])
    saved = gpt2_jax.load(tmp_path / "run[1]")
    assert_same_weights(saved, on_one[0], atol=1e-4)
    assert len((tmp_path / "run[1]" / "metrics.jsonl").read_text().splitlines()) == len(on_one[1]["losses"])
    assert_same_weights(gpt2_jax.finetune(lm, DOCUMENTS, out=tmp_path / "run[1]", resume=True), saved)


@pytest.mark.slow
def test_four_devices_train_an_adapter_on_examples_as_one_does(lm, mesh):
    pairs = [{"prompt": "the " * (n % 5), "completion": f" {n}" * (1 + n % 3)} for n in range(40)]
    options = dict(steps=4, lora_rank=4, learning_rate=1e-2, keep="best", accumulate=2, progress=False)
    assert_same_weights(*(gpt2_jax.finetune(lm, pairs, **options, mesh=each) for each in (mesh, None)), atol=1e-4)


def test_each_device_has_a_share_of_the_optimizers_state(lm, mesh):
    optimizer = training.adamw(1e-3)
    state = training.TrainState.create(lm.model, optimizer, mesh=mesh)
    batch = training.Batch(jax.device_put(TOKENS, jax.NamedSharding(mesh, jax.P(mesh.axis_names))))
    state, _ = training.compile_step(optimizer, mesh=mesh)(state, batch)
    moments = state.optimizer_state[1][0].mu
    assert moments["wte"].addressable_data(0).shape == (384 // 4, 32)
    assert state.parameters["wte"].is_fully_replicated and moments["h.0.mlp.c_fc.bias"].is_fully_replicated


@pytest.mark.slow
def test_arrays_keep_their_own_options_keys_and_rows_of_the_cache(lm, mesh):
    sampling = gpt2_jax.Sampling(temperature=[0.5, 1, 2, 0])

    def run(mesh):
        options = dict(max_new_tokens=4, mesh=mesh)
        cache = gpt2_jax.KVCache.create(lm.model, 4)
        first = gpt2_jax.generate(
            lm.model, TOKENS, LENGTHS, sampling=sampling, key=jax.random.key(1), cache=cache, **options
        )
        return first, gpt2_jax.beam_search(lm.model, TOKENS[:, :2], cache=first.cache, num_beams=2, **options)

    shared = run(mesh)
    assert_close(shared, run(None))
    assert shared[1].tokens.addressable_data(0).shape == (1, 4)


def test_a_batch_that_the_devices_do_not_divide(lm, mesh):
    for call in (
        lambda: gpt2_jax.finetune(lm, DOCUMENTS, **OPTIONS | {"batch_size": 3}, mesh=mesh),
        lambda: gpt2_jax.generate(lm.model, TOKENS[:3], max_new_tokens=4, mesh=mesh),
        lambda: scoring.score_tokens(lm.model, TOKENS[:3], mesh=mesh),
    ):
        with pytest.raises(ValueError, match="3 rows cannot be shared equally by 4 devices: use a multiple of 4"):
            call()
    with jax.set_mesh(mesh), pytest.raises(ValueError, match=r"outside jax\.set_mesh"):
        lm.generate("the", max_new_tokens=4, mesh=mesh)
