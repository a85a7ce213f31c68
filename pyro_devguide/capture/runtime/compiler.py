"""Finds a C compiler, the system's or that of the ``compiler`` extra, and builds with it."""

from __future__ import annotations

import ctypes
import hashlib
import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
from collections.abc import Iterator
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from pyro_devguide.capture.runtime import store
from pyro_devguide.capture.runtime.base import Unavailable

FLAGS = (
    *("-std=gnu11", "-w", "-shared", "-pipe"),
    "-O1",  # The source has its vectors already, so more would only take twice as long.
    "-fexpensive-optimizations",  # For vzeroupper, or a scalar exp after a vector one stalls.
    # Not -ffast-math, which would remove the checks for NaN. With contraction, x - x need not be 0.
    *("-fno-math-errno", "-fno-trapping-math", "-ffp-contract=off", "-fwrapv"),
)
_THIS_CPU = "-march=native" if platform.machine() in ("x86_64", "AMD64") else "-mcpu=native"
_APPLES = "/usr/bin/"
_TRIVIAL = "int dg_nothing;"
_PATIENCE = 300  # Seconds. Zig's first build makes its runtime too.
_WAY_OUT = 'pip install "pyro-devguide[compiler]" brings one'

_broken: dict[tuple[str, ...], str] = {}  # Why a program cannot build, so that it is asked once.


class BuildError(Exception):
    """A compiler that works has refused our source."""


class Compiler(NamedTuple):
    """A C compiler that has answered, with the flags to give it.

    ``macros`` are those that it predefines, which give its version and the CPU's features.
    """

    program: tuple[str, ...]
    flags: tuple[str, ...]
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
            if source != _TRIVIAL and self._builds_anything():
                raise
            _broken[self.program] = str(error)
        return find().load(source)

    def _builds_anything(self) -> bool:
        try:
            store.load_once(lambda path: self._build(_TRIVIAL, path))
        except (BuildError, OSError):
            return False
        return True

    def _build(self, source: str, path: Path) -> None:
        _run([*self.program, *self.flags, "-o", str(path), "-x", "c", "-", "-lm"], source)


def find() -> Compiler:
    """``$CC``, or else the first of the usual ones that works. Raises `Unavailable`."""
    words = shlex.split(os.environ.get("CC", ""), posix=not store.ON_WINDOWS)
    given = [word.strip('"') for word in words] if store.ON_WINDOWS else words
    causes = []
    for name, *options in [given] if given else _usual():
        if (path := shutil.which(name)) is None or _is_apples_stub(path):
            continue
        if (program := (path, *options)) not in _broken:
            try:
                return _probe(program)
            except BuildError as error:
                _broken[program] = str(error)
        causes.append(_broken[program])
    if given:
        raise Unavailable(causes[0] if causes else f"no C compiler was found at CC={given[0]}")
    raise Unavailable(f"{causes[0] if causes else 'no C compiler was found'}; {_WAY_OUT}")


def _usual() -> Iterator[list[str]]:
    yield from (["cc"], ["gcc"], ["clang"])
    if (wheel := find_spec("ziglang")) and wheel.origin:
        yield [str(Path(wheel.origin).with_name("zig.exe" if store.ON_WINDOWS else "zig")), "cc"]


@cache
def _is_apples_stub(path: str) -> bool:
    """Without Apple's developer tools, running it would open a dialog."""
    if sys.platform != "darwin" or not path.startswith(_APPLES):
        return False
    try:
        _run(["xcode-select", "-p"], "")
    except BuildError:
        return True
    return False


@cache
def _probe(program: tuple[str, ...]) -> Compiler:
    flags = [*FLAGS] if store.ON_WINDOWS else [*FLAGS, "-fPIC"]
    ask = ["-dM", "-E", "-x", "c", "-"]
    try:
        macros = _run([*program, *flags, _THIS_CPU, *ask], "")
        flags.append(_THIS_CPU)
    except BuildError as error:
        if not re.search("native|-m(arch|cpu)", str(error)):
            raise
        macros = _run([*program, *flags, *ask], "")
    if "#define _MSC_VER " in macros:
        raise BuildError(f"the C compiler {program[0]} is set up for MSVC, and exports no function")
    return Compiler(program, tuple(flags), "\n".join(sorted(macros.splitlines())))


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
        # The driver's last word on a failed link names no cause.
        own = [line for line in lines if not re.search("collect2|linker command failed", line)]
        cause = next((line for line in own if "error" in line), (own or lines)[0])
        raise BuildError(f"the C compiler {command[0]} failed: {cause}")
    return done.stdout
