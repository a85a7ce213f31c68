"""Lets long work end at a point where its state is whole."""

from __future__ import annotations

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager


@contextmanager
def deferring_ctrl_c(stop: Callable[[], object], raises: bool = False) -> Iterator[None]:
    """A first Ctrl-C calls ``stop``. A second ends the block, and is passed on if it ``raises``."""

    def handle(number: int, frame: object) -> None:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        stop()

    in_main_thread = threading.current_thread() is threading.main_thread()
    ours = in_main_thread and signal.getsignal(signal.SIGINT) is signal.default_int_handler
    if ours:
        signal.signal(signal.SIGINT, handle)
    try:
        yield
    except KeyboardInterrupt:
        if raises:
            raise
        stop()
    finally:
        if ours:
            signal.signal(signal.SIGINT, signal.default_int_handler)
