"""Run a model on every row of its subsampled plates."""

from __future__ import annotations

from collections.abc import Container, Iterator
from contextlib import contextmanager
from typing import Any

from pyro.poutine.subsample_messenger import SubsampleMessenger


@contextmanager
def full_plates(names: Container[str] | None = None) -> Iterator[None]:
    """Within this block the named plates, or all of them, ignore their ``subsample_size``.

    No effect handler can do this, because a plate compares the indices that handlers return with
    the ``subsample_size`` that it was given. So its one entry point is replaced for the block.
    """
    original = vars(SubsampleMessenger)["_subsample"]

    def subsample(name: str, size: Any, subsample_size: Any, indices: Any, *rest: Any) -> Any:
        if names is None or name in names:
            subsample_size = None
        return original(name, size, subsample_size, indices, *rest)

    SubsampleMessenger._subsample = staticmethod(subsample)  # type: ignore
    try:
        yield
    finally:
        SubsampleMessenger._subsample = original  # type: ignore[method-assign]
