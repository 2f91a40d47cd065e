import jax
import pytest

from pallas_kernels import backend


@pytest.fixture
def few_multiprocessors(monkeypatch):
    """In the interpreter, shrinks persistent grids, so that small arrays give a block several turns."""
    monkeypatch.setattr(backend, "_H100_SM_COUNT", 3)
    yield
    jax.clear_caches()
