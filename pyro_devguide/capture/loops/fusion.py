"""Groups statements into kernels, and puts those in order.

Each kernel has a level, and reads from memory only what lower levels have written. Its statements
share their rows, and one can use what another has computed for the same row, which then needs no
memory. Small statements have no rows at all, so any of them can share a kernel.

Small kernels go to the lowest level that they can, which makes for few of them. Large ones keep
the order of the tape, so that they hold no more memory at once than a replay does.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from pyro_devguide.capture.ir.stretches import cut
from pyro_devguide.capture.ir.tape import Node, Shape, Value, Window
from pyro_devguide.capture.loops.statements import Statement

_LARGE = 64  # Rows.
_GAP = 1 << 20  # Levels between large kernels, for small ones to fill.
_LONGEST = 256  # Statements. A longer kernel is cut, so that its repeating pieces share code.


@dataclass(eq=False, slots=True)
class Kernel:
    """Statements that one loop over ``rows`` runs."""

    rows: Shape
    level: int = 0
    statements: list[Statement] = field(default_factory=list)


def fuse(*phases: Sequence[Statement | Node]) -> list[Kernel | Node]:
    """Each phase runs after all those before it."""
    fusion = _Fusion()
    for steps in phases:
        fusion.begin_phase()
        for step in steps:
            fusion.add(step)
    ordered = (unit for _, unit in sorted(fusion.units, key=lambda pair: pair[0]))
    return [piece for unit in ordered for piece in _pieces(unit)]


class _Fusion:
    """The kernels formed so far, as statements are added in order."""

    def __init__(self) -> None:
        self.units: list[tuple[int, Kernel | Node]] = []
        self._floor = self._last_large = 0
        self._written: dict[Value, int] = {}  # The level at which each is complete.
        self._local: dict[Value, Kernel] = {}  # The values that their kernel has row by row.
        self._readers: dict[Value, list[tuple[Kernel, Window | None]]] = defaultdict(list)
        self._open: dict[tuple[Shape, int | None], Kernel] = {}

    def begin_phase(self) -> None:
        self._floor = max((level + 1 for level, _ in self.units), default=0)

    def add(self, step: Statement | Node) -> None:
        if isinstance(step, Node):
            level = self._next_large(max(map(self._after, step.operands), default=0))
            self.units.append((level, step))
        else:
            level = self._add_statement(step)
        for value in filter(None, step.outputs):
            self._written[value] = max(level, self._written.get(value, 0))

    def _add_statement(self, statement: Statement) -> int:
        target, rows, alone = statement.target, statement.rows, statement.is_sequential
        whole = [*statement.addressed.values(), *[target] * (statement.kind == "overwrite")]
        level = max([self._floor, *map(self._after, whole)])
        for window in statement.reads.values():
            maker = self._local.get(window.value)
            is_near = maker and maker.rows == rows and not alone and statement.stays_in_row(window)
            level = max(level, self._after(window) - bool(is_near))
        for kernel, read in self._readers.get(target.value, ()):  # Of an input that it changes.
            is_near = read is not None and kernel.rows == rows and (read == target or not rows)
            level = max(level, kernel.level + (not is_near))

        kernel = self._kernel(rows, level, alone)
        kernel.statements.append(statement)
        is_whole = math.prod(n for n, s in zip(*target[1:3], strict=True) if s) == target.value.size
        if statement.kind == "fill" and is_whole and statement.stays_in_row(target):
            self._local[target.value] = kernel
        else:
            self._local.pop(target.value, None)
        if self._floor:
            for window in statement.reads.values():
                self._readers[window.value].append((kernel, None if alone else window))
            for window in statement.addressed.values():
                self._readers[window.value].append((kernel, None))
        return kernel.level

    def _kernel(self, rows: Shape, level: int, alone: bool) -> Kernel:
        """There is one open kernel for some rows at each level, or if they are many, the latest."""
        is_large = math.prod(rows) >= _LARGE
        key = rows, None if is_large else level
        if not alone and key in self._open and self._open[key].level >= level:
            return self._open[key]
        kernel = Kernel(rows, self._next_large(level) if is_large else level)
        self.units.append((kernel.level, kernel))
        if not alone:
            self._open[key] = kernel
        return kernel

    def _after(self, window: Window) -> int:
        return self._written.get(window.value, -1) + 1

    def _next_large(self, level: int) -> int:
        self._last_large = max(level, self._floor, self._last_large) + _GAP
        return self._last_large


def _pieces(unit: Kernel | Node) -> Iterator[Kernel | Node]:
    if isinstance(unit, Node) or len(unit.statements) <= _LONGEST:
        yield unit
    else:
        for piece in cut([statement.expression.op for statement in unit.statements]):
            yield Kernel(unit.rows, unit.level, unit.statements[piece])
