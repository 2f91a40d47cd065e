import jax
import numpy as np
import pytest

from gpt2_jax.checkpoint import load_checkpoint
from tests.conftest import GOLDEN

REPORTS = GOLDEN / "reports"
FAMILIES = sorted((GOLDEN / "families").iterdir())
forward = jax.jit(lambda model, tokens: model(tokens))


def load(source, **options):
    return load_checkpoint(source, **{"dtype": "float32"} | options).model


def assert_same_model(got, wanted):
    """The config and the settings are part of the tree's structure, so they are compared too."""
    jax.tree.map(np.testing.assert_array_equal, got, wanted)


def assert_refused(source, error, message, **options):
    with pytest.raises(error, match=message) as raised:
        load(source, **options)
    assert "\n" not in str(raised.value)
