"""Which ptxas assembles the kernels.

XLA assembles its own code with the ptxas that JAX was installed with. Mosaic GPU and Triton kernels do not get that
one: they get the first on PATH, or else the system's CUDA's. From 12.8.0 to 12.9.0 it miscompiles causal attention,
and before 12.9 it cannot read our Triton kernels.
"""

import functools
import os
import re
import shutil
import subprocess
from typing import NamedTuple

from jax.experimental.mosaic.gpu import core as mosaic_core

OLDEST = (12, 9, 86)  # CUDA 12.9.1's, which the cuda12 extra pins
_SYSTEM_FOLDERS = ("/usr/local/cuda/bin", "/opt/cuda/bin")


class Ptxas(NamedTuple):
    path: str
    version: tuple[int, ...]

    def __str__(self) -> str:
        return f"ptxas {'.'.join(map(str, self.version))} at {self.path}"


def _first_in(*folders: str) -> Ptxas | None:
    for folder in folders:
        if path := shutil.which("ptxas", path=folder):
            banner = subprocess.run([path, "--version"], capture_output=True, text=True).stdout
            if version := re.search(r"\bV(\d+)\.(\d+)\.(\d+)", banner):
                return Ptxas(path, tuple(map(int, version.groups())))
    return None


@functools.cache
def in_use() -> Ptxas | None:
    """The ptxas that assembles this process's kernels. `backend.choose` calls this before the first one on a GPU.

    If theirs would be too old and JAX's own is not, it puts that one first on this process's PATH. Mosaic looks only
    once, so that comes too late if the program has already run a Mosaic kernel of its own.
    """
    installed = os.path.join(mosaic_core.cuda_root, "bin")
    found = _first_in(*os.get_exec_path(), *_SYSTEM_FOLDERS, installed)
    if found is None or found.version >= OLDEST or mosaic_core.KNOWN_KERNELS:
        return found
    pinned = _first_in(installed)
    if pinned is None or pinned.version < OLDEST:
        return found
    os.environ["PATH"] = os.pathsep.join([installed, *os.get_exec_path()])
    return pinned


def obstacle(problem: str, *, since: tuple[int, ...] = ()) -> str | None:
    """A reason for `backend.choose`, if the ptxas in use is older than `OLDEST` and not older than `since`."""
    found = in_use()
    if found is None or not since <= found.version < OLDEST:
        return None
    return f"{found} {problem} (install the cuda12 or cuda13 extra, or put a newer ptxas first on PATH)"
