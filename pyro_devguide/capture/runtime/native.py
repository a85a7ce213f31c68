"""The way from a flat graph on the CPU to plain C, which builds in a fraction of a second."""

from __future__ import annotations

from collections.abc import Container, Iterable, Sequence

from torch import Tensor

from pyro_devguide.capture.ir.tape import Tape
from pyro_devguide.capture.loops.statements import CPU, NATIVE_TYPES
from pyro_devguide.capture.runtime.base import Backend, Compilation
from pyro_devguide.capture.runtime.executable import Executable
from pyro_devguide.capture.runtime.flat_graph import FlatGraph
from pyro_devguide.capture.runtime.workspace import Workspace
from pyro_devguide.capture.tiering import cold_native_cost, native_cost


def covers(tape: Tape) -> bool:
    """Whether all is on the CPU, and C has types for what a run returns and writes."""
    results = (value for node in tape.nodes for value in node.outputs if value is not None)
    operands = (w.value for node in tape.nodes for w in node.operands)
    ends = [w.value for w in (*tape.outputs, *tape.writes.values())]
    return all(value.device == CPU for each in (results, operands, ends) for value in each) and all(
        value.dtype in NATIVE_TYPES for value in ends
    )


class NativeCompilation(Compilation):
    """The way from a flat graph to an executable.

    ``steady`` has the positions of the inputs that seldom change.
    """

    is_quick = True

    def __init__(self, program: FlatGraph, steady: Container[int]) -> None:
        self._tape, self._steady = program.tape, steady
        self.cost, self.cold_cost = native_cost(program.size), cold_native_cost(program.size)
        self.calls_native_code = bool(program.calls)

    def backends(self, tensors: Sequence[Tensor]) -> Iterable[Backend]:
        yield Workspace(Executable(self._tape, self._steady))
