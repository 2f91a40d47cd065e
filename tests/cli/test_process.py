"""What only a process of its own can show."""

import os
import subprocess
import sys

import pytest

from tests.cli.conftest import TINY

COMMAND = (sys.executable, "-m", "gpt2_jax.cli")


def test_help_does_not_import_jax():
    environment = os.environ | {"PYTHONPROFILEIMPORTTIME": "1"}
    done = subprocess.run([*COMMAND, "generate", "--help"], env=environment, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "Continue a prompt" in done.stdout
    assert "typer" in imported
    assert not imported & {"jax", "numpy"}


@pytest.mark.slow
def test_a_closed_pipe_ends_quietly_and_programs_are_kept(tmp_path):
    environment = {name: value for name, value in os.environ.items() if "_CACHE_" not in name}
    environment |= {"XDG_CACHE_HOME": str(tmp_path), "JAX_PLATFORMS": "cpu"}
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "wb") as pipe:
        command = [*COMMAND, "generate", *TINY, "the"]
        done = subprocess.run(command, env=environment, stdout=pipe, stderr=subprocess.PIPE, text=True)
    assert (done.returncode, done.stderr) == (1, "")
    assert list((tmp_path / "gpt2-jax").glob("*convert*"))  # The loader's programs compile in milliseconds.


def test_ctrl_c_cleans_up_and_then_waits_for_no_thread():
    program = """
import threading
from gpt2_jax import cli

@cli.app.command()
def busy():
    threading.Thread(target=threading.Event().wait).start()
    try:
        raise KeyboardInterrupt
    finally:
        print("cleaned up", end="")

cli.main()
"""
    done = subprocess.run([sys.executable, "-c", program, "busy"], capture_output=True, text=True, timeout=60)
    assert (done.returncode, done.stdout, done.stderr) == (130, "cleaned up", "")


def test_the_users_own_cache_folder_wins(cli):
    os.environ["JAX_COMPILATION_CACHE_DIR"] = "mine"
    cli("--help")
    assert os.environ["JAX_COMPILATION_CACHE_DIR"] == "mine"
