import contextlib
import gc
import json
import os
import pathlib

import jax
import numpy as np
import pytest

# Test processes may share one GPU, so none may reserve most of its memory.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
# On a GPU, XLA spends a minute or more choosing a kernel for the float32 matmuls of each new reference.
os.environ.setdefault("XLA_FLAGS", "--xla_gpu_enable_triton_gemm=false --xla_gpu_autotune_level=0")
jax.config.update("jax_num_cpu_devices", 4)  # for the tests that take a mesh

GOLDEN = pathlib.Path(__file__).parent / "golden"


def pytest_collection_finish():
    """The collector would otherwise walk all of JAX's modules, time and again."""
    gc.freeze()
    gc.set_threshold(50_000)


@pytest.fixture(autouse=True)
def quick_compiles(request):
    """On a CPU, LLVM takes longer to optimise a tiny program than that saves. The real model runs as users have it."""
    tiny = jax.default_backend() == "cpu" and not {"real_lm", "real_chat_lm"} & {*request.fixturenames}
    jax.config.update("jax_disable_most_optimizations", tiny)


@pytest.fixture(scope="session", autouse=True)
def quick_interpreter():
    """Gives the interpreter's callbacks NumPy arrays. It makes one for each load, store and barrier, and would spend
    half of its time turning their arguments into JAX arrays and back. No check of its own is touched."""
    from jax._src import callback
    from jax._src.pallas.mosaic_gpu.interpret import shared_memory

    cpu, to_int = jax.local_devices(backend="cpu")[0], shared_memory._to_int

    def call(*arguments, callback, **_):
        with jax.default_device(cpu):
            return jax.tree.map(np.asarray, callback(*map(np.array, arguments)))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(callback, "io_callback_impl", call)
        patch.setattr(shared_memory, "_to_int", lambda x: x.item() if isinstance(x, np.ndarray) else to_int(x))
        yield


@pytest.fixture(scope="session", autouse=True)
def own_data_home(tmp_path_factory):
    """Saving an adapter notes there where its base is."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_DATA_HOME", str(tmp_path_factory.mktemp("data")))
        yield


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
    return load_real(gpt2_source)


@pytest.fixture(scope="session")
def real_chat_lm():
    """The same for SmolLM2, or the folder in GPT2_JAX_TEST_CHAT_MODEL."""
    return load_real(os.environ.get("GPT2_JAX_TEST_CHAT_MODEL", "HuggingFaceTB/SmolLM2-135M-Instruct"))


def load_real(source):
    import gpt2_jax

    try:
        return gpt2_jax.load(source, dtype="float32")
    except OSError as error:
        if os.environ.get("CI") == "true":
            raise
        pytest.skip(f"the real weights are not available: {error}")


@pytest.fixture
def compilations():
    """A context manager that gives the list of programs compiled inside it."""

    @contextlib.contextmanager
    def count():
        names = []

        def listen(event, duration, **details):
            if event == "/jax/core/compile/backend_compile_duration":
                names.append(details.get("fun_name"))

        jax.monitoring.register_event_duration_secs_listener(listen)
        try:
            yield names
        finally:
            jax.monitoring.unregister_event_duration_listener(listen)

    return count
