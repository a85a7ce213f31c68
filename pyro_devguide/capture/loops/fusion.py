"""Groups statements into kernels, and puts those in order.

Each kernel has a level, and reads from memory only what lower levels have written. Within a
kernel, a statement can use another's result at the same point, which then needs no memory.

Small statements go to the lowest level that they can, which makes for few kernels. Large ones
keep the order of the tape, so that they hold no more memory at once than a replay does.
"""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import pairwise

from pyro_devguide.capture.ir.stretches import cut
from pyro_devguide.capture.ir.tape import Node, Shape, Value, Window
from pyro_devguide.capture.loops.lowering import Lowered, Step
from pyro_devguide.capture.loops.pointwise import SCALAR_ONLY
from pyro_devguide.capture.loops.statements import Statement, runs

SHORTEST_VECTOR_LOOP = 8  # Points.
_LARGE = 1024  # Points.
_GAP = 1 << 20  # Levels between large kernels, for small ones to fill.
_LONGEST = 256  # Statements. A longer kernel is cut, so that its repeating pieces share code.
# A compiler merges sin and cos into a call with no vector form. The gamma functions are long, and
# in loops of their own they are compiled once.
_BEST_ALONE = re.compile(r"\b(sin|cos|dg_lgamma|dg_digamma)\$")


@dataclass(eq=False, slots=True)
class Kernel:
    """Statements that one loop nest runs. ``spans`` count the points inside each of its loops."""

    spans: frozenset[int]
    level: int = 0
    statements: list[Statement] = field(default_factory=list)

    @property
    def shape(self) -> Shape:
        return tuple(a // b for a, b in pairwise(sorted(self.spans, reverse=True)))

    def admits(self, spans: frozenset[int]) -> bool:
        """Whether some nest of loops serves both."""
        return spans <= self.spans or all(
            b % a == 0 for a, b in pairwise(sorted(spans | self.spans))
        )


def fuse(lowered: Lowered) -> list[Kernel | Node]:
    fusion = _Fusion()
    for step in lowered.steps:
        fusion.add(step)
    fusion.barrier()
    for step in lowered.writes:
        fusion.add(step)
    ordered = (unit for _, unit in sorted(fusion.units, key=lambda pair: pair[0]))
    return [piece for unit in ordered for piece in _pieces(unit)]


def path(window: Window) -> tuple:
    """Equal for two windows that visit the same elements in the same order."""
    return window.value, window.offset, window.shape and runs(window)


class _Fusion:
    def __init__(self) -> None:
        self.units: list[tuple[int, Kernel | Node]] = []
        self._floor = self._last_large = 0
        self._written: dict[Value, int] = {}  # The level at which each is complete.
        self._computed: dict[tuple, Kernel] = {}  # By the path of a result that others can use.
        self._readers: dict[Value, list[tuple[Kernel, tuple | None]]] = defaultdict(list)
        self._open: dict[tuple[int, int | None], list[Kernel]] = defaultdict(list)

    def barrier(self) -> None:
        """What is added from now on runs after all that is there."""
        self._floor = 1 + max((level for level, _ in self.units), default=0)

    def add(self, step: Step) -> None:
        if isinstance(step, Node):
            level = self._next_large(max(map(self._after, step.operands), default=0))
            self.units.append((level, step))
        else:
            level = self._add_statement(step)
        for value in filter(None, step.outputs):
            self._written[value] = max(level, self._written.get(value, 0))

    def _add_statement(self, statement: Statement) -> int:
        size, target = statement.target.size, path(statement.target)
        alone = statement.effect or (size >= SHORTEST_VECTOR_LOOP and _runs_alone(statement))
        level = max(map(self._after, statement.addressed.values()), default=self._floor)
        paths = [path(window) for window in statement.reads.values()]
        partners = []  # Kernels that it must join or follow.
        for window, read in zip(statement.reads.values(), paths, strict=True):
            if not alone and read in self._computed:
                partners.append(self._computed[read])
            else:
                level = max(level, self._after(window))
        for kernel, earlier in self._readers.get(statement.target.value, ()):  # Of an input.
            if earlier == target:
                partners.append(kernel)
            else:
                level = max(level, kernel.level + 1)

        level = max([level, self._floor, *(kernel.level for kernel in partners)])
        kernel = self._kernel(size, _spans(statement), level, partners, alone)
        kernel.statements.append(statement)
        if not (alone or statement.combine) and size == statement.target.value.size:
            self._computed[target] = kernel
        elif statement.effect:  # It changes what an earlier statement has filled.
            self._computed.pop(path(statement.target.value.whole()), None)
        if self._floor:
            for window, read in zip(statement.reads.values(), paths, strict=True):
                self._readers[window.value].append((kernel, None if alone else read))
            for window in statement.addressed.values():
                self._readers[window.value].append((kernel, None))
        return kernel.level

    def _kernel(
        self, size: int, spans: frozenset[int], level: int, partners: list[Kernel], alone: bool
    ) -> Kernel:
        candidates = list({kernel for kernel in partners if kernel.level == level})
        if candidates and not (len(candidates) == 1 and candidates[0].admits(spans)):
            candidates, level = [], level + 1
        peers = self._open[size, level if size < _LARGE else None]
        if not (candidates or alone):  # A stranger is not worth dividing a loop for.
            candidates = [k for k in peers[:-5:-1] if spans <= k.spans or spans >= k.spans]
        for kernel in candidates:
            if kernel.level >= level and kernel.admits(spans):
                kernel.spans |= spans
                return kernel
        kernel = Kernel(spans, level if size < _LARGE else self._next_large(level))
        self.units.append((kernel.level, kernel))
        if not alone:
            peers.append(kernel)
        return kernel

    def _after(self, window: Window) -> int:
        return self._written.get(window.value, -1) + 1

    def _next_large(self, level: int) -> int:
        self._last_large = max(level, self._floor, self._last_large) + _GAP
        return self._last_large


def _runs_alone(statement: Statement) -> bool:
    """Whether it would slow the rest of a loop, as a gather can by having no vector form."""
    formula = statement.formula
    return bool(
        statement.addressed
        or ("$" in formula and (SCALAR_ONLY.search(formula) or _BEST_ALONE.search(formula)))
    )


def _spans(statement: Statement) -> frozenset[int]:
    """A loop ends wherever the elements of some operand are not evenly spaced."""
    shape = statement.target.shape
    spans = {1, math.prod(shape)}
    for d in range(1, len(shape)):
        windows = (statement.target, *statement.operands)
        if any(w.strides[d - 1] != shape[d] * w.strides[d] for w in windows):
            spans.add(math.prod(shape[d:]))
    return frozenset(spans)


def _pieces(unit: Kernel | Node) -> Iterator[Kernel | Node]:
    if isinstance(unit, Node) or len(unit.statements) <= _LONGEST:
        yield unit
    else:
        for piece in cut([statement.formula for statement in unit.statements]):
            yield Kernel(unit.spans, unit.level, unit.statements[piece])
