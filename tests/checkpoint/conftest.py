import pytest

from tests.checkpoints import SINGLE, copy_of


@pytest.fixture
def folder(tmp_path):
    return copy_of(SINGLE, tmp_path)
