"""Collects the statements that lowering rules ask for, and lays out their memory."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import torch

from pyro_devguide.capture.ir.tape import Node, Shape, Value, Window
from pyro_devguide.capture.loops.arrangement import LONG, SHORTEST_VECTOR, Arrangement, arrange
from pyro_devguide.capture.loops.expressions import REALS, Expression, Formula, cast, literal, node
from pyro_devguide.capture.loops.statements import CPU, Combine, Statement, fresh

Operand = Window | bool | int | float

KEPT_ELEMENTS = 1 << 18
"""Up to so many, data are copied to suit a loop, and cheap terms of them are kept."""

_LONGEST_FLOAT_SUM = 4096  # Terms. Longer sums are taken in double.
_FEW_ROWS = 16
_UNCONVERTED = ("condition", "mask", "position")
# Other numbers come from memory, so that the source does not depend on them.
_LITERALS = {repr(x) for x in (0, 1, -1, 2, True, False, 0.0, 0.5, 1.0, -1.0, 2.0)}
_REAL_LITERALS = _LITERALS | {"inf", "-inf", "nan"}
_SCALAR = Arrangement((), 0)


def identity(x: Expression) -> Expression:
    return x


class Writer:
    """Statements, and the nodes that are left to ATen, in an order that can be run.

    A formula gets its operands converted to ``dtype``, except those named ``condition``, ``mask``
    or ``position``.

    Attributes:
        varying: The values that do not follow from data alone.
    """

    def __init__(self, varying: Iterable[Value]) -> None:
        self.steps: list[Statement | Node] = []
        self.varying = set(varying)
        self.checks: list[Value] = []  # Targets of statements that can end a run.
        self.bounds: dict[Value, tuple[int, int]] = {}  # Of integers that were clamped.
        self.callees: dict[Value, Any] = {}  # What stands for each function that is called.
        # For some x and y, the two factors of exp(x - y), which are computed anyway.
        self.factors: dict[tuple[Window, Window], tuple[Window, Window]] = {}
        self._differences: dict[Window, tuple[Window, Window]] = {}
        self._numbers: dict[tuple, Window] = {}
        self._packed: dict[tuple, Window] = {}

    def map(
        self,
        formula: Formula,
        dtype: torch.dtype,
        result: torch.dtype | None = None,
        /,
        **operands: Operand,
    ) -> Window:
        """An elementwise result, computed once along a dimension that all operands repeat."""
        shape, expression, reads = self._applied(formula, dtype, operands)
        expression = cast(expression, result or dtype)
        if expression.op == "operand":
            return reads[expression.args[0]]
        given = [
            reads[each.args[0]]._replace(detached=False)
            for each in expression.args
            if isinstance(each, Expression) and each.op == "operand"
        ]
        pair = self._differences.get(given[0]) if expression.op == "exp" and given else None
        if pair in self.factors:
            first, second = self.factors[pair]
            return self.map(lambda x, y: x * y, dtype, x=first, y=second)
        window = self._computed(shape, expression, reads, {})
        if expression.op == "-" and len(given) == 2:
            self._differences[window] = given[0], given[1]
        return window

    def gather(self, starts: Window, offsets: Window) -> Window:
        """The elements that lie ``offsets`` past ``starts``."""
        shape, addressed = _broadcast({"table": starts, "offsets": offsets})
        return self._computed(shape, node("gather", starts.value.dtype, *addressed), {}, addressed)

    def reduce(
        self,
        combine: Combine,
        dims: Collection[int],
        formula: Formula,
        dtype: torch.dtype,
        /,
        **operands: Operand,
    ) -> Window:
        """Reduce an elementwise result over ``dims``, which stay with size one."""
        shape, expression, reads = self._applied(formula, dtype, operands)
        if (terms := math.prod(shape[d] for d in dims)) == 1:
            return self.map(formula, dtype, **operands)
        how = self._arranged(shape, reads, (), dims)
        is_long = combine == "+" and dtype is torch.float32 and terms > _LONGEST_FLOAT_SUM
        kept = tuple(1 if d in dims else n for d, n in enumerate(shape))
        target = fresh(kept, torch.float64 if is_long else dtype, how.order)
        # Along the vector dimension, short stretches are first added up in float32.
        is_across_lanes = bool(how.order) and how.order[-1] in dims
        expression = cast(cast(expression, dtype), dtype if is_across_lanes else target.value.dtype)
        self._add(Statement(expression, target, reads, combine=combine), shape, how)
        return self.converted(target, dtype)

    def converted(self, window: Window, dtype: torch.dtype) -> Window:
        return window if window.value.dtype is dtype else self.map(identity, dtype, x=window)

    def room(self, shape: Shape, dtype: torch.dtype) -> Window:
        """New memory for statements to fill by parts, with a long dimension last."""
        is_narrow = bool(shape) and shape[-1] < SHORTEST_VECTOR and max(shape) >= LONG
        return fresh(shape, dtype, (shape.index(max(shape)),) * is_narrow)

    def store(self, target: Window, source: Operand, overwrites: bool = False) -> Window:
        """Fill ``target``, which no other statement fills unless this one ``overwrites`` it."""
        _, expression, reads = self._applied(identity, target.value.dtype, {"x": source})
        reads = {name: window.expand(target.shape) for name, window in reads.items()}
        how = self._arranged(target.shape, reads, [target], packs=False)
        kind: Any = "overwrite" if overwrites else "fill"
        self._add(Statement(expression, target, reads, kind=kind), target.shape, how)
        return target

    def update(
        self, out: Window, combine: Combine | None, source: Operand, position: Window | None = None
    ) -> None:
        """Change ``out`` point after point, at an offset of ``position`` if that is given."""
        _, expression, reads = self._applied(identity, out.value.dtype, {"x": source})
        shape, reads = _broadcast(
            {"out": out, **reads, **({"position": position} if position else {})}
        )
        out, order = reads.pop("out"), tuple(range(len(shape)))
        # A scatter takes a few rows in turns: within one, each sum would wait for the last.
        is_shared = position and len(shape) == 2 and not reads["position"].strides[0]
        order = order[::-1] if is_shared and shape[0] <= _FEW_ROWS and out.strides[0] else order
        statement = Statement(expression, out, reads, {"out": out}, combine, "update")
        self._add(statement, shape, Arrangement(order, 0))

    def call(self, routine: str, out: Window, *arguments: Window | int) -> None:
        """At each point, call a C routine on addresses and integers. It writes to the first."""
        named = {str(i): each for i, each in enumerate((out, *arguments))}
        shape, windows = _broadcast({k: x for k, x in named.items() if isinstance(x, Window)})
        given = (name if name in windows else each for name, each in named.items())
        statement = Statement(
            node("routine", torch.bool, routine, *given), windows["0"], {}, windows
        )
        statement.kind = "require"
        self._add(statement, shape, Arrangement(tuple(range(len(shape))), 0))

    def require(self, formula: Formula, dtype: torch.dtype, /, **operands: Operand) -> None:
        """End the run, before it has changed anything, unless ``formula`` holds everywhere."""
        flags = self.map(formula, dtype, torch.bool, **operands)
        held = self.reduce("&", range(len(flags.shape)), identity, torch.bool, x=flags)
        held, token = held._replace(shape=(), strides=()), fresh((), torch.bool)
        condition = node("operand", torch.bool, "x")
        self._add(Statement(condition, token, {"x": held}, kind="require"), (), _SCALAR)
        self.checks.append(token.value)

    def _applied(
        self, formula: Formula, dtype: torch.dtype, operands: Mapping[str, Operand]
    ) -> tuple[Shape, Expression, dict[str, Window]]:
        """The operands' common shape, the formula's expression, and what that reads."""
        given = {
            k: x if isinstance(x, Window) else self._number(x, dtype) for k, x in operands.items()
        }
        shape, windows = _broadcast(given)
        terms, reads = {}, {}
        for name, window in windows.items():
            value = window.value
            wanted = value.dtype if name in _UNCONVERTED else dtype
            if value.constant is not None and not value.shape:
                number = value.constant.item()
                if repr(number) in (_REAL_LITERALS if wanted in REALS else _LITERALS) and (
                    wanted in REALS or number in (0, 1) or wanted is value.dtype
                ):
                    terms[name] = literal(number, wanted)
                    continue
            terms[name], reads[name] = cast(node("operand", value.dtype, name), wanted), window
        return shape, formula(**terms), reads

    def _number(self, number: Any, dtype: torch.dtype) -> Window:
        if (key := (repr(number), dtype)) not in self._numbers:
            wide = torch.float64 if isinstance(number, float) else torch.int64
            tensor = torch.tensor(number, dtype=wide, device=CPU).to(dtype)  # It wraps, as in ATen.
            self._numbers[key] = Value((), dtype, CPU, constant=tensor).whole()
        return self._numbers[key]

    def _computed(
        self,
        shape: Shape,
        expression: Expression,
        reads: dict[str, Window],
        addressed: dict[str, Window],
    ) -> Window:
        compact = _compact(shape, [*reads.values(), *addressed.values()])
        how = self._arranged(compact, reads, list(addressed.values())[::-1])
        target = fresh(compact, expression.dtype, how.order)
        self._add(Statement(expression, target, reads, addressed), compact, how)
        return target if compact == shape else target.expand(shape)

    def _arranged(
        self,
        shape: Shape,
        reads: dict[str, Window],
        others: Iterable[Window],
        reduced: Collection[int] = (),
        packs: bool = True,
    ) -> Arrangement:
        """Choose an order. Reads that it would scatter are replaced by copies, where that pays."""
        if not shape:
            return _SCALAR
        points = math.prod(shape)
        movable = [
            n
            for n, w in reads.items()
            if packs and points >= LONG and self._is_worth_packing(w, points)
        ]
        layouts = [w.strides for w in (*others, *(w for n, w in reads.items() if n not in movable))]
        how = arrange(shape, layouts, reduced)
        if how.merged > 1 and movable:
            how = arrange(shape, [*layouts, *(reads[name].strides for name in movable)], reduced)
        for name in movable if how.inner < len(how.order) and how.merged == 1 else ():
            if (window := reads[name]).strides[how.order[-1]] not in (0, 1):
                compact = window._replace(shape=_compact(shape, [window]))
                if (key := (compact, how.order)) not in self._packed:
                    copy = fresh(compact.shape, window.value.dtype, how.order)
                    self._packed[key] = self.store(copy, compact)
                reads[name] = self._packed[key].expand(shape)
        return how

    def _is_worth_packing(self, window: Window, points: int) -> bool:
        """It is copied once for all runs if it is data, or else read again and again in each."""
        if window.value not in self.varying:
            return bool(window.value.shape) and window.value.size <= KEPT_ELEMENTS
        return 16 * math.prod(_compact(window.shape, [window])) <= points

    def _add(self, statement: Statement, shape: Shape, how: Arrangement) -> None:
        if 0 in shape:
            return
        if shape:
            dims = [d for d in how.order if shape[d] > 1]
            box = [shape[d] for d in dims]
            if how.merged > 1:
                box[-how.merged :] = [math.prod(box[-how.merged :])]
                del dims[-how.merged : -1]

            def arranged(w: Window) -> Window:
                return Window(
                    w.value, tuple(box), tuple(w.strides[d] for d in dims), w.offset, False
                )

            statement.target, statement.inner = arranged(statement.target.expand(shape)), how.inner
            statement.reads = {k: arranged(w) for k, w in statement.reads.items()}
            statement.addressed = {k: arranged(w) for k, w in statement.addressed.items()}
        if any(window.value in self.varying for window in statement.operands):
            self.varying.add(statement.target.value)
        self.steps.append(statement)


def _broadcast(windows: dict[str, Window]) -> tuple[Shape, dict[str, Window]]:
    shapes = {window.shape for window in windows.values()}
    if len(shapes) == 1:
        return shapes.pop(), windows
    rank = max(map(len, shapes))
    sizes = zip(*((1,) * (rank - len(each)) + each for each in shapes), strict=True)
    shape = tuple(min(each) and max(each) for each in sizes)
    return shape, {name: window.expand(shape) for name, window in windows.items()}


def _compact(shape: Shape, windows: Collection[Window]) -> Shape:
    """Without the repeats that all the windows share."""
    return tuple(
        n if any(w.strides[d] for w in windows) else min(n, 1) for d, n in enumerate(shape)
    )
