"""Orders a statement's dimensions: the long one into vectors, and the short ones inside it.

A regression's rows are then read once, with each row's columns in registers or close by. New
memory has the same order, so the vector dimension is contiguous for the statements that follow.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from typing import NamedTuple

from pyro_devguide.capture.ir.tape import Shape

SHORTEST_VECTOR = 8
"""The lanes of the widest vector. A loop that has fewer turns is scalar."""
LONG = 16

_MOST_INNER, _MOST_INNER_IN_CACHE, _CACHED = 32, 128, 1 << 16  # Points.
# In cycles: a vector's arithmetic, a load lane by lane, a loop's ends, and a sum across lanes.
_WORK, _STRIDED, _ENDS, _ACROSS_LANES = 3, 6, 4, 12


class Arrangement(NamedTuple):
    """The roles of a statement's dimensions in its loop nest.

    ``order`` lists dimensions as memory should have them, slowest first.

    The first ``inner`` are looped over for each row. The others make up the rows, and vectors run
    along the last, which is ``merged`` from so many.
    """

    order: Shape
    inner: int
    merged: int = 1


def arrange(shape: Shape, layouts: Sequence[Shape], reduced: Collection[int] = ()) -> Arrangement:
    """``layouts`` are the strides of the operands that have to be read where they are."""
    dims = [d for d in _memory_order(shape, layouts) if shape[d] > 1]
    size = math.prod(shape)
    if size < SHORTEST_VECTOR:
        return Arrangement(tuple(dims), len(dims))

    def cost(run: Sequence[int]) -> float:
        length, last = math.prod(shape[d] for d in run), run[-1]
        turn = _WORK + sum(_STRIDED if strides[last] not in (0, 1) else 1 for strides in layouts)
        ends = _ENDS + _ACROSS_LANES * (last in reduced)
        return (-(-length // SHORTEST_VECTOR) * turn + ends) / length

    runs = [[d] for d in reversed(dims) if shape[d] >= SHORTEST_VECTOR]
    if len(adjoining := _adjoining(shape, dims, layouts, reduced)) > 1 and (
        math.prod(shape[d] for d in adjoining) >= SHORTEST_VECTOR
        and all(cost(adjoining) < 0.75 * cost(run) for run in runs)
    ):
        runs = [adjoining]
    vector = min(runs, key=cost, default=[])
    limit = _MOST_INNER_IN_CACHE if vector and size <= _CACHED else _MOST_INNER
    inner: list[int] = []
    for d in sorted((d for d in dims if d not in vector), key=shape.__getitem__):
        if math.prod(shape[each] for each in inner) * shape[d] <= limit:
            inner.append(d)
    outer = [d for d in dims if d not in inner and d not in vector]
    order = *(d for d in dims if d in inner), *outer, *vector
    return Arrangement(order, len(inner), len(vector) or 1)


def _memory_order(shape: Shape, layouts: Sequence[Shape]) -> Sequence[int]:
    """That of the first operand which repeats nothing."""
    dims = range(len(shape))
    for strides in layouts if len(shape) > 1 else ():
        if all(stride or size == 1 for size, stride in zip(shape, strides, strict=True)):
            return sorted(dims, key=lambda d: -abs(strides[d]))
    return dims


def _adjoining(
    shape: Shape, dims: Sequence[int], layouts: Sequence[Shape], reduced: Collection[int]
) -> list[int]:
    """The last dimensions, as far as every operand has them evenly spaced."""
    run = list(dims[-1:])
    for d in reversed(dims[:-1]):
        after = run[0]
        if (d in reduced) != (after in reduced):
            break
        if any(strides[d] != shape[after] * strides[after] for strides in layouts):
            break
        run.insert(0, d)
    return run
