"""Keeps built libraries on disk, for later processes of the same user.

An entry is named by its key and by a hash of its contents, and appears in one rename. So writers
need no lock, and a damaged entry is never loaded. Where no private folder can be written, a
library is built in a temporary one and is not kept.
"""

from __future__ import annotations

import ctypes
import hashlib
import os
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from pyro_devguide import files

LARGEST = 64 << 20  # Bytes in all. Past this, the entries that were used longest ago are removed.
_FORMAT = "native-1"

Build = Callable[[Path], None]


def load(key: str, build: Build) -> ctypes.CDLL:
    """The library for ``key``. If there is none, ``build`` writes it to the path it is given."""
    folder = _private_folder()
    for entry in folder.glob(f"{key}-*.so") if folder else ():
        with suppress(OSError):  # Another process may have removed it just now.
            if entry.name == _name(key, entry):
                library = ctypes.CDLL(str(entry))
                with suppress(OSError):
                    os.utime(entry)
                return library
            entry.unlink()
    with tempfile.TemporaryDirectory(prefix="pyro_devguide-") as scratch:
        built = Path(scratch, f"{key}.so")
        build(built)
        if folder is not None:
            with suppress(OSError):  # The disk may be read-only or full, or forbid running code.
                return ctypes.CDLL(str(_keep(built, folder / _name(key, built))))
        return ctypes.CDLL(str(built))


def _private_folder() -> Path | None:
    """Whoever can write to it can run code as the user."""
    if not hasattr(os, "getuid"):
        return None
    base = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))
    folders = base / "pyro_devguide", base / "pyro_devguide" / _FORMAT
    try:
        for folder in folders if base.is_absolute() else ():
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        states = [folder.stat() for folder in folders]
    except OSError:
        return None
    private = all(s.st_uid == os.getuid() and not s.st_mode & 0o022 for s in states)
    return folders[-1] if private and base.is_absolute() else None


def _name(key: str, library: Path) -> str:
    return f"{key}-{hashlib.sha256(library.read_bytes()).hexdigest()[:32]}.so"


def _keep(built: Path, entry: Path) -> Path:
    _make_room(entry.parent, LARGEST - built.stat().st_size)
    with files.replacing(entry) as copy:
        os.fchmod(copy.fileno(), 0o600)
        copy.write(built.read_bytes())
    return entry


def _make_room(folder: Path, allowed: int) -> None:
    """Files that a killed writer left behind go the same way as old entries."""
    found = []
    for file in os.scandir(folder):
        with suppress(OSError):
            found.append((file.stat().st_mtime, file.stat().st_size, file.path))
    for _, size, path in sorted(found, reverse=True):
        allowed -= size
        if allowed < 0:
            with suppress(OSError):
                os.unlink(path)
