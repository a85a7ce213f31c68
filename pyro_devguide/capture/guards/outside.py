"""Notices code that reads what is no Python object: the clock, files and the environment."""

from __future__ import annotations

import os
import sys
import types
from collections.abc import Set
from typing import Any

from pyro_devguide.capture.guards.watch import Gauge
from pyro_devguide.capture.record.frames import is_library, user_line

_CODE = (type, types.FunctionType, types.BuiltinFunctionType)
_CLOSED = {  # Libraries whose results follow from their arguments, but for the names below.
    *("torch", "pyro", "pyro_devguide", "numpy", "math", "builtins", "types", "typing", "abc"),
    *("functools", "itertools", "operator", "_operator", "collections", "contextlib", "weakref"),
    *("argparse", "dataclasses", "enum", "copy", "numbers", "logging", "warnings"),
    "random",  # Its generators are watched.
}
_CLOCKS = {"now", "today", "utcnow"} | {
    f"{name}{unit}"
    for name in ("time", "monotonic", "perf_counter", "process_time")
    for unit in ("", "_ns")
}
_READERS = {"open", "load", "loadtxt", "genfromtxt", "fromfile", "read_text", "read_bytes"}
_READERS |= {"read_csv", "read_table", "read_json", "read_parquet", "read_pickle"}
_OTHERS = {"input", "__import__", "eval", "exec", "from_file", "memmap", "datetime64"}
_OTHERS |= {"default_rng", "RandomState", "Random", "seed"}
_ENVIRONMENT = {"environ", "getenv"}
_OPENS_FOR_ITSELF = {"importlib", "linecache", "logging", "warnings", "traceback", "inspect"}


class Outside:
    """What one run has to do with the world. It is told of the code that the user's run calls.

    Attributes:
        is_in_reach: Whether the run may have read something that no guard can follow.
        obstacle: What it is known to have read, if no guard can follow that.
        gauges: Guards for what can be followed.
    """

    def __init__(self) -> None:
        self.is_in_reach, self._is_profiling = False, False
        self.obstacle: str | None = None
        self.gauges: list[Gauge] = []

    def reached(self, item: Any) -> None:
        named = item if isinstance(item, _CODE) else type(item)
        is_module = isinstance(item, types.ModuleType)
        origin = item.__name__ if is_module else getattr(named, "__module__", None)
        self.is_in_reach |= is_library(origin) and str(origin).partition(".")[0] not in _CLOSED

    def mentioned(self, names: Set[str]) -> None:
        """Call before code with these names runs. Only then are its calls to C looked at."""
        is_suspect = not (names.isdisjoint(_CLOCKS) and names.isdisjoint(_READERS))
        self.is_in_reach |= is_suspect or not names.isdisjoint(_OTHERS)
        if not (names.isdisjoint(_ENVIRONMENT) or self.gauges):
            stored = getattr(os.environ, "_data", os.environ)  # Decoding it would outlast a step.
            self.gauges.append(Gauge(dict, stored, dict(stored), "the environment", True))
        if is_suspect and sys.getprofile() is None:
            self._is_profiling = True
            sys.setprofile(self._on_event)

    def close(self) -> None:
        if self._is_profiling:
            self._is_profiling = False
            sys.setprofile(None)

    def _on_event(self, frame: types.FrameType, event: str, function: Any) -> None:
        if event != "c_call" or self.obstacle:
            return
        name, owner = function.__name__, function.__module__ or function.__qualname__
        if name in _CLOCKS and owner.partition(".")[0] in ("time", "datetime", "date"):
            if not is_library(frame.f_globals.get("__name__")):
                self.obstacle = f"it reads the clock ({user_line()})"
        elif name == "open" and owner in ("io", "_io") and not _is_housekeeping(frame):
            self.obstacle = f"it opens a file ({user_line()})"


def _is_housekeeping(frame: types.FrameType | None) -> bool:
    """Whether an import or a log, and not the user's code, asks for the file."""
    while frame is not None and is_library(module := frame.f_globals.get("__name__")):
        if str(module).partition(".")[0] in _OPENS_FOR_ITSELF or "pyro_devguide" in str(module):
            return True
        frame = frame.f_back
    return False
