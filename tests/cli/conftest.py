import io
import os
import sys
from typing import NamedTuple
from unittest import mock

import pytest

from gpt2_jax import language_model
from gpt2_jax.cli import main
from tests.checkpoints import SINGLE

TINY = ("--model", SINGLE, "--dtype", "float32")
_load, _loaded = language_model.load, {}


def load_once(source, **options):
    """Loading is tested elsewhere."""
    if (key := repr((source, options))) not in _loaded:
        _loaded[key] = _load(source, **options)
    return _loaded[key]


class Result(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def error(self):
        """The message of a refusal, which must be one line and nothing else."""
        assert (self.status, self.out, self.err.count("\n")) == (1, "", 1), self
        assert self.err.startswith("error: ")
        return self.err


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.fixture(scope="session")
def lm():
    return load_once(str(SINGLE), dtype="float32")


@pytest.fixture
def cli(monkeypatch, capsys):
    """Runs the command in this process. `stdin` is bytes for a pipe, or a stream."""
    for name in ("FORCE_COLOR", "NO_COLOR", "TTY_COMPATIBLE"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(language_model, "load", load_once)
    monkeypatch.setattr(sys, "unraisablehook", sys.unraisablehook)  # The command sets its own.

    def run(*arguments, stdin=b""):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin)) if isinstance(stdin, bytes) else stdin)
        with pytest.raises(SystemExit) as ended:
            main([str(argument) for argument in arguments])
        return Result(ended.value.code, *capsys.readouterr())

    # The command sets variables of its own, which must not outlive the test.
    with mock.patch.dict(os.environ, COLUMNS="200", TERM="xterm-256color"):
        yield run
