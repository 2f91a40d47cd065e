import re

import jax

from tests.parity.rule import KERNELS


def rows(out):
    """Each row of the table, as (op, stages, back end, reason)."""
    return [tuple(re.split(r"\s{3,}", line.strip())) for line in out.partition("─\n")[2].splitlines()]


def test_names_what_each_op_runs_and_why(cli):
    out = cli("info", "--size", "82m").out
    assert f"jax {jax.__version__}" in out
    assert {"attention", "embed", "layer_norm", "linear", "sample", "token_logprobs"} <= {row[0] for row in rows(out)}
    ((_, stages, backend, reason),) = (row for row in rows(out) if row[0] == "attention")
    assert (stages, backend) == ("prefill, score", "reference" if KERNELS == "interpret" else KERNELS)
    assert {"pallas": "is a Hopper", "triton": "is not a Hopper", "interpret": "need an NVIDIA"}[KERNELS] in reason


def test_a_back_end_that_cannot_take_the_dtype_says_so(cli):
    error = cli("info", "--size", "82M", "--backend", KERNELS, "--dtype", "float32").error
    assert f"attention cannot run on backend {KERNELS!r}" in error
