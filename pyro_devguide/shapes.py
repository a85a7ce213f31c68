"""Broadcasts shapes without SymPy, which torch imports for that: half a second in each process."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
import torch

_general = torch.broadcast_shapes


def _plain(*shapes: Any) -> torch.Size:
    if "sympy" not in sys.modules:  # Until then, no size is symbolic.
        with suppress(TypeError, ValueError):
            return torch.Size(np.broadcast_shapes(*shapes))
    return _general(*shapes)


@contextmanager
def plain_broadcasting() -> Iterator[None]:
    """Within this block ``torch.broadcast_shapes``, which transforms call, goes the short way."""
    before, torch.broadcast_shapes = torch.broadcast_shapes, _plain
    try:
        yield
    finally:
        torch.broadcast_shapes = before
