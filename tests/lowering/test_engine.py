import math
import re

import jax
import numpy as np
import pytest

from gpt2_jax.engine import batch, programs
from gpt2_jax.engine.sizes import Chunk
from gpt2_jax.runner import Runner
from tests import hopper
from tests.lowering.conftest import COMPILES
from tests.lowering.test_model import kernels_in, model_of

PAGES, PAGE_SIZE, TABLE, STEPS = 4099, 64, 16, 64


def decode(rows):
    def program(pool, model, packed):
        return programs.decode(Runner.for_decoding(model, rows), pool, packed, None, programs.Static(STEPS, 20, None))

    return program


def prefill(pool, model, packed):
    return programs.prefill(Runner.of(model), pool, packed, None, Chunk(16, PAGE_SIZE, chooses=True))


@pytest.mark.parametrize(
    ("size", "rows", "kernels"),
    [
        ("124M", 8, "decode_step"),
        ("124M", 512, "decode_attention"),
        ("SmolLM2-135M", None, "write_pages paged_attention"),
    ],
)
def test_the_engines_programs_run_kernels_and_never_copy_the_pool(size, rows, kernels):
    model = model_of(size)
    pool = jax.eval_shape(lambda model: programs.grown(Runner.of(model), None, PAGES, PAGE_SIZE), model)
    if rows:
        program, packed = decode(rows), batch.pack_decode([], batch.Shape(rows, TABLE, STEPS, model.config.vocab_size))
    else:
        program, packed = prefill, batch.pack_prefill([], 16, PAGE_SIZE, TABLE, PAGE_SIZE)
    if not COMPILES:
        assert set(kernels.split()) <= kernels_in(hopper.lowered_text(program, pool, model, packed))
        return
    compiled = hopper.compiled(program, pool, model, packed, donate_argnums=0)
    assert set(kernels.split()) <= kernels_in(compiled.as_text())
    copied = re.findall(r"= f16\[([\d,]+)\]\S* copy\(", compiled.as_text())
    assert all(np.prod(list(map(int, shape.split(",")))) < math.prod(pool.keys.shape[1:]) for shape in copied), copied
