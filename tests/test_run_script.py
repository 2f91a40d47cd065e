"""scripts/run, in a copy of the project whose PATH holds stand-ins for Python and for the NVIDIA driver."""

import pathlib
import shutil
import subprocess

import pytest

SCRIPT = pathlib.Path(__file__).parent.parent / "scripts" / "run"
TOOLS = ("bash", "cat", "cksum", "cp", "dirname", "head", "mkdir", "pwd", "readlink", "rm", "rmdir")
PYTHON = """
case "$1 $2" in
  "-m venv") echo "venv by ${0##*/}" >>"$HOME/log"; mkdir "$3/bin"; cp "$0" "$3/bin/python" ;;
  "-m pip") echo "pip ${*: -2}" >>"$HOME/log"; echo noise; cat; [[ ! -e $HOME/offline ]] ;;
esac
"""


class Machine:
    def __init__(self, home):
        self.home, self.project = home, home / "my project"
        (self.project / "scripts").mkdir(parents=True)
        shutil.copy(SCRIPT, self.project / "scripts")
        (self.project / "pyproject.toml").write_text("first")
        (home / "bin").mkdir()
        for tool in TOOLS:
            (home / "bin" / tool).symlink_to(shutil.which(tool))

    def add(self, name, body, folder="bin"):
        path = self.home / folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"#!/usr/bin/env bash\n{body}")
        path.chmod(0o755)

    def run(self, *command, stdin=""):
        """Returns the finished process, and what the Pythons were asked to do."""
        log = self.home / "log"
        log.write_text("")
        env = {"HOME": str(self.home), "PATH": str(self.home / "bin")}
        command = [self.project / "scripts" / "run", *command]
        done = subprocess.run(command, input=stdin, env=env, cwd=self.home, capture_output=True, text=True)
        return done, log.read_text().splitlines()


@pytest.fixture
def bare(tmp_path):
    return Machine(tmp_path.resolve())


@pytest.fixture
def machine(bare):
    bare.add("python3", PYTHON)
    return bare


FIRST_INSTALL = ["venv by python3", "pip --editable .[dev]"]


def test_installs_once_and_leaves_the_command_its_streams(machine):
    done, calls = machine.run("cat", stdin="a prompt")
    assert (done.returncode, done.stdout, calls) == (0, "a prompt", FIRST_INSTALL)
    done, calls = machine.run("bash", "-c", 'pwd; command -v python; echo "$1"; exit 7', "", "two words")
    assert (done.returncode, done.stderr, calls) == (7, "", [])
    assert done.stdout.splitlines() == [str(machine.home), str(machine.project / ".venv/bin/python"), "two words"]


def test_installs_again_when_pyproject_changes(machine):
    machine.run("pwd")
    (machine.project / "pyproject.toml").write_text("second")
    assert machine.run("pwd")[1] == ["pip --editable .[dev]"]


def test_starts_again_after_a_failed_install(machine):
    (machine.home / "offline").touch()
    done, _ = machine.run("pwd")
    assert (done.returncode, done.stdout) == (1, "")
    (machine.home / "offline").unlink()
    assert machine.run("pwd")[1] == FIRST_INSTALL


def test_keeps_an_environment_that_the_user_made(machine):
    machine.add("python", PYTHON, machine.project / ".venv/bin")
    (machine.home / "offline").touch()
    assert machine.run("pwd")[1] == machine.run("pwd")[1] == ["pip --editable .[dev]"]


def test_never_deletes_a_folder_that_it_did_not_make(machine):
    machine.add("notes", "", machine.project / ".venv")
    done, calls = machine.run("pwd")
    assert (done.returncode, calls) == (1, []) and "did not make it" in done.stderr
    assert (machine.project / ".venv/notes").exists()


@pytest.mark.parametrize("status", [0, 1])
def test_the_lock_is_open_for_writing_as_nfs_needs_and_may_fail(machine, status):
    machine.add("flock", f'echo >&"$1" && echo locked >>"$HOME/log"; exit {status}')
    assert machine.run("pwd")[1] == ["locked", *FIRST_INSTALL]


def test_starts_again_in_a_moved_checkout(machine):
    machine.run("pwd")
    machine.project = machine.project.rename(machine.home / "moved")
    assert machine.run("pwd")[1] == FIRST_INSTALL


@pytest.mark.parametrize(("status", "extras"), [(0, "dev,cuda12"), (9, "dev")])
def test_cuda_comes_with_a_working_driver(machine, status, extras):
    machine.add("nvidia-smi", f"exit {status}")
    assert machine.run("pwd")[1][-1] == f"pip --editable .[{extras}]"


@pytest.mark.parametrize(("name", "folder"), [("python3.14", "bin"), ("python3", ".pyenv/versions/3.13.0/bin")])
def test_passes_over_dead_shims_and_old_pythons(bare, name, folder):
    bare.add("python3.12", "echo 'pyenv: python3.12: command not found' >&2; exit 127")
    bare.add("python3", "exit 1")
    bare.add(name, PYTHON, folder)
    done, calls = bare.run("pwd")
    assert (done.returncode, calls[0]) == (0, f"venv by {name}")
    assert "pyenv" not in done.stderr


def test_says_what_to_install(bare):
    bare.add("python3", "exit 1")
    done, calls = bare.run("pwd")
    assert (done.returncode, done.stdout, calls) == (1, "", [])
    assert "Python 3.12" in done.stderr
    assert done.stderr.count("\n") == 1


def test_no_command_prints_the_usage(machine):
    done, calls = machine.run()
    assert (done.returncode, calls) == (2, [])
    assert done.stderr.startswith("usage:")
