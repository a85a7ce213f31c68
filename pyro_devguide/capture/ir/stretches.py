"""Cuts a long sequence so that, where it repeats, the pieces come out equal."""

from __future__ import annotations

import zlib
from collections.abc import Iterator, Sequence

_SHORTEST = 48  # Items in a piece; the longest has twice as many.
_CONTEXT = 8  # Items that decide whether to cut before them.


def cut(tokens: Sequence[str]) -> Iterator[slice]:
    """Each cut is chosen by what stands there, and not by how far it is from the start."""
    # Not Python's hash, which would cut elsewhere in each process and defeat the compiler's cache.
    marks = [zlib.crc32("".join(tokens[i : i + _CONTEXT]).encode()) for i in range(len(tokens))]
    start = 0
    while start + 2 * _SHORTEST < len(tokens):
        end = min(range(start + _SHORTEST, start + 2 * _SHORTEST), key=marks.__getitem__)
        yield slice(start, end)
        start = end
    yield slice(start, len(tokens))
