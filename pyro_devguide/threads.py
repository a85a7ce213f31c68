"""One lock for all that borrows the state which Pyro and torch keep for the whole process.

That state is Pyro's handlers and param store, and torch's generators and default dtype.
"""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_lock = threading.RLock()


@contextmanager
def exclusively() -> Iterator[None]:
    """Other threads wait at such a block until this one has left it. It may be nested."""
    with _lock:
        yield


def _renew_lock() -> None:
    """A forked child lacks the thread that may have held it."""
    global _lock
    _lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_lock)
