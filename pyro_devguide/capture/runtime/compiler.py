"""Finds the system's C compiler, and builds shared libraries with it."""

from __future__ import annotations

import ctypes
import hashlib
import os
import platform
import shlex
import shutil
import subprocess
from functools import cache
from pathlib import Path
from typing import NamedTuple

from pyro_devguide.capture.runtime import store
from pyro_devguide.capture.runtime.base import Unavailable

FLAGS = (
    *("-std=gnu11", "-w", "-shared", "-fPIC", "-pipe"),
    "-O1",  # The source has its vectors already, so more would only take twice as long.
    "-fexpensive-optimizations",  # For vzeroupper, or a scalar exp after a vector one stalls.
    # Not -ffast-math, which would remove the checks for NaN. With contraction, x - x need not be 0.
    *("-fno-math-errno", "-fno-trapping-math", "-ffp-contract=off", "-fwrapv"),
)
_THIS_CPU = "-march=native" if platform.machine() in ("x86_64", "AMD64") else "-mcpu=native"
_TRIVIAL = "int dg_nothing;"
_PATIENCE = 120  # Seconds.


class BuildError(Exception):
    """A compiler that works has refused our source."""


class Compiler(NamedTuple):
    """``macros`` are those that it predefines, which give its version and the CPU's features."""

    command: tuple[str, ...]
    libraries: tuple[str, ...]
    macros: str

    @property
    def vector_bytes(self) -> int:
        return 32 if "#define __AVX2__ " in self.macros else 16

    def load(self, source: str) -> ctypes.CDLL:
        """Build ``source``, unless the cache has it. Raises `Unavailable` if nothing builds."""
        key = hashlib.sha256(repr((self, source)).encode()).hexdigest()[:32]
        try:
            return store.load(key, lambda path: self._build(source, path))
        except OSError as error:
            raise Unavailable(f"compiled code could not be written or loaded: {error}") from error
        except BuildError as error:
            if source == _TRIVIAL:
                raise Unavailable(str(error)) from error
            self.load(_TRIVIAL)
            raise

    def _build(self, source: str, path: Path) -> None:
        _run([*self.command, "-o", str(path), "-x", "c", "-", *self.libraries], source)


def find() -> Compiler:
    """``$CC``, or else the first of the usual names. Raises `Unavailable`."""
    given = shlex.split(os.environ.get("CC", ""))
    for name, *options in [given] if given else [["cc"], ["gcc"], ["clang"]]:
        if path := shutil.which(name):
            return _probe(path, *options)
    raise Unavailable(f"no C compiler was found{f' at CC={given[0]}' if given else ''}")


@cache
def _probe(*program: str) -> Compiler:
    for target in ([_THIS_CPU], []):
        command = [*program, *FLAGS, *target]
        try:
            macros = _run([*command, "-dM", "-E", "-x", "c", "-"], "")
            break
        except BuildError as error:
            if not target:
                raise Unavailable(str(error)) from None
    return Compiler(tuple(command), ("-lm",), "\n".join(sorted(macros.splitlines())))


def _run(command: list[str], source: str) -> str:
    try:
        done = subprocess.run(
            command,
            input=source,
            capture_output=True,
            errors="replace",
            timeout=_PATIENCE,
            start_new_session=True,  # `fit` outlives a first Ctrl-C, so the compiler must too.
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise BuildError(f"the C compiler {command[0]} failed: {type(error).__name__}") from error
    if done.returncode:
        lines = done.stderr.strip().splitlines() or [f"exit status {done.returncode}"]
        cause = next((line for line in lines if "error" in line), lines[0])
        raise BuildError(f"the C compiler {command[0]} failed: {cause}")
    return done.stdout
