"""Tells users' code from libraries', to name the line at fault and to know what to guard."""

from __future__ import annotations

import sys
from collections.abc import Container, Iterator
from types import FrameType

_LIBRARIES = sys.stdlib_module_names | {
    *("pyro_devguide", "pyro", "torch", "opt_einsum", "numpy", "scipy", "pandas", "sklearn"),
    *("matplotlib", "tqdm", "lightning", "pytorch_lightning", "pytest", "_pytest", "hypothesis"),
}
# These read a boolean only to raise or warn. The first two raise unless it is true.
DISTRIBUTION_CHECKS = {"Distribution.__init__", "Distribution._validate_sample"}
_VALIDATORS = {
    *DISTRIBUTION_CHECKS,
    "ScaleMessenger.__init__",
    "warn_if_nan",
    "warn_if_inf",
    "require_finite",
}


def is_library(module: str | None) -> bool:
    return module is not None and module.partition(".")[0] in _LIBRARIES


def _frames() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        yield frame
        frame = frame.f_back


def _user_frame() -> FrameType | None:
    return next((f for f in _frames() if not is_library(f.f_globals.get("__name__"))), None)


def user_line() -> str:
    """Where the user's code is now."""
    frame = _user_frame()
    return f"{frame.f_code.co_filename}, line {frame.f_lineno}" if frame else "library code"


def user_globals() -> dict | None:
    return frame.f_globals if (frame := _user_frame()) else None


def user_level() -> int:
    """The ``stacklevel`` at which the caller's warning points at the user's code."""
    for level, frame in enumerate(_frames()):  # Not in a generator, which has a frame of its own.
        if not is_library(frame.f_globals.get("__name__")):
            return level
    return 1


def in_validation(validators: Container[str] = _VALIDATORS) -> bool:
    for frame in _frames():
        if frame.f_code.co_qualname in validators:
            return is_library(frame.f_globals.get("__name__"))
    return False
