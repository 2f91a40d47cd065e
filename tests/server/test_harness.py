"""lm-eval on local task files, directly and through the server, against the results of its `hf` model."""

import json

import pytest

import gpt2_jax
from tests.checkpoints import SINGLE
from tests.conftest import GOLDEN
from tests.server.conftest import serving

pytestmark = pytest.mark.slow
TASKS = GOLDEN / "harness"
HF = json.loads((TASKS / "expected.json").read_text(encoding="utf-8"))


@pytest.fixture
def evaluate(monkeypatch, tmp_path):
    monkeypatch.setenv("HF_DATASETS_CACHE", str(tmp_path))
    monkeypatch.setenv("HF_DATASETS_OFFLINE", "1")
    monkeypatch.chdir(TASKS)
    lm_eval = pytest.importorskip("lm_eval", reason="install the eval extra")
    tasks = pytest.importorskip("lm_eval.tasks").TaskManager(include_path=".", include_defaults=False)

    def run(model, arguments):
        results = lm_eval.simple_evaluate(model, arguments, list(HF["48"]), task_manager=tasks, bootstrap_iters=0)
        return {
            task: [one for row in rows for one in row["filtered_resps"]] for task, rows in results["samples"].items()
        }

    return run


def check(found, choice, rolling, generation):
    assert [list(pair) for pair in found["choice"]] == [[pytest.approx(sum, abs=1e-3), best] for sum, best in choice]
    assert found["rolling"] == pytest.approx(rolling, abs=1e-3)
    assert found["generation"] == generation


@pytest.mark.parametrize("max_length", [None, 46])
def test_the_registered_model(evaluate, max_length):
    import gpt2_jax.harness  # noqa: F401

    found = evaluate(
        "gpt2-jax", {"pretrained": str(SINGLE), "dtype": "float32", "max_batch_size": 4, "max_length": max_length}
    )
    check(found, **HF[str(max_length or 48)])


def test_local_completions_through_the_server(evaluate):
    """It leaves one token of max_length unused, and its rolling windows are one shorter again."""
    with serving(gpt2_jax.load(SINGLE, dtype="float32", max_batch_size=4)) as client:
        url = f"http://127.0.0.1:{client.port}/v1/completions"
        found = evaluate("local-completions", dict(base_url=url, model="tiny", max_length=48, batch_size=4))
    check(found, HF["46"]["choice"], HF["46"]["rolling"], HF["47"]["generation"])
