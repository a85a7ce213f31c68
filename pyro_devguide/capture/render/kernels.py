"""Writes a kernel as a C function.

The text holds formulas of ours, sizes and strides. Addresses, and all but the commonest numbers,
come from a table at run time, so no name or text of the user's can reach the compiler.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import cache
from importlib.resources import files
from typing import NamedTuple

import torch

from pyro_devguide.capture.ir.tape import Node, Value, Window
from pyro_devguide.capture.loops import schedule as loops
from pyro_devguide.capture.loops.fusion import Kernel, path
from pyro_devguide.capture.loops.statements import (
    C_TYPES,
    CPU,
    POSITION,
    REALS,
    Combine,
    Statement,
)

_WORTH_VECTORISING = 500  # Operations in a run. Fewer gain less than they cost to compile.
_UNCONVERTED = ("condition", "mask", "position")
_LITERALS = {"0": "0", "1": "1", "-1": "-1", "True": "1", "False": "0", "nan": "DG_NAN"}
_LITERALS |= {repr(x): repr(x) for x in (0.0, 0.5, 1.0, -1.0, 2.0)}
_LITERALS |= {"inf": "DG_INF", "-inf": "-DG_INF"}
_LOCAL_TYPES = C_TYPES | {torch.bool: "int"}  # As wide as the numbers beside it in a vector.


class Function(NamedTuple):
    """C text, with ``@`` for its name. It takes the address of each of ``operands``."""

    text: str
    operands: list[tuple[Value, int]]
    work: int
    threaded: bool


def write(units: Sequence[Kernel | Node], shared: Collection[Value]) -> list[Function | Node]:
    """``shared`` are the inputs and outputs, whose memory is torch's."""
    torch_sees, passed = set(shared), set(shared)
    for unit in units:
        if isinstance(unit, Node):
            torch_sees.update([*(w.value for w in unit.operands), *filter(None, unit.outputs)])
        else:
            own = {s.target.value for s in unit.statements if not s.effect}
            passed.update(
                w.value for s in unit.statements for w in s.operands if w.value not in own
            )
    memory = {value: value for value in passed | torch_sees}
    for value in passed - torch_sees:
        if value.dtype is torch.bool and value.constant is None:
            memory[value] = Value(value.shape, torch.int32, CPU)  # Bytes would lengthen vectors.
    return [u if isinstance(u, Node) else _Nest(u, memory).function() for u in units]


def source(functions: Iterable[Function]) -> tuple[str, dict[str, str]]:
    """A whole C file, and the name that each function's text has there."""
    work: Counter[str] = Counter()
    for function in functions:
        work[function.text] += function.work
    names = {text: f"dg_kernel_{i}" for i, text in enumerate(work)}
    texts = [_prelude()]
    for text, name in names.items():
        if work[text] < _WORTH_VECTORISING:
            text = re.sub(r"#pragma .*\n|DG_VECTORISED ", "", text)
        texts.append(text.replace("@", name))
    return "".join(texts), names


@cache
def _prelude() -> str:
    def read(name: str) -> str:
        return files(__package__).joinpath(name).read_text(encoding="utf-8")

    generic = read("maths.h") + read("linalg.h")
    return read("runtime.c") + "".join(
        f"#define real {real}\n#define F(name) {name}\n{generic}#undef real\n#undef F\n"
        for real, name in (("double", "name"), ("float", "name##f"))
    )


class _Nest:
    """Collects the lines that stand before and after each loop, and inside the innermost.

    ``memory`` has, for each value that is needed outside its own kernel, the one that stores it.
    """

    def __init__(self, kernel: Kernel, memory: Mapping[Value, Value]) -> None:
        self._statements, self._memory = kernel.statements, memory
        targets = {s.target.value: s for s in kernel.statements}
        reads = {
            path(w): w for s in kernel.statements for w in s.operands if w.value not in targets
        }
        written = [s.target for s in kernel.statements if s.target.value in memory]
        self._loops = loops.choose(kernel, [*reads.values(), *written])
        depths = range(len(self._loops.order) + 1)
        self._before: list[list[str]] = [[] for _ in depths]
        self._after: list[list[str]] = [[] for _ in depths]
        self._clauses: list[str] = []
        self._joins: list[str] = []
        self._pointers: dict[tuple[Value, int], str] = {}
        self._variables: dict[tuple, str] = {}
        self._count = 0

    def function(self) -> Function:
        for statement in self._statements:
            self._write(statement)
        pointers = [
            f"{C_TYPES[value.dtype]} *{name} = a[{i}];"
            for i, ((value, _), name) in enumerate(self._pointers.items())
        ]
        body = "\n".join([*pointers, *self._nested()])
        head, end = "DG_KERNEL(@) {", f"return a + {len(pointers)};\n}}\n"
        shape, _, work, split, chunk = self._loops
        if split is None:
            inlining = "DG_FLAT " if self._statements[0].effect else "DG_VECTORISED " * bool(work)
            text = f"{inlining}{head}\n{body}\n{end}"
        else:
            text = "\n".join(
                [
                    "DG_FLAT static void @_chunk(void **a, int64 chunk) {",
                    f"int64 start = chunk * {chunk};",
                    f"int64 end = DG_MIN(start + {chunk}, {shape[split]});",
                    f"{body}\n}}\n{head}",
                    f"dg_spread(@_chunk, a, {self._loops.chunks}, pool);",
                    *pointers,
                    *self._joins,
                    end,
                ]
            )
        return Function(text, list(self._pointers), work, split is not None)

    def _nested(self) -> list[str]:
        order, lines = self._loops.order, list(self._before[0])
        for depth, d in enumerate(order, start=1):
            if self._loops.work and depth == len(order):
                lines.append(" ".join(["#pragma omp simd", *self._clauses]))
            lines += [self._header(d) + "{", *self._before[depth]]
        for depth in reversed(range(len(order))):
            lines += ["}", *self._after[depth]]
        return lines

    def _header(self, d: int) -> str:
        start, end = ("start", "end") if d == self._loops.split else (0, self._loops.shape[d])
        return f"for (int64 i{d} = {start}; i{d} < {end}; i{d}++) "

    def _write(self, statement: Statement) -> None:
        target, dtype = statement.target, statement.dtype
        operands = {name: f"(&{self._element(w)})" for name, w in statement.addressed.items()}
        for name, window in statement.reads.items():
            wanted = window.value.dtype if name in _UNCONVERTED else dtype
            operands[name] = _converted(self._load(window), window.value.dtype, wanted)
        suffix = "f" if dtype is torch.float32 else ""
        text = statement.formula.format_map(operands).replace("$", suffix)
        if statement.effect:
            self._before[-1].append(f"{text};")
            return
        if target.value.dtype is torch.bool:
            text = f"({text}) != 0"
        name = self._declare(target.value.dtype, text, -1)
        if statement.combine:
            self._reduce(statement.combine, target, name)
            return
        self._variables[path(target)] = name
        if target.value in self._memory:
            self._before[-1].append(f"{self._element(target)} = {name};")

    def _reduce(self, combine: Combine, target: Window, term: str) -> None:
        (shape, order, _, split, _), value = self._loops, target.value
        strides, identity = loops.strides_in(shape, target), _identity(combine, value.dtype)
        pointer = self._pointer(target)
        if split is not None and not strides[split]:
            pointer = self._partial_totals(combine, target)
        element, depth = f"{pointer}[{self._index(target)}]", self._depth(target)
        # A total is complete when its loop ends, unless an outer loop comes back to it.
        revisited = depth == len(order) or not all(strides[d] for d in order[:depth])
        if revisited:
            headers = "".join(self._header(d) for d in order if strides[d])
            self._before[0].append(f"{headers}{element} = {identity};")
        if depth == len(order):
            self._before[-1].append(f"{element} = {_combined(combine, element, term)};")
            return
        total = self._declare(value.dtype, identity, depth)
        self._clauses.append(f"reduction({combine}:{total})")
        self._before[-1].append(f"{total} = {_combined(combine, total, term)};")
        result = _combined(combine, element, total) if revisited else total
        self._after[depth].append(f"{element} = {result};")

    def _partial_totals(self, combine: Combine, target: Window) -> str:
        """Give each chunk totals of its own, in cache lines of its own, and join them in order."""
        value, chunks = target.value, self._loops.chunks
        room = -(-value.size // 64) * 64
        whole = self._pointer(target)
        parts = self._pointer(Value((chunks, room), value.dtype, CPU).whole())
        joined = _combined(combine, f"{whole}[j]", f"{parts}[c * {room} + j]")
        self._joins.append(
            f"for (int64 c = 0; c < {chunks}; c++) for (int64 j = 0; j < {value.size}; j++) "
            f"{whole}[j] = c ? {joined} : {parts}[j];"
        )
        return f"({parts} + chunk * {room})"

    def _load(self, window: Window) -> str:
        key, value = path(window), window.value
        if key not in self._variables:
            if value is POSITION:
                self._variables[key] = f"({self._index(window)} + {window.offset})"
            elif (literal := _literal(value)) is not None:
                self._variables[key] = f"(({_LOCAL_TYPES[value.dtype]}){literal})"
            else:
                element, depth = self._element(window), self._depth(window)
                self._variables[key] = self._declare(value.dtype, element, depth)
        return self._variables[key]

    def _declare(self, dtype: torch.dtype, text: str, depth: int) -> str:
        self._count += 1
        self._before[depth].append(f"{_LOCAL_TYPES[dtype]} v{self._count} = {text};")
        return f"v{self._count}"

    def _pointer(self, window: Window) -> str:
        place = self._memory.get(window.value, window.value), window.offset
        return self._pointers.setdefault(place, f"p{len(self._pointers)}")

    def _element(self, window: Window) -> str:
        return f"{self._pointer(window)}[{self._index(window)}]"

    def _index(self, window: Window) -> str:
        strides = loops.strides_in(self._loops.shape, window)
        return " + ".join(f"i{d} * {stride}" for d, stride in enumerate(strides) if stride) or "0"

    def _depth(self, window: Window) -> int:
        """The number of loops, from the outside, after which ``window`` stays on one element."""
        strides = loops.strides_in(self._loops.shape, window)
        return max((k for k, d in enumerate(self._loops.order, start=1) if strides[d]), default=0)


def _literal(value: Value) -> str | None:
    if value.constant is None or value.shape:
        return None
    return _LITERALS.get(repr(value.constant.item()))


def _converted(text: str, source: torch.dtype, wanted: torch.dtype) -> str:
    if source is wanted:
        return text
    return f"({text} != 0)" if wanted is torch.bool else f"(({C_TYPES[wanted]}){text})"


def _combined(combine: Combine, total: str, term: str) -> str:
    if combine in ("max", "min"):
        return f"({term} {'>' if combine == 'max' else '<'} {total} ? {term} : {total})"
    return f"{total} {combine} {term}"


def _identity(combine: Combine, dtype: torch.dtype) -> str:
    if combine not in ("max", "min"):
        return "1" if combine in "*&" else "0"
    largest = "DG_INF" if dtype in REALS else str(torch.iinfo(dtype).max)
    if combine == "min":
        return largest
    return "0" if dtype is torch.uint8 else f"(-{largest} - 1)"
