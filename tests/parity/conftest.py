import jax
import pytest

from pallas_kernels.common import backend
from tests.parity import rule


def pytest_generate_tests(metafunc):
    """Runs each test once for each back end that this machine has and its op has a kernel for."""
    with_triton = metafunc.definition.get_closest_marker("triton")
    metafunc.parametrize("kernels", [name for name in rule.BACKENDS if with_triton or name != "triton"], indirect=True)


@pytest.fixture(autouse=True)
def kernels(request, monkeypatch):
    """The back end that `assert_parity` runs in this test."""
    if request.param == "triton" and request.node.get_closest_marker("pallas_only"):
        pytest.skip("the Triton kernel does not take this case")
    monkeypatch.setattr(rule, "under_test", request.param)
    return request.param


@pytest.fixture
def few_multiprocessors(monkeypatch):
    """In the interpreter, shrinks persistent grids, so that small arrays give a block several turns."""
    monkeypatch.setattr(backend, "_H100_SM_COUNT", 3)
    yield
    jax.clear_caches()
