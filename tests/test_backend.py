import pytest

from pallas_kernels import backend
from pallas_kernels.backend import Preferred, choose


@pytest.mark.parametrize(
    ("hopper", "asked", "obstacle", "runs"),
    [
        (False, "auto", {}, "reference"),
        (True, "auto", {}, "pallas"),
        (True, "auto", {"unsupported": "odd"}, "reference"),
        (True, "auto", {"slower": "small"}, "reference"),
        (True, "reference", {}, "reference"),
        (False, "pallas", {"slower": "small"}, "pallas"),
        (False, Preferred("interpret"), {}, "interpret"),
        (False, Preferred("interpret"), {"unsupported": "odd"}, "reference"),
    ],
)
def test_what_runs(monkeypatch, hopper, asked, obstacle, runs):
    monkeypatch.setattr(backend, "on_hopper", lambda: hopper)
    assert choose("op", asked, **obstacle).backend == runs


def test_a_named_back_end_never_falls_back():
    with pytest.raises(ValueError, match="op cannot run on backend 'pallas': odd"):
        choose("op", "pallas", unsupported="odd")


def test_a_back_end_that_is_unknown_or_cannot_run_here_is_refused(monkeypatch):
    monkeypatch.setattr(backend, "on_hopper", lambda: False)
    with pytest.raises(ValueError, match="unknown backend 'cuda': use one of auto"):
        backend.check_hardware("cuda")
    with pytest.raises(ValueError, match="needs a Hopper GPU"):
        backend.check_hardware("pallas")
