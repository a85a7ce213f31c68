"""Keeps built libraries on disk, for later processes of the same user.

An entry is named by its key and by a hash of its contents, and appears in one rename. So writers
need no lock, and a damaged entry is never loaded. Where no private folder can be written, a
library is built in a temporary one and is not kept.

A process maps a copy of its own. On a network drive, another host that replaces or removes the
entry would otherwise end it with a bus error. Windows instead locks a file while it is loaded.
"""

from __future__ import annotations

import ctypes
import hashlib
import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from pyro_devguide import files

LARGEST = 64 << 20  # Bytes in all. Past this, the entries that were used longest ago are removed.
_FORMAT = "native-1"
ON_WINDOWS = os.name == "nt"

Build = Callable[[Path], object]

_loaded: dict[Path, ctypes.CDLL] = {}  # By entry.


def load(key: str, build: Build) -> ctypes.CDLL:
    """The library for ``key``. If there is none, ``build`` writes it to the path it is given."""
    if (folder := _private_folder()) is None:
        return load_once(build)
    for entry in folder.glob(f"{key}-*"):
        with suppress(OSError):  # Another process may have removed it just now.
            if entry.name == _name(key, content := entry.read_bytes()):
                library = _mapped(entry, content)
                with suppress(OSError):
                    os.utime(entry)
                return library
            entry.unlink()
    with _scratch() as built:
        build(built)
        content = built.read_bytes()
        with suppress(OSError):  # The disk may be read-only or full, or forbid running code.
            return _mapped(_keep(content, folder / _name(key, content)), content)
        return ctypes.CDLL(str(built))


def load_once(build: Build) -> ctypes.CDLL:
    """A library that is not kept."""
    with _scratch() as built:
        build(built)
        return ctypes.CDLL(str(built))


@contextmanager
def _scratch() -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="pyro_devguide-", ignore_cleanup_errors=True) as folder:
        yield Path(folder, f"library{_suffix()}")


def _mapped(entry: Path, content: bytes) -> ctypes.CDLL:
    if entry not in _loaded and not ON_WINDOWS:
        with suppress(OSError):  # The temporary folder may forbid running code.
            _loaded[entry] = load_once(lambda path: path.write_bytes(content))
    return _loaded.get(entry) or ctypes.CDLL(str(entry))


def _private_folder() -> Path | None:
    """Whoever can write to it can run code as the user. On Windows, a profile is the user's own."""
    usual = os.environ.get("LOCALAPPDATA", "") if ON_WINDOWS else os.path.expanduser("~/.cache")
    base = Path(usual if ON_WINDOWS else os.environ.get("XDG_CACHE_HOME") or usual)
    folders = base / "pyro_devguide", base / "pyro_devguide" / _FORMAT
    if not base.is_absolute():
        return None
    try:
        for folder in folders:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        states = [folder.stat() for folder in folders]
    except OSError:
        return None
    private = ON_WINDOWS or all(s.st_uid == os.getuid() and not s.st_mode & 0o022 for s in states)
    return folders[-1] if private else None


def _suffix() -> str:
    return ".dll" if ON_WINDOWS else ".so"


def _name(key: str, content: bytes) -> str:
    return f"{key}-{hashlib.sha256(content).hexdigest()[:32]}{_suffix()}"


def _keep(content: bytes, entry: Path) -> Path:
    if not entry.exists():  # Or another writer was first.
        _make_room(entry.parent, LARGEST - len(content))
        with files.replacing(entry) as copy:
            os.chmod(copy.name, 0o600)
            copy.write(content)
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
