"""Array statements: one C expression, evaluated at every point of a box."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

import torch

from pyro_devguide.capture.ir.tape import Node, Shape, Value, Window, row_major

CPU = torch.device("cpu")
REALS = (torch.float32, torch.float64)
C_TYPES = {
    torch.float32: "float",
    torch.float64: "double",
    torch.int64: "int64",
    torch.int32: "int",
    torch.int16: "short",
    torch.int8: "int8",
    torch.uint8: "byte",
    torch.bool: "byte",
}

POSITION = Value((), torch.int64, CPU)
"""Needs no memory: each of its elements is its own offset."""

Combine = Literal["+", "*", "&", "|", "max", "min"]
Operand = Window | bool | int | float

_WORTH_PACKING_FOR = 1024  # Points.
_LONGEST_FLOAT_SUM = 4096  # Terms. Longer sums are taken in double.


@dataclass(eq=False, slots=True)
class Statement:
    """``target = formula(reads)``, where all windows have one shape.

    In ``formula``, ``{name}`` is an operand and ``$`` is C's suffix for ``dtype``. Operands are
    converted to ``dtype``, except those named ``condition``, ``mask`` or ``position``. Of those
    that are ``addressed``, the formula gets the address, and may read anywhere in the value.

    With ``combine``, results that fall on one element of the target are reduced. An ``effect``
    is a whole C statement, which changes what is at the address ``{out}``.
    """

    formula: str
    dtype: torch.dtype
    target: Window
    reads: Mapping[str, Window]
    addressed: Mapping[str, Window] = field(default_factory=dict)
    combine: Combine | None = None
    effect: bool = False

    @property
    def operands(self) -> list[Window]:
        return [*self.reads.values(), *self.addressed.values()]

    @property
    def outputs(self) -> tuple[Value]:
        return (self.target.value,)


class Writer:
    """Collects statements, and the nodes that are left to ATen, in an order that can be run."""

    def __init__(self) -> None:
        self.steps: list[Statement | Node] = []
        self.checks: list[Value] = []  # Targets of statements that can end a run.
        self.bounds: dict[Value, tuple[int, int]] = {}  # Of integers that were clamped.
        self._orders: dict[Shape, Shape] = {}
        self._numbers: dict[tuple, Window] = {}

    def number(self, number: Any, dtype: torch.dtype) -> Window:
        if dtype not in REALS:  # C narrows it, as ATen does.
            dtype = torch.float64 if isinstance(number, float) else torch.int64
        key = repr(number), dtype
        if key not in self._numbers:
            tensor = torch.tensor(number, dtype=dtype, device=CPU)
            self._numbers[key] = Value((), dtype, CPU, constant=tensor).whole()
        return self._numbers[key]

    def map(
        self,
        formula: str,
        dtype: torch.dtype,
        result: torch.dtype | None = None,
        addressed: Mapping[str, Window] | None = None,
        /,
        **operands: Operand,
    ) -> Window:
        """An elementwise result, computed once along a dimension that all operands repeat."""
        shape, reads, tables = self._broadcast(dtype, operands, addressed)
        windows = [*reads.values(), *tables.values()]
        compact = tuple(n if any(w.strides[d] for w in windows) else 1 for d, n in enumerate(shape))
        if (points := math.prod(compact)) >= _WORTH_PACKING_FOR:
            reads = {name: self._packed(window, points) for name, window in reads.items()}
        order = self._order(shape, windows)
        target = fresh(compact, result or dtype, order)
        self._add(Statement(formula, dtype, target, reads, tables), compact, order)
        return target if compact == shape else target.expand(shape)

    def reduce(
        self,
        combine: Combine,
        dims: Collection[int],
        formula: str,
        dtype: torch.dtype,
        /,
        **operands: Operand,
    ) -> Window:
        """Reduce an elementwise result over ``dims``, which stay with size one."""
        shape, reads, _ = self._broadcast(dtype, operands)
        terms = math.prod(shape[d] for d in dims)
        if terms == 1:
            return self.map(formula, dtype, **reads)
        widened = combine == "+" and dtype is torch.float32 and terms > _LONGEST_FLOAT_SUM
        order = self._order(shape, reads.values())
        kept = tuple(1 if d in dims else n for d, n in enumerate(shape))
        target = fresh(kept, torch.float64 if widened else dtype, order)
        self._add(Statement(formula, dtype, target, reads, combine=combine), shape, order)
        return self.converted(target, dtype)

    def converted(self, window: Window, dtype: torch.dtype) -> Window:
        return window if window.value.dtype is dtype else self.map("{x}", dtype, x=window)

    def store(self, target: Window, source: Operand) -> Window:
        """Fill ``target``, which no other statement fills."""
        dtype = target.value.dtype
        reads = self._broadcast(dtype, {"x": source})[1]
        reads = {"x": reads["x"].expand(target.shape)}
        order = self._order(target.shape, [target])
        self._add(Statement("{x}", dtype, target, reads), target.shape, order)
        return target

    def effect(
        self,
        formula: str,
        out: Window,
        addressed: Mapping[str, Window] | None = None,
        /,
        **operands: Operand,
    ) -> None:
        """Run a C statement at each point in turn, after all that has written to ``out``."""
        dtype = out.value.dtype
        shape, reads, tables = self._broadcast(dtype, operands, {"out": out, **(addressed or {})})
        statement = Statement(formula, dtype, out, reads, tables, effect=True)
        self._add(statement, shape, tuple(range(len(shape))))

    def require(self, formula: str, dtype: torch.dtype, /, **operands: Operand) -> None:
        """End the run, before it has changed anything, unless ``formula`` holds everywhere."""
        flags = self.map(formula, dtype, torch.bool, **operands)
        held = self.reduce("&", range(len(flags.shape)), "{x}", torch.bool, x=flags)
        self.effect("if (!{condition}) return 0", held, condition=held)
        self.checks.append(held.value)

    def _broadcast(
        self,
        dtype: torch.dtype,
        operands: Mapping[str, Operand],
        addressed: Mapping[str, Window] | None = None,
    ) -> tuple[Shape, dict[str, Window], dict[str, Window]]:
        reads = {
            k: x if isinstance(x, Window) else self.number(x, dtype) for k, x in operands.items()
        }
        tables = dict(addressed or {})
        shapes = {w.shape for w in (*reads.values(), *tables.values())}
        if len(shapes) == 1:
            return shapes.pop(), reads, tables
        rank = max(map(len, shapes))
        shape = tuple(map(max, zip(*((1,) * (rank - len(s)) + s for s in shapes), strict=True)))
        reads, tables = ({k: w.expand(shape) for k, w in d.items()} for d in (reads, tables))
        return shape, reads, tables

    def _packed(self, window: Window, points: int) -> Window:
        """A scattered operand that a long loop reads again and again is copied together first."""
        steps = [(n, abs(s)) for n, s in zip(window.shape, window.strides, strict=True) if s]
        scattered = steps and min(stride for _, stride in steps) > 1
        if scattered and 16 * math.prod(n for n, _ in steps) <= points:
            return self.map("{x}", window.value.dtype, x=window)
        return window

    def _order(self, shape: Shape, windows: Iterable[Window]) -> Shape:
        """How the first operand that repeats nothing lies in memory, outermost dimension first.

        If all repeat something, the last order for this shape is the likeliest to fuse.
        """
        dims = range(len(shape))
        for strides in (window.strides for window in windows) if len(shape) > 1 else ():
            if all(stride or size == 1 for size, stride in zip(shape, strides, strict=True)):
                self._orders[shape] = tuple(
                    sorted(dims, key=[-abs(s) for s in strides].__getitem__)
                )
                break
        return self._orders.get(shape, tuple(dims))

    def _add(self, statement: Statement, shape: Shape, order: Shape) -> None:
        """Give all windows ``shape``, with the dimensions in ``order`` and none of size one."""
        if 0 in shape:
            return
        if shape:
            dims = [d for d in order if shape[d] > 1]
            box = tuple(shape[d] for d in dims)

            def arranged(w: Window) -> Window:
                return Window(w.value, box, tuple(w.strides[d] for d in dims), w.offset, False)

            statement.target = arranged(statement.target.expand(shape))
            statement.reads = {k: arranged(w) for k, w in statement.reads.items()}
            statement.addressed = {k: arranged(w) for k, w in statement.addressed.items()}
        self.steps.append(statement)


def fresh(shape: Shape, dtype: torch.dtype, order: Shape | None = None) -> Window:
    """New memory, with the dimensions laid out in ``order``, outermost first."""
    if order is None or len(shape) < 2:
        return Value(shape, dtype, CPU).whole()
    memory = Value(tuple(shape[d] for d in order), dtype, CPU).whole()
    return memory.permute(tuple(map(order.index, range(len(shape)))))


def positions(shape: Shape, dim: int) -> Window:
    """Each element's index along ``dim``."""
    strides = tuple(int(d == dim and n > 1) for d, n in enumerate(shape))
    return Window(POSITION, shape, strides, 0, False)


def runs(window: Window) -> tuple[tuple[int, int], ...]:
    """Sizes and strides, with adjoining dimensions merged. Equal runs visit memory alike."""
    merged: list[tuple[int, int]] = []
    for size, stride in zip(window.shape, window.strides, strict=True):
        if size > 1:
            outer = merged.pop()[0] if merged and merged[-1][1] == size * stride else 1
            merged.append((outer * size, stride))
    return tuple(merged)


def seen_through(window: Window, contents: Window) -> Window | None:
    """``window`` as a view of what its value is a copy of; None if strides cannot express it."""
    blocks = runs(contents)
    if not blocks or (len(blocks) == 1 and blocks[0][1] == 1):
        return Window(contents.value, *window[1:3], contents.offset + window.offset, False)
    sizes = tuple(size for size, _ in blocks)
    strides, offset, left = [0] * len(window.shape), contents.offset, window.offset
    placed = [not stride for stride in window.strides]
    for (size, step), unit in zip(blocks, row_major(sizes), strict=True):
        last, left = divmod(left, unit)
        offset += last * step
        for d, (n, stride) in enumerate(zip(window.shape, window.strides, strict=True)):
            if not placed[d] and stride % unit == 0:
                placed[d], strides[d] = True, stride // unit * step
                last += (n - 1) * (stride // unit)
        if last >= size:
            return None
    return Window(contents.value, window.shape, tuple(strides), offset, False)
