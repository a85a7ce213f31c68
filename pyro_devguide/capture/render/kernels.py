"""Prints a scheduled kernel as a C function.

The text holds formulas of ours and small integers. Addresses, sizes, strides and all but the
commonest numbers come from a table at run time. So data of another length use the same text, and
no name or text of the user's can reach the compiler.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from pyro_devguide.capture.ir.tape import Shape, Value, Window, row_major
from pyro_devguide.capture.loops.expressions import SLOW_FUNCTIONS, Expression
from pyro_devguide.capture.loops.schedule import LoopSchedule, Pass, reduction_of
from pyro_devguide.capture.loops.statements import CPU, POSITION, Statement
from pyro_devguide.capture.render.operands import KernelOperands, sum_of
from pyro_devguide.capture.render.terms import SCALAR, Dialect

_UNROLLED, _LONGEST_STAGED = 4, 64  # Turns of a pass.
_TILE = 1024  # Points, of which each lane adds up its share in float32.


_Home = tuple[list[str], torch.dtype, bool]
"""The latest stage to have a value, its dtype, and whether it lasts for a row or for a pass."""


class Function(NamedTuple):
    """C text, with ``@`` for its name. It takes the ``addresses``, and then the ``integers``."""

    text: str
    addresses: list[tuple[Value, int]]
    integers: list[int]
    dialect: Dialect
    work: int
    threaded: bool


def render(schedule: LoopSchedule) -> Function:
    return _Printer(schedule).function()


class _Printer:
    """Collects the lines of one function. Loops over rows count ``i0``, ...; passes ``k0``, ...."""

    def __init__(self, schedule: LoopSchedule) -> None:
        self._schedule = schedule
        self._c = Dialect(schedule.lanes, schedule.width, schedule.is_hot)
        self._rows, self._last = schedule.rows, f"i{len(schedule.rows) - 1}"
        self._table = KernelOperands(schedule.lanes)
        self._first: list[str] = []  # These run once, before and after all the chunks.
        self._final: list[str] = []
        self._outside: list[list[str]] = [[] for _ in schedule.rows]  # Before each loop.
        self._totals: list[str] = []  # Before the last loop, and after it.
        self._flushes: list[str] = []
        self._row: list[str] = []  # Those of the current stage.
        self._stages = [self._row]
        self._carried: list[str] = []  # The arrays that outlive a stage.
        self._homes: dict[str, _Home] = {}
        self._has_called = False
        self._negated: dict[str, str] = {}
        self._lines = self._row  # Those of the current pass.
        self._row_names: dict[object, str] = {}
        self._names = self._row_names
        self._arrays: dict[Value, str] = {}
        self._count = 0

    def function(self) -> Function:
        schedule = self._schedule
        for value, length in schedule.arrays.items():
            self._arrays[value] = self._array(value.dtype, f"[{length}]")
        for each in schedule.passes:
            self._pass(each)
        body, chunk = [*self._first, *self._nest()], []
        if chunks := schedule.chunks:
            size, number, extent = map(self._table.parameter, (*chunks[1:], self._rows[chunks.dim]))
            end = f"chunk + 1 < {number} ? start + {size} : {extent}"
            chunk = [f"i64 start = chunk * {size}, end = {end};", *body[len(self._first) :]]
            body = [*self._first, f"dg_spread(@_chunk, a, {number}, frame);", *self._final]
        head = self._table.declarations()
        lines = ["static void @_chunk(void **a, i64 chunk) {", *head, *chunk, "}"] if chunk else []
        lines += [
            f"{'DG_LIGHT ' * (not schedule.is_hot)}DG_KERNEL(@) {{",
            *head,
            *body,
            f"return a + {len(head)};",
            "}\n",
        ]
        operands = list(self._table.addresses), list(self._table.integers)
        return Function("\n".join(lines), *operands, self._c, schedule.work, bool(chunk))

    def _nest(self) -> list[str]:
        schedule, lines = self._schedule, []
        if not self._rows:
            return [*self._carried, *self._row]
        for d, size in enumerate(self._rows):
            is_split = schedule.chunks and schedule.chunks.dim == d
            start, end = ("start", "end") if is_split else ("0", self._table.integer(size))
            lines += self._outside[d]
            if d < len(self._rows) - 1:
                lines.append(f"for (i64 i{d} = {start}; i{d} < {end}; i{d}++) {{")
        if schedule.is_tiled:
            lines.append(f"for (i64 tile = {start}, stop; tile < {end}; tile = stop) {{")
            lines.append(f"stop = {end} - tile < {2 * _TILE} ? {end} : tile + {_TILE};")
            start, end = "tile", "stop"
        closing = ["}"] * (len(self._rows) - 1 + schedule.is_tiled)
        return [*lines, *self._totals, *self._last_loop(start, end), *self._flushes, *closing]

    def _last_loop(self, start: str, end: str) -> list[str]:
        i, lanes, flags = self._last, self._c.lanes, self._c.type(torch.bool)
        if lanes == 1:
            loop = f"for (i64 {i} = {start}; {i} < {end}; {i}++) {{"
            return [loop, *self._carried, *self._row, "}"]
        # The last vector is moved back to overlap the one before. Only its new lanes are live.
        place = [
            f"i64 {i} = next + {lanes} > {end} ? {end} - {lanes} : next;",
            f"{flags} live = *({flags}u *)(dg_live{8 * self._c.width} + 8 + {i} - next);",
        ]
        if (vectors := self._schedule.staged) == 1:
            loop = f"for (i64 next = {start}; next < {end}; next += {lanes}) {{"
            return [loop, *place, *self._carried, *self._row, "}"]
        lines = [f"for (i64 at = {start}; at < {end}; at += {vectors * lanes}) {{", *self._carried]
        loop = f"for (i64 u = 0, next = at; u < {vectors} && next < {end}; u++, next += {lanes}) {{"
        for stage in filter(None, self._stages):
            lines += [loop, *place, *stage, "}"]
        return [*lines, "}"]

    def _end_stage(self) -> None:
        """Go on in another loop, if this one has called a function whose result comes late."""
        if self._has_called and self._schedule.staged > 1:
            if self._lines is self._row:
                self._stages.append([])
                self._lines = self._row = self._stages[-1]
            elif _UNROLLED < math.prod(self._shape) <= _LONGEST_STAGED:
                self._pass_stages.append([])
                self._lines = self._pass_stages[-1]
            else:
                return  # The row's stage ends after the pass.
        self._has_called = False

    def _here(self, name: str) -> str:
        """Bring a value from an earlier stage into this one."""
        if name not in self._homes:
            return name
        stage, dtype, is_of_row = self._homes[name]
        if stage is not (current := self._row if is_of_row else self._lines):
            if is_of_row:
                place = self._array(dtype)
            else:
                array, steps = self._name("t"), enumerate(row_major(self._shape))
                self._row.append(f"{self._c.type(dtype)} {array}[{math.prod(self._shape)}];")
                place = f"{array}[{sum_of(f'k{d} * {stride}' for d, stride in steps if stride)}]"
            stage.append(f"{place} = {name};")
            current.append(f"{self._c.type(dtype)} {name} = {place};")
            self._homes[name] = current, dtype, is_of_row
        return name

    def _array(self, dtype: torch.dtype, shape: str = "") -> str:
        name, vectors = self._name("t"), self._schedule.staged
        self._carried.append(f"{self._c.type(dtype)} {name}[{vectors}]{shape};")
        return f"{name}[{'u' if vectors > 1 else 0}]"

    def _pass(self, each: Pass) -> None:
        self._lines, self._names = ([], {}) if each.shape else (self._row, self._row_names)
        self._shape, self._pass_stages = each.shape, [self._lines]
        self._after_pass: list[str] = []
        for statement in each.statements:
            self._statement(statement)
        if each.shape:
            is_unrolled = self._schedule.is_hot and math.prod(each.shape) <= _UNROLLED
            for stage in filter(None, self._pass_stages):
                self._row += [_loops(each.shape, is_unrolled) + "{", *stage, "}"]
        self._row += self._after_pass
        self._lines = self._row
        self._end_stage()

    def _statement(self, statement: Statement) -> None:
        target, combine = statement.target, statement.combine
        result = self._here(self._evaluate(statement.expression, statement))
        if statement.kind == "require":
            self._lines.append(f"if (!{result}) return 0;")
        elif statement.kind == "update":
            place = self._table.element(target, statement.inner)
            if position := statement.reads.get("position"):
                place = f"(&{place})[{self._load(position, statement.inner)}]"
            self._lines.append(f"{place} {combine or ''}= {result};")
        elif combine:
            self._reduce(statement, result)
        else:
            if target.value in self._schedule.stored:
                self._lines.append(self._store(target, statement.inner, result))
            if target.value in self._arrays:
                self._lines.append(f"{self._local(target, statement.inner)} = {result};")
            self._names[_key(target, statement.inner)] = result

    def _evaluate(self, expression: Expression, statement: Statement) -> str:
        op, args, dtype, inner = expression.op, expression.args, expression.dtype, statement.inner
        if op == "operand":
            return self._load(statement.reads[args[0]], inner)
        if op == "literal":
            return self._c.literal(args[0], dtype)
        if op == "routine":
            windows = statement.addressed
            given = (
                f"&{self._table.element(windows[x], 0)}" if x in windows else self._table.integer(x)
                for x in args[1:]
            )
            return f"dg_{args[0]}({', '.join(given)})"
        if op == "gather":
            starts, offsets = (
                self._table.elements(statement.addressed[name], inner) for name in args
            )
            text = self._c.assembled(
                [f"(&{a})[{b}]" for a, b in zip(starts, offsets, strict=True)], dtype
            )
            return self._known(text) or self._declare(text, text, dtype, self._lines, self._names)
        names = [self._evaluate(each, statement) for each in args]
        if op == "abs":  # So log_sigmoid(x) and log_sigmoid(-x) share all but their last step.
            names = [self._negated.get(names[0], names[0])]
        text = self._c.operation(expression, names)
        if name := self._known(text):
            return name
        for each in names:
            self._here(each)
        name = self._declare(text, text, dtype, self._lines, self._names)
        if op == "negative":
            self._negated[name] = names[0]
        self._has_called |= op in SLOW_FUNCTIONS
        self._end_stage()
        return name

    def _load(self, window: Window, inner: int) -> str:
        key, dtype, c = _key(window, inner), window.value.dtype, self._c
        if name := self._known(key):
            return name
        step = window.strides[-1] if self._rows else 0
        if window.value in self._arrays:
            text = self._local(window, inner)
        elif not step or c.lanes == 1:
            text = c.spread(self._table.element(window, inner), dtype)
        elif step == 1 and window.value is not POSITION:
            text = c.load(f"&{self._table.element(window, inner)}", dtype)
        else:
            text = c.assembled(self._table.elements(window, inner), dtype)
        if any(window.strides[:inner]) or window.value in self._arrays:
            return self._declare(key, text, dtype, self._lines, self._names)
        depth = max((d + 1 for d, stride in enumerate(window.strides[inner:]) if stride), default=0)
        lines = self._outside[depth] if depth < len(self._rows) else self._row
        return self._declare(key, text, dtype, lines, self._row_names)

    def _store(self, target: Window, inner: int, result: str, pointer: str | None = None) -> str:
        c, dtype = self._c, target.value.dtype
        places = self._table.elements(target, inner, pointer)
        if c.lanes > 1 and self._schedule.in_place:
            result = c.where("live", result, self._in_memory(target, places), dtype)
        if c.lanes > 1 and target.strides[-1] == 1 and dtype is not torch.bool:
            return f"{c.load(f'&{places[0]}', dtype)} = {result};"
        if c.lanes == 1:
            return f"{places[0]} = {result};"
        lanes = " ".join(f"{place} = {c.lane('all', i, dtype)};" for i, place in enumerate(places))
        return f"{{ {c.type(dtype)} all = {result}; {lanes} }}"

    def _in_memory(self, window: Window, places: Sequence[str]) -> str:
        if self._c.lanes > 1 and window.strides[-1] == 1:
            return self._c.load(f"&{places[0]}", window.value.dtype)
        return self._c.assembled(places, window.value.dtype)

    def _reduce(self, statement: Statement, term: str) -> None:
        c, target, inner, dtype = (
            self._c,
            statement.target,
            statement.inner,
            statement.expression.dtype,
        )
        combine, kind = statement.combine or "+", reduction_of(statement)
        nothing = c.identity(combine, dtype)
        kept = tuple(
            n if s else 1 for n, s in zip(target.shape[:inner], target.strides, strict=False)
        )
        if kind == "within a row":
            total = self._local(target, inner)
            self._row.append(f"{_loops(kept)}{total} = {nothing};")
            if target.value in self._schedule.stored:
                self._after_pass.append(_loops(kept) + self._store(target, inner, total))
            self._lines.append(f"{total} = {c.combined(combine, total, term, dtype)};")
            return
        if combine in "+*" and c.lanes > 1:
            term = c.where("live", term, nothing, dtype)
        pointer, is_revisited = self._home(statement, kind == "across rows")
        if kind == "across rows":
            total = self._in_memory(target, self._table.elements(target, inner, pointer))
            self._lines.append(
                self._store(target, inner, c.combined(combine, total, term, dtype), pointer)
            )
            return
        name = self._name("s")
        total = f"{name}[{sum_of(f'k{d} * {s}' for d, s in enumerate(row_major(kept)) if s)}]"
        self._totals.append(
            f"{c.type(dtype)} {name}[{math.prod(kept)}]; {_loops(kept)}{total} = {nothing};"
        )
        self._lines.append(f"{total} = {c.combined(combine, total, term, dtype)};")
        lanes, steps = [c.lane(total, i, dtype) for i in range(c.lanes)], list[str]()
        while len(lanes) > 1:
            pair = SCALAR.combined(combine, lanes[0], lanes[1], dtype)
            steps.append(f"{SCALAR.type(dtype)} h{len(steps)} = {pair};")
            lanes = [*lanes[2:], f"h{len(steps) - 1}"]
        place = self._table.element(target, inner, pointer)
        result = SCALAR.combined(combine, place, lanes[0], dtype) if is_revisited else lanes[0]
        self._flushes.append(f"{_loops(kept)}{{ {' '.join(steps)} {place} = {result}; }}")

    def _home(self, statement: Statement, is_revisited: bool) -> tuple[str, bool]:
        """The memory that collects a total, and whether it does so in several turns."""
        value, combine, chunks = (
            statement.target.value,
            statement.combine or "+",
            self._schedule.chunks,
        )
        strides = statement.target.strides[statement.inner :]
        pointer, size = self._table.address(statement.target), value.size
        if chunks and not strides[chunks.dim]:
            # Each chunk has totals of its own, in cache lines of its own. They are joined in order.
            room, whole = -(-size // 64) * 64, pointer
            parts = self._table.address(Value((chunks.number, room), value.dtype, CPU).whole())
            number, stride = self._table.parameter(chunks.number), self._table.integer(room)
            joined = SCALAR.combined(
                combine, f"{whole}[j]", f"{parts}[c * {stride} + j]", value.dtype
            )
            self._final += [
                f"for (i64 c = 0; c < {number}; c++)",
                f"for (i64 j = 0; j < {self._table.integer(size)}; j++)",
                f"{whole}[j] = c ? {joined} : {parts}[j];",
            ]
            start, pointer, size = parts, f"({parts} + chunk * {stride})", chunks.number * room
        else:
            start = pointer
        if is_revisited := is_revisited or self._schedule.is_tiled or not all(strides[:-1]):
            nothing = SCALAR.identity(combine, value.dtype)
            self._first.append(
                f"for (i64 j = 0; j < {self._table.integer(size)}; j++) {start}[j] = {nothing};"
            )
        return pointer, is_revisited

    def _local(self, window: Window, inner: int) -> str:
        rows = math.prod(self._rows)
        steps = (
            f"k{d} * {stride // rows}" for d, stride in enumerate(window.strides[:inner]) if stride
        )
        return f"{self._arrays[window.value]}[{sum_of(steps)} + {window.offset // rows}]"

    def _known(self, key: object) -> str | None:
        return self._names.get(key) or self._row_names.get(key)

    def _declare(
        self, key: object, text: str, dtype: torch.dtype, lines: list[str], names: dict
    ) -> str:
        name = names[key] = self._name("v")
        lines.append(f"{self._c.type(dtype)} {name} = {text};")
        if lines is self._row or lines is self._lines:
            self._homes[name] = lines, dtype, lines is self._row
        return name

    def _name(self, letter: str) -> str:
        self._count += 1
        return f"{letter}{self._count}"


def _key(window: Window, inner: int) -> tuple:
    """Equal for two windows that are on the same element, within a pass or else in any."""
    strides = window.strides
    return window.value, window.offset, strides if any(strides[:inner]) else strides[inner:]


def _loops(shape: Shape, is_unrolled: bool = False) -> str:
    pragma = '_Pragma("GCC unroll 16") ' * is_unrolled
    return "".join(
        f"{pragma}for (i64 k{d} = 0; k{d} < {n}; k{d}++) " for d, n in enumerate(shape) if n > 1
    )
