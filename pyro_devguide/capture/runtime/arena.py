"""Places intermediate values in one block of memory, reusing what is no longer needed."""

from __future__ import annotations

from bisect import bisect
from collections import defaultdict
from collections.abc import Collection, Sequence

from pyro_devguide.capture.ir.tape import Value

_WORD, _LINE = 16, 64  # Bytes: the widest element, and a line of the cache.
_REUSED = 1024  # Bytes. Smaller values keep their places, which keeps the free list short.


def lay_out(uses: Sequence[Collection[Value]]) -> tuple[dict[Value, int], int]:
    """Each value's offset in bytes, and the size of the block, given what each step uses."""
    ends = {value: step for step, values in enumerate(uses) for value in values}
    ending = defaultdict(list)
    for value, step in ends.items():
        if _room(value) >= _REUSED:
            ending[step].append(value)

    offsets: dict[Value, int] = {}
    top = 0
    for value in ends:
        if (room := _room(value)) < _REUSED:
            offsets[value] = top = _rounded(top, _LINE if room >= _LINE else _WORD)
            top += room
    top = _rounded(top, _LINE)
    free: list[tuple[int, int]] = []  # Starts and ends, in order.
    for step, values in enumerate(uses):
        for value in values:
            if value not in offsets:
                offsets[value] = _take(free, _room(value), top)
                top = max(top, offsets[value] + _room(value))
        for value in ending[step]:
            _release(free, offsets[value], offsets[value] + _room(value))
    return offsets, top


def _take(free: list[tuple[int, int]], room: int, top: int) -> int:
    """The start of the smallest gap that fits, or else of the space at the top."""
    if fitting := [(end - start, i) for i, (start, end) in enumerate(free) if end - start >= room]:
        spare, i = min(fitting)
        start, end = free[i]
        free[i : i + 1] = [(start + room, end)] * (spare > room)
        return start
    return free.pop()[0] if free and free[-1][1] == top else top


def _release(free: list[tuple[int, int]], start: int, end: int) -> None:
    i = bisect(free, (start, end))
    if i < len(free) and free[i][0] == end:
        end = free.pop(i)[1]
    if i and free[i - 1][1] == start:
        i -= 1
        start = free.pop(i)[0]
    free.insert(i, (start, end))


def _room(value: Value) -> int:
    size = value.size * value.dtype.itemsize
    return _rounded(size, _LINE if size >= _LINE else _WORD)


def _rounded(size: int, unit: int) -> int:
    return -(-size // unit) * unit
