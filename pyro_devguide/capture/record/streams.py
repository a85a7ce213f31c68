"""Records which random stream each draw uses, for steps that are sharded over ranks."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from contextvars import ContextVar
from typing import Any

Stream = Callable[[], AbstractContextManager]
"""Gives a block within which torch's generators are in the stream's state."""

current: ContextVar[Stream | None] = ContextVar("stream", default=None)


def within(stream: Stream | None, law: tuple) -> tuple:
    """The law that draws as ``law`` does, but from ``stream``."""
    if stream is None:
        return law

    def fill(*args: Any) -> Any:
        with stream():
            return law[0](*args)

    return fill, *law[1:]
