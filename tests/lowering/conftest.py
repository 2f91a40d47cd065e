import os

import pytest

from tests import hopper

COMPILES = os.environ.get("GPT2_JAX_TEST_COMPILE") == "1"
needs_compiler = pytest.mark.skipif(not COMPILES, reason="set GPT2_JAX_TEST_COMPILE=1, with the cuda12 extra installed")


@pytest.fixture
def build():
    """Lowers a function for sm_90a and gives its text. With GPT2_JAX_TEST_COMPILE=1 it must also compile to cubins."""

    def build(function, *shapes):
        if COMPILES:
            return hopper.lowered_and_compiled(function, *shapes)[0].as_text(debug_info=True)
        return hopper.lowered_text(function, *shapes)

    return build
