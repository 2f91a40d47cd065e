import pytest

from pallas_kernels import backend
from pallas_kernels.backend import Preferred, choose

HAS_TRITON = {"triton_unsupported": None}


@pytest.fixture
def machine(monkeypatch):
    def pretend(capability):
        monkeypatch.setattr(backend, "on_hopper", lambda: capability == 90)
        monkeypatch.setattr(backend, "compute_capability", lambda: capability)
        monkeypatch.setattr(backend, "find_spec", lambda name: name)

    return pretend


@pytest.mark.parametrize(
    ("capability", "asked", "obstacle", "runs"),
    [
        (0, "auto", HAS_TRITON, "reference"),
        (75, "auto", HAS_TRITON, "reference"),
        (80, "auto", HAS_TRITON, "triton"),
        (120, "auto", HAS_TRITON, "triton"),
        (120, "auto", {}, "reference"),
        (90, "auto", HAS_TRITON, "pallas"),
        (90, "auto", {"unsupported": "odd"}, "reference"),
        (90, "auto", {"unsupported": "odd"} | HAS_TRITON, "triton"),
        (90, "auto", {"slower": "small"} | HAS_TRITON, "reference"),
        (86, "auto", {"slower": "small"} | HAS_TRITON, "triton"),
        (90, Preferred("triton"), {"slower": "small"} | HAS_TRITON, "triton"),
        (90, "reference", {}, "reference"),
        (90, Preferred("triton"), {}, "reference"),
        (0, "pallas", {"slower": "small"}, "pallas"),
        (0, Preferred("interpret"), {}, "interpret"),
        (0, Preferred("interpret"), {"unsupported": "odd"}, "reference"),
    ],
)
def test_what_runs(machine, capability, asked, obstacle, runs):
    machine(capability)
    assert choose("op", asked, **obstacle).backend == runs


def test_a_named_back_end_never_falls_back():
    with pytest.raises(ValueError, match="op cannot run on backend 'pallas': odd"):
        choose("op", "pallas", unsupported="odd")
    with pytest.raises(ValueError, match="op cannot run on backend 'triton': it has no Triton kernel"):
        choose("op", "triton")


def test_a_back_end_that_is_unknown_or_cannot_run_here_is_refused(machine):
    machine(75)
    with pytest.raises(ValueError, match="unknown backend 'cuda': use one of auto"):
        backend.check_hardware("cuda")
    with pytest.raises(ValueError, match="needs a Hopper GPU"):
        backend.check_hardware("pallas")
    with pytest.raises(ValueError, match="need an NVIDIA GPU from sm_80"):
        backend.check_hardware("triton")


def test_without_jax_triton_a_gpu_runs_the_reference_and_names_the_extra(machine, monkeypatch):
    machine(86)
    monkeypatch.setattr(backend, "find_spec", lambda name: None)
    choice = choose("op", "auto", **HAS_TRITON)
    assert choice.is_reference and "cuda12" in choice.reason
