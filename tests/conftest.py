import json
import os
import pathlib

import pytest

# Test processes may share one GPU, so none may reserve most of its memory.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
# On a GPU, XLA spends a minute or more choosing a kernel for the float32 matmuls of each new reference.
os.environ.setdefault("XLA_FLAGS", "--xla_gpu_enable_triton_gemm=false --xla_gpu_autotune_level=0")

GOLDEN = pathlib.Path(__file__).parent / "golden"


@pytest.fixture(scope="session")
def golden():
    """What transformers computes in float32 with openai-community/gpt2."""
    return json.loads((GOLDEN / "gpt2.json").read_text(encoding="utf-8"))


@pytest.fixture(scope="session")
def gpt2_source():
    """The real 124M model's hub name, or the folder in GPT2_JAX_TEST_MODEL."""
    return os.environ.get("GPT2_JAX_TEST_MODEL", "openai-community/gpt2")


@pytest.fixture(scope="session")
def real_lm(gpt2_source):
    """The real 124M model in float32. Without its weights the test skips, unless this is CI."""
    import gpt2_jax

    try:
        return gpt2_jax.load(gpt2_source, dtype="float32")
    except OSError as error:
        if os.environ.get("CI") == "true":
            raise
        pytest.skip(f"the real weights are not available: {error}")
