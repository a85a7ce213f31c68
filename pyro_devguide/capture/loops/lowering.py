"""Turns a tape into array statements, around the nodes that are left to ATen."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from pyro_devguide.capture.ir.calls import CALL, CALLEES
from pyro_devguide.capture.ir.passes import pruned
from pyro_devguide.capture.ir.tape import CONCAT, OPERAND, Node, Tape, Value, Window
from pyro_devguide.capture.loops import indexing, linalg, pointwise, reductions  # noqa: F401
from pyro_devguide.capture.loops.arrangement import LONG
from pyro_devguide.capture.loops.expressions import REALS
from pyro_devguide.capture.loops.hoisting import Operation, hoist
from pyro_devguide.capture.loops.rules import RULES, aten, lowers
from pyro_devguide.capture.loops.statements import NATIVE_TYPES, fresh, seen_through
from pyro_devguide.capture.loops.writer import Writer

_TAKE_EMPTY_OPERANDS = {aten.cat.default, indexing.concat}
_SUMS = {aten.sum.default, aten.sum.dim_IntList}
_ARITHMETIC = {aten.neg.default, *(op.Tensor for op in (aten.add, aten.sub, aten.mul, aten.div))}


class Lowered(NamedTuple):
    """A tape as array statements and calls to ATen.

    ``steps`` fill ``outputs``, and may fail. Only then do ``writes`` change the inputs.

    They use the results of the ``prologue``, which depends on no input that varies.
    """

    prologue: list[Operation]
    steps: list[Operation]
    writes: list[Operation]
    outputs: list[Value]
    callees: dict[Value, Any]


class _Unlowered(Exception):
    """No rule serves this call."""


def lower(tape: Tape, varying: Iterable[Value]) -> Lowered:
    """``varying`` are the inputs that are likely to change from run to run."""
    ends = [*tape.outputs, *tape.writes.values()]
    out, nodes = _Lowering([*varying, *tape.writes]), pruned(tape.nodes, ends)
    exact = _exact(nodes, ends)
    for node in nodes:
        is_loose = node.op is aten.div.Tensor and node.result not in exact
        out.add(replace(node, op=_by_reciprocal) if is_loose and _repeats(node) else node)
    outputs = [out.store(fresh(w.shape, w.value.dtype), out.read(w)).value for w in tape.outputs]
    out.varying.update(outputs)  # A caller may change them.
    # Through a copy, in case one input is written with the old contents of another.
    sources = {value: out.read(window) for value, window in tape.writes.items()}
    for value, source in sources.items():
        if source.value in tape.writes:
            sources[value] = out.store(fresh(source.shape, value.dtype), source)
    for value, source in sources.items():
        out.store(value.whole(), source)

    draws = [v for s in out.steps if isinstance(s, Node) and s.drawn for v in s.outputs if v]
    live = _needed(out.steps, [*outputs, *out.checks, *draws, *tape.writes])
    by_aten = [v for step in live if isinstance(step, Node) for v in step.outputs if v]
    unwritten = [s for s in live if s.outputs[0] not in tape.writes]
    first = _needed(unwritten, [*outputs, *out.checks, *by_aten])
    early = set(first)
    writes = [step for step in live if step not in early]
    used = {window.value for step in live for window in step.operands}
    callees = {value: callee for value, callee in out.callees.items() if value in used}
    return Lowered(*hoist(first, out.varying), writes, outputs, callees)


def _exact(nodes: Sequence[Node], ends: Iterable[Window]) -> set[Value]:
    """The values whose last bit may matter. Others are only terms of long sums."""
    exact = {window.value for window in ends}
    for node in reversed(nodes):
        is_sum = node.op in _SUMS and node.operands[0].size >= LONG * node.result.size
        if not is_sum and (node.op not in _ARITHMETIC or node.result in exact):
            exact.update(window.value for window in node.operands)
    return exact


def _repeats(division: Node) -> bool:
    """Whether many real numbers share each divisor."""
    operands, result = division.operands, division.result
    is_real = result.dtype in REALS and all(w.value.dtype is result.dtype for w in operands)
    return is_real and len(operands) == 2 and LONG * operands[1].value.size <= result.size


def _by_reciprocal(out: Writer, dtype: torch.dtype, /, x: Window, divisor: Window) -> Window:
    return out.map(lambda x, y: x * y, dtype, x=x, y=out.map(lambda y: 1 / y, dtype, y=divisor))


lowers(_by_reciprocal)(_by_reciprocal)


@lowers(CALL)
def _call(out: Writer, dtype: torch.dtype, /, points: Window, key: int) -> Window | None:
    executable, count = (callee := CALLEES[key]).executable, points.shape[0]
    if executable.aten_calls:
        return None
    results, frame = fresh((count, *executable.outputs[0].shape), dtype), fresh((), torch.uint8)
    out.callees[frame.value] = callee, count
    out.varying.add(frame.value)  # The callee has data of its own.
    rows = out.store(fresh(points.shape, points.value.dtype), points)
    starts = (each._replace(shape=(), strides=()) for each in (results, rows))
    out.call("call", *starts, frame, count)
    return results


def _needed(steps: Sequence[Operation], roots: Iterable[Value]) -> list[Operation]:
    needed, kept = set(roots), []
    for step in reversed(steps):
        if not needed.isdisjoint(step.outputs):
            needed.update(w.value for w in step.operands)
            kept.append(step)
    return kept[::-1]


class _Lowering(Writer):
    """A node's result is whatever window its rule returns, so copies and broadcasts are free."""

    def __init__(self, varying: Iterable[Value]) -> None:
        super().__init__(varying)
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
            is_foreign = getattr(node.op, "namespace", "aten") != "aten"
            if node.drawn or is_foreign or any(w.value in self.varying for w in node.operands):
                self.varying.update(values)
        else:
            for value, window in zip(values, results, strict=True):
                self._contents[value] = self.converted(window, value.dtype).expand(value.shape)


def _is_plain(node: Node, results: Sequence[Value]) -> bool:
    return (
        all(value.dtype in NATIVE_TYPES for value in results)
        and all(w.value.dtype in NATIVE_TYPES for w in node.operands)
        and (node.op in _TAKE_EMPTY_OPERANDS or not any(0 in w.shape for w in node.operands))
    )
