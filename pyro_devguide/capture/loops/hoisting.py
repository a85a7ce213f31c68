"""Sets aside the steps that depend on data alone, to be run only when the data have changed."""

from __future__ import annotations

from collections.abc import Container, Sequence

from pyro_devguide.capture.ir.tape import Node, Value
from pyro_devguide.capture.loops.statements import Statement
from pyro_devguide.capture.loops.writer import KEPT_ELEMENTS

Operation = Statement | Node

_COSTLY = 10  # Plain operations. A cheaper term of large data costs less than comparing them.
_LEAST_SAVING = 64  # Operations in a run, for which it is worth having a second list of kernels.


def hoist(
    steps: Sequence[Operation], varying: Container[Value]
) -> tuple[list[Operation], list[Operation]]:
    """The steps to run once, and those to run each time. Each value is made by one of the lists."""
    steady = [step for step in steps if not any(value in varying for value in step.outputs)]
    wanted = {v for step in steady if _is_large(step) and _is_costly(step) for v in step.outputs}
    for step in reversed(steady):
        if not wanted.isdisjoint(step.outputs):
            wanted.update([*step.outputs, *(window.value for window in step.operands)])
    left = {v for step in steady if _is_large(step) for v in step.outputs} - wanted
    for step in steady:
        if any(window.value in left for window in step.operands):
            left.update(step.outputs)
    once = [step for step in steady if left.isdisjoint(step.outputs)]
    if (
        sum(
            s.target.size * (1 + s.expression.cost) if isinstance(s, Statement) else _LEAST_SAVING
            for s in once
        )
        < _LEAST_SAVING
    ):
        return [], list(steps)
    hoisted = set(once)
    return once, [step for step in steps if step not in hoisted]


def _is_large(step: Operation) -> bool:
    values = (*(window.value for window in step.operands), *filter(None, step.outputs))
    return any(value.size > KEPT_ELEMENTS for value in values)


def _is_costly(step: Operation) -> bool:
    return (
        isinstance(step, Node) or step.expression.op == "routine" or step.expression.cost >= _COSTLY
    )
