"""Writes a file whole or not at all."""

import os
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO


@contextmanager
def replacing(path: str | os.PathLike[str], before: Iterable[Path] = ()) -> Iterator[BinaryIO]:
    """Give a file that takes the place of ``path``, in one step, if the block succeeds.

    The files in ``before`` are deleted just ahead of that step.
    """
    draft = Path(path).with_name(f".{Path(path).name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        with draft.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        for outdated in before:
            outdated.unlink(missing_ok=True)
        draft.replace(path)
    finally:
        with suppress(OSError):
            draft.unlink()
