"""Turns a tape into array statements, around the nodes that are left to ATen."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from pyro_devguide.capture.ir.passes import pruned
from pyro_devguide.capture.ir.tape import CONCAT, OPERAND, Node, Tape, Value, Window
from pyro_devguide.capture.loops import (
    indexing,
    linalg,  # noqa: F401
    pointwise,
    reductions,  # noqa: F401
)
from pyro_devguide.capture.loops.rules import RULES, aten
from pyro_devguide.capture.loops.statements import (
    C_TYPES,
    Statement,
    Writer,
    fresh,
    seen_through,
)

Step = Statement | Node
_TAKE_EMPTY_OPERANDS = {aten.cat.default, indexing.concat}


class Lowered(NamedTuple):
    """``steps`` fill ``outputs``, and may fail. Only then do ``writes`` change the inputs."""

    steps: list[Step]
    writes: list[Step]
    outputs: list[Value]


class _Unlowered(Exception):
    """No rule serves this call."""


def lower(tape: Tape) -> Lowered:
    out = _Lowering()
    for node in pruned(tape.nodes, [*tape.outputs, *tape.writes.values()]):
        out.add(node)
    outputs = [out.store(fresh(w.shape, w.value.dtype), out.read(w)).value for w in tape.outputs]
    # Through a copy, in case one input is written with the old contents of another.
    copies = [out.map("{x}", v.dtype, x=out.read(w)) for v, w in tape.writes.items()]
    for value, copy in zip(tape.writes, copies, strict=True):
        out.store(value.whole(), copy)

    draws = [v for s in out.steps if isinstance(s, Node) and s.drawn for v in s.outputs if v]
    live = _needed(out.steps, [*outputs, *out.checks, *draws, *tape.writes])
    by_aten = [v for step in live if isinstance(step, Node) for v in step.outputs if v]
    unwritten = [s for s in live if s.outputs[0] not in tape.writes]
    first = _needed(unwritten, [*outputs, *out.checks, *by_aten])
    early = set(first)
    return Lowered(first, [step for step in live if step not in early], outputs)


def _needed(steps: Sequence[Step], roots: Iterable[Value]) -> list[Step]:
    needed, kept = set(roots), []
    for step in reversed(steps):
        if not needed.isdisjoint(step.outputs):
            needed.update(w.value for w in step.operands)
            kept.append(step)
    return kept[::-1]


class _Lowering(Writer):
    """A node's result is whatever window its rule returns, so copies and broadcasts are free."""

    def __init__(self) -> None:
        super().__init__()
        self._contents: dict[Value, Window] = {}

    def read(self, window: Window) -> Window:
        value = window.value
        if value not in self._contents:
            return window
        if (view := seen_through(window, self._contents[value])) is None:
            copy = self.store(fresh(value.shape, value.dtype), self._contents[value])
            self._contents[value], view = copy, window._replace(value=copy.value)
        return view

    def add(self, node: Node) -> None:
        node = replace(node, operands=tuple(map(self.read, node.operands)))
        if node.op is CONCAT:
            node.op, node.args = (
                indexing.concat,
                ((OPERAND,) * len(node.operands), node.result.shape),
            )
        values = [value for value in node.outputs if value is not None]

        def apply(op: Any, /, *args: Any, **kwargs: Any) -> Any:
            result = None
            if op in RULES:
                result = RULES[op](self, values[0].dtype, *args, **kwargs)
            elif op.namespace == "aten" and op._opname in pointwise.NAMES:
                result = pointwise.lower(self, op, values[0].dtype, *args, **kwargs)
            if result is None:
                raise _Unlowered
            return result

        try:
            if not _is_plain(node, values):
                raise _Unlowered
            results = node.call(iter(node.operands), apply)
        except _Unlowered:
            self.steps.append(node)
        else:
            for value, window in zip(values, results, strict=True):
                self._contents[value] = self.converted(window, value.dtype).expand(value.shape)


def _is_plain(node: Node, results: Sequence[Value]) -> bool:
    return (
        all(value.dtype in C_TYPES for value in results)
        and all(w.value.dtype in C_TYPES for w in node.operands)
        and (node.op in _TAKE_EMPTY_OPERANDS or not any(0 in w.shape for w in node.operands))
    )
