"""Decides how a kernel runs: its lanes, its passes over each row, and its share for a thread."""

from __future__ import annotations

import math
from bisect import bisect_left
from collections.abc import Collection, Container, Iterator, Sequence
from typing import Literal, NamedTuple

import torch

from pyro_devguide.capture.ir.tape import Node, Shape, Value, Window
from pyro_devguide.capture.loops.arrangement import SHORTEST_VECTOR
from pyro_devguide.capture.loops.fusion import Kernel
from pyro_devguide.capture.loops.statements import Statement

_CHUNK = 1 << 18  # Operations. Waking a thread for fewer costs more than it saves.
_MOST_CHUNKS = 64
_LONG_ROW = 64  # Points of the vector loop. Shorter pieces would be mostly its ends.
_HOT = 1 << 13  # Operations in a run.
_STAGED = 8

Reduction = Literal["within a row", "across lanes", "across rows"]


class Pass(NamedTuple):
    """A loop over the short dimensions of one row."""

    shape: Shape
    statements: list[Statement]


class Chunks(NamedTuple):
    """How threads divide a dimension of the rows. The last piece takes what is left over.

    The pieces do not depend on the number of threads, so neither does the result.
    """

    dim: int
    size: int
    number: int


class LoopSchedule(NamedTuple):
    """A loop over ``rows``, ``lanes`` at a time, around some passes.

    Attributes:
        width: The bytes of a lane.
        arrays: The values that a row keeps between passes, and how many numbers each has there.
        stored: The values that are needed in memory.
        is_tiled: Whether sums in float32 are added to a double now and then.
        in_place: Whether a value is read and written, so that no lane may be run twice.
        staged: The work from one slow function to the next is done for so many vectors in turn.
            The processor then overlaps them, where one vector's would wait for each other.
        is_hot: Whether it has enough work to be worth a longer compile.
    """

    rows: Shape
    lanes: int
    width: int
    passes: list[Pass]
    arrays: dict[Value, int]
    stored: Container[Value]
    is_tiled: bool
    in_place: bool
    staged: int
    is_hot: bool
    work: int
    chunks: Chunks | None


def schedules(
    units: Sequence[Kernel | Node], shared: Collection[Value], vector_bytes: int
) -> Iterator[LoopSchedule | Node]:
    """``shared`` are the inputs and outputs."""
    stored = set(shared)
    for unit in units:
        if isinstance(unit, Node):
            stored.update(window.value for window in unit.operands)
        else:
            own = {s.target.value for s in unit.statements if not s.is_sequential}
            operands = (window.value for s in unit.statements for window in s.operands)
            stored.update(value for value in operands if value not in own)
    for unit in units:
        yield unit if isinstance(unit, Node) else _schedule(unit, stored, vector_bytes)


def reduction_of(statement: Statement) -> Reduction:
    strides = statement.target.strides[statement.inner :]
    return "within a row" if all(strides) else "across rows" if strides[-1] else "across lanes"


def _schedule(kernel: Kernel, stored: Container[Value], vector_bytes: int) -> LoopSchedule:
    rows, statements = kernel.rows, kernel.statements
    passes, arrays = _passes(statements, math.prod(rows))
    if not rows or statements[0].is_sequential:
        work = sum(statement.target.size for statement in statements)
        return LoopSchedule(
            rows, 1, 0, passes, arrays, stored, False, False, 1, work >= _HOT, work, None
        )
    width = max(4, *(statement.expression.width for statement in statements))
    is_vector = rows[-1] >= SHORTEST_VECTOR and all(
        s.expression.has_vector_form for s in statements
    )
    work = sum(s.target.size * (1 + s.expression.cost) for s in statements)
    is_slow = any(s.expression.is_slow for s in statements)
    read: set[Value] = set()
    in_place = False
    for statement in statements:
        read.update(window.value for window in statement.reads.values())
        in_place |= statement.target.value in read
    return LoopSchedule(
        rows,
        vector_bytes // width if is_vector else 1,
        width,
        passes,
        arrays,
        stored,
        any(s.expression.dtype is torch.float32 is not s.target.value.dtype for s in statements),
        in_place,
        _STAGED if is_vector and is_slow and work >= _HOT else 1,
        work >= _HOT,
        work,
        _chunks(rows, statements, work),
    )


def _passes(statements: Sequence[Statement], rows: int) -> tuple[list[Pass], dict[Value, int]]:
    """Each statement joins the first pass of its shape by which its operands are ready."""
    passes: list[Pass] = []
    by_shape: dict[Shape, list[int]] = {}
    made: dict[Value, tuple[int, Statement]] = {}
    reads: dict[Value, list[tuple[int, Window]]] = {}
    arrays: dict[Value, int] = {}
    for statement in statements:
        shape, target, earliest = statement.target.shape[: statement.inner], statement.target, 0
        local = [(w, *made[w.value]) for w in statement.reads.values() if w.value in made]
        for window, index, maker in local:
            is_ready = not maker.combine and (window == maker.target or not maker.inner)
            earliest = max(earliest, index + (not is_ready))
        for index, window in reads.get(target.value, ()):
            earliest = max(earliest, index + (window != target and bool(shape or window.shape)))
        alike = by_shape.setdefault(shape, [])
        if not alike or alike[-1] < earliest:
            alike.append(len(passes))
            passes.append(Pass(shape, []))
        place = alike[bisect_left(alike, earliest)]
        passes[place].statements.append(statement)
        for window, index, maker in local:
            if maker.inner and index != place:
                arrays[window.value] = window.value.size // rows
        for window in statement.reads.values():
            if window.value not in made:
                reads.setdefault(window.value, []).append((place, window))
        made[target.value] = place, statement
        if (
            statement.combine
            and statement.kind == "fill"
            and reduction_of(statement) == "within a row"
        ):
            arrays[target.value] = target.value.size // rows
    return passes, arrays


def _chunks(rows: Shape, statements: Sequence[Statement], work: int) -> Chunks | None:
    last = len(rows) - 1
    dim = max(
        range(len(rows)),
        key=lambda d: min(rows[d] // (_LONG_ROW if d == last else 1), _MOST_CHUNKS),
    )
    # Each chunk has its own copy of a total that runs across chunks.
    totals = (s.target for s in statements if s.combine and not s.target.strides[s.inner + dim])
    copied = sum(target.value.size for target in totals)
    number = min(_MOST_CHUNKS, work // _CHUNK, work // (64 * copied or 1))
    unit = _LONG_ROW if dim == last else 1
    size = max(1, rows[dim] // (max(number, 1) * unit)) * unit
    return Chunks(dim, size, rows[dim] // size) if rows[dim] // size > 1 and number > 1 else None
