import os
import shutil

import pytest

from pallas_kernels.common import backend, ptxas
from pallas_kernels.common.backend import Preferred, choose

HAS_TRITON = {"triton_unsupported": None}


@pytest.fixture
def machine(monkeypatch, tmp_path):
    """Pretends to have a card, a ptxas on PATH, and another that was installed with JAX."""

    def pretend(capability, on_path="13.0.88", installed=None, ran_mosaic=False):
        for name, version in (("system", on_path), ("wheel", installed)):
            (tmp_path / name / "bin").mkdir(parents=True)
            if version:
                (program := tmp_path / name / "bin/ptxas").write_text(f"#!/bin/sh\necho release, V{version}\n")
                program.chmod(0o755)
        monkeypatch.setenv("PATH", str(tmp_path / "system/bin"))
        monkeypatch.setattr(ptxas, "_SYSTEM_FOLDERS", ())
        monkeypatch.setattr(ptxas.mosaic_core, "cuda_root", str(tmp_path / "wheel"))
        monkeypatch.setattr(ptxas.mosaic_core, "KNOWN_KERNELS", {b"hash": b"kernel"} if ran_mosaic else {})
        ptxas.in_use.cache_clear()
        monkeypatch.setattr(backend, "on_hopper", lambda: capability == 90)
        monkeypatch.setattr(backend, "compute_capability", lambda: capability)
        monkeypatch.setattr(backend, "find_spec", lambda name: name)

    yield pretend
    ptxas.in_use.cache_clear()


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


@pytest.mark.parametrize(
    ("on_path", "installed", "ran_mosaic", "used", "attention", "triton"),
    [
        ("13.0.88", "12.9.86", False, "13.0.88", True, True),
        (None, "12.9.86", False, "12.9.86", True, True),
        ("12.8.93", "12.9.86", False, "12.9.86", True, True),
        ("12.8.93", "12.9.86", True, "12.8.93", False, False),
        ("12.9.41", "12.8.93", False, "12.9.41", False, False),
        ("12.6.85", None, False, "12.6.85", True, False),
    ],
)
def test_no_kernel_gets_a_ptxas_that_is_wrong_for_it(machine, on_path, installed, ran_mosaic, used, attention, triton):
    machine(90, on_path, installed, ran_mosaic)
    before = os.environ["PATH"]
    choose("op", "pallas")
    assert (os.environ["PATH"] == before) == (on_path in (used, None))
    found = ptxas.in_use()
    assert f"ptxas {used} at" in str(found) and shutil.which("ptxas") in (found.path, None)
    assert (backend.attention_obstacle() is None, backend.triton_obstacle() is None) == (attention, triton)
